"""Classification by a weighted vote of the nearest labelled images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dstrain.config.schema import Count, Positive, Section
from dstrain.tasks.self_supervised.losses import in_fp32


class KnnSettings(Section):
    """The settings of kNN accuracy. Each neighbour votes with the weight exp(cosine / temperature)."""

    neighbours: Count = 20
    temperature: Positive = 0.07
    samples: Count | None = 65_536
    """At most this many labelled images vote, always the same ones."""


@dataclass(frozen=True)
class Voters:
    features: Tensor
    """Of unit length."""
    labels: Tensor
    indices: Tensor | None = None
    """Given if the voters are the evaluated images themselves, so that none votes for itself."""


@in_fp32
def places(features: Tensor, labels: Tensor, indices: Tensor, voters: Voters, settings: KnnSettings) -> Tensor:
    """Returns the rank of each image's true class in the vote, from 0, or infinity if it got no vote.

    A tie goes to the lower class.
    """
    cosines = features @ voters.features.T
    if voters.indices is not None:
        cosines.masked_fill_(indices[:, None] == voters.indices, -torch.inf)
    closest, rows = cosines.topk(min(settings.neighbours, cosines.shape[1]))
    weights, choices = (closest / settings.temperature).softmax(1), voters.labels[rows]
    classes = torch.arange(int(max(voters.labels.max(), labels.max())) + 1, device=labels.device)
    votes = weights.new_zeros(len(features), len(classes)).scatter_add_(1, choices, weights)
    own = votes.gather(1, labels[:, None])
    ahead = (votes > own) | ((votes == own) & (classes < labels[:, None]))
    return ahead.sum(1).where(own[:, 0] > 0, torch.inf)

"""OMNet (Xu et al., 2021), which registers two partly overlapping clouds by learning which points overlap."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from dstrain import geometry
from dstrain.config.schema import Count
from dstrain.models.point_layers import JoinedLayer, PooledLayer, masked, max_over_points

Widths = Annotated[Sequence[Count], Field(min_length=1)]
Masks = Sequence[Tensor | None]

UNMASKED_ITERATIONS = 2
LOCAL_LAYERS = 2
"""The encoder's layers that make a point's own features."""


@dataclass(frozen=True)
class Estimate:
    """The result of one iteration. `logits` and `masks` hold the source's, then the reference's."""

    pose: Tensor
    """The whole motion so far, of shape (pairs, 7)."""
    logits: Sequence[Tensor]
    """Of shape (pairs, points, 2), where class 1 overlaps."""
    masks: Masks
    """The points that this iteration was given, or None for all."""


class Layer(nn.Module):
    """Linear, BatchNorm and ReLU over the last axis."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.linear(x.flatten(0, -2))).relu_().unflatten(0, x.shape[:-1])


def layers(widths: Sequence[int]) -> list[Layer]:
    return [Layer(inputs, outputs) for inputs, outputs in pairwise(widths)]


class Iteration(nn.Module):
    def __init__(self, encoder: Widths, fusion: Widths, decoder: Widths, regressor: Widths) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(layers([3, *encoder[:-1]]))
        self.pool = PooledLayer(*encoder[-2:])
        self.join = JoinedLayer(encoder[LOCAL_LAYERS - 1] + 2 * encoder[-1], fusion[0])
        self.fusion = nn.Sequential(*layers(fusion))
        self.decoder = nn.ModuleList(layers([fusion[-1], *decoder]))
        self.overlap = nn.Linear(decoder[-1], 2)
        pooled = 2 * (fusion[-1] + sum(decoder))
        self.regressor = nn.Sequential(*layers([pooled, *regressor]), nn.Linear(regressor[-1], 7))

    def forward(self, clouds: Sequence[Tensor], masks: Masks) -> tuple[Tensor, Sequence[Tensor]]:
        """Returns a further motion of the source, and both clouds' overlap logits."""
        own, whole = zip(*map(self._encode, clouds, masks), strict=True)
        common = [torch.cat(whole, dim=1), torch.cat(whole[::-1], dim=1)]
        pooled, logits = zip(*map(self._decode, own, common, masks), strict=True)
        motion = self.regressor(torch.cat(pooled, dim=1)).to(clouds[0].dtype)
        return torch.cat([F.normalize(motion[:, :4]), motion[:, 4:]], dim=1), logits

    def _encode(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        features = [x := layer(x) for layer in self.encoder]
        return masked(features[LOCAL_LAYERS - 1], mask), self.pool(x, mask)

    def _decode(self, own: Tensor, common: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        x = masked(self.fusion(self.join(own, common)), mask)
        pooled = [max_over_points(x)]
        for layer in self.decoder:
            x = layer(x)
            pooled.append(max_over_points(x, mask))
        return torch.cat(pooled, dim=1), self.overlap(x)


class OmNet(nn.Module):
    """Estimates the motion from a source cloud to a reference. The default sizes are the published ones.

    Args:
        iterations: The number of refinement steps, each with its own weights.
        encoder: The widths of the layers that encode each point.
        fusion: The widths of the layers that join a point's features to those of both clouds.
        decoder: The widths of the layers that predict the overlap.
        regressor: The widths of the layers that predict the motion.
    """

    training_points: Tensor

    def __init__(
        self,
        iterations: Count = 4,
        encoder: Annotated[Sequence[Count], Field(min_length=LOCAL_LAYERS + 1)] = (64, 64, 64, 128, 1024),
        fusion: Widths = (1024, 1024, 512),
        decoder: Widths = (512, 256, 256),
        regressor: Widths = (2048, 1024, 512, 256),
    ) -> None:
        super().__init__()
        self.iterations = nn.ModuleList(Iteration(encoder, fusion, decoder, regressor) for _ in range(iterations))
        # A maximum grows with the number of points, so a user's clouds are best thinned to that of training.
        self.register_buffer("training_points", torch.tensor(768))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.kaiming_normal_(module.weight, a=math.sqrt(5))

    def forward(self, source: Tensor, reference: Tensor) -> list[Estimate]:
        """The clouds have the shape (pairs, points, 3), and may differ in points. The last estimate is the answer."""
        if self.training:
            self.training_points.fill_(source.shape[1])
        estimates: list[Estimate] = []
        masks: Masks = (None, None)
        for iteration in self.iterations:
            if len(estimates) >= UNMASKED_ITERATIONS:
                masks = [logits[..., 1] > logits[..., 0] for logits in estimates[-1].logits]
            motion, logits = iteration((source, reference), masks)
            source = geometry.move(motion.detach(), source)
            pose = geometry.compose(motion, estimates[-1].pose.detach()) if estimates else motion
            estimates.append(Estimate(pose, logits, masks))
        return estimates

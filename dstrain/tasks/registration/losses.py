"""OMNet's three losses, each summed over the pairs and the iterations."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain import geometry
from dstrain.models.omnet import Estimate, Masks

APART_WEIGHT, OVERLAP_WEIGHT = 0.7, 0.3


def loss_terms(
    estimates: Sequence[Estimate], source: Tensor, reference: Tensor, truth: Tensor, overlap_distance: float
) -> dict[str, Tensor]:
    with torch.autocast(source.device.type, enabled=False):
        near = torch.cdist(geometry.move(truth, source), reference).lt_(overlap_distance)
        mask_losses = [
            _mask_loss(logits.to(truth.dtype), labels)
            for estimate in estimates
            for logits, labels in zip(estimate.logits, overlap_labels(near, estimate.masks), strict=True)
        ]
        misses = torch.stack([estimate.pose for estimate in estimates]) - truth
        return {
            "mask_loss": torch.stack(mask_losses).sum() / 2,
            "rotation_loss": misses[..., :4].abs().mean(dim=2).sum(),
            "translation_loss": misses[..., 4:].square().mean(dim=2).sum(),
        }


def overlap_labels(near: Tensor, masks: Masks) -> list[Tensor]:
    """Returns which points of the source and of the reference overlap the other cloud. A masked point never does.

    `near` is 1 for each pair of a source and a reference point that are within reach.
    """
    of_source, of_reference = masks
    if of_source is None or of_reference is None:
        return [near.sum(dim=2) > 0, near.sum(dim=1) > 0]
    return [
        of_source & ((near @ of_reference[:, :, None].to(near.dtype))[:, :, 0] > 0),
        of_reference & ((of_source[:, None].to(near.dtype) @ near)[:, 0] > 0),
    ]


def _mask_loss(logits: Tensor, overlaps: Tensor) -> Tensor:
    """Takes the weighted mean within each cloud, so that the loss does not depend on which clouds share a batch."""
    margin = logits[..., 1] - logits[..., 0]
    weights = torch.full_like(margin, APART_WEIGHT).masked_fill_(overlaps, OVERLAP_WEIGHT)
    losses = F.binary_cross_entropy_with_logits(margin, overlaps.to(margin.dtype), weights, reduction="none")
    return (losses.sum(dim=1) / weights.sum(dim=1)).sum()

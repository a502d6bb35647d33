"""Normalised inputs as pictures."""

from torch import Tensor


def stretched(name: str, images: Tensor) -> dict[str, Tensor]:
    """The preview of a batch, over the whole range from 0 to 1. What is no image has none."""
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        return {}
    low, high = images.float().aminmax()
    return {name: (images - low) / (high - low).clamp(min=1e-6)}

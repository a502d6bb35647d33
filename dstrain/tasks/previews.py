"""Turns normalised inputs into preview pictures."""

from torch import Tensor


def stretched(name: str, images: Tensor) -> dict[str, Tensor]:
    """Returns `{name: images}`, rescaled to the range from 0 to 1. For inputs that are not images it is empty."""
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        return {}
    low, high = images.float().aminmax()
    return {name: (images - low) / (high - low).clamp(min=1e-6)}

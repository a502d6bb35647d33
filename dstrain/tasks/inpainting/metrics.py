"""How close a filled image is to the true one. Images are from 0 to 1, and each function gives one value per image."""

from collections.abc import Mapping
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

SSIM_WINDOW = 51
SSIM_CONSTANTS = (0.01**2, 0.03**2)
LEAST_SQUARED_ERROR = 1e-10  # 100 dB, so that one perfect image leaves the mean finite
HOLE_PERCENTS = (0, 20, 40, 60, 100)
_COUNT_OF = "count of "
_PIXELS = (1, 2, 3)


def mean_within(values: Tensor, region: Tensor) -> Tensor:
    return (values * region).mean(dim=1).sum(dim=(1, 2)) / region.sum(dim=_PIXELS).clamp(min=1)


def psnr(images: Tensor, truth: Tensor, region: Tensor | None = None) -> Tensor:
    squares = (images - truth).square()
    error = squares.mean(dim=_PIXELS) if region is None else mean_within(squares, region)
    return -10 * error.clamp(min=LEAST_SQUARED_ERROR).log10()


def ssim(images: Tensor, truth: Tensor) -> Tensor:
    """SSIM of the grey values as PUT defines it: with a uniform window and sample covariances, without padding."""
    images, truth = _grey(images), _grey(truth)
    side = min(SSIM_WINDOW, (min(images.shape[2:]) - 1) | 1)

    def local(values: Tensor) -> Tensor:
        return F.avg_pool2d(F.avg_pool2d(values, (side, 1), 1), (1, side), 1)

    a, b, unbiased = local(images), local(truth), side**2 / max(side**2 - 1, 1)
    variances = unbiased * (local(images.square() + truth.square()) - a.square() - b.square())
    covariance = unbiased * (local(images * truth) - a * b)
    first, second = SSIM_CONSTANTS
    brightness = (2 * a * b + first) / (a.square() + b.square() + first)
    return (brightness * (2 * covariance + second) / (variances + second)).mean(dim=_PIXELS)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def mae(images: Tensor, truth: Tensor) -> Tensor:
    """The absolute error relative to the brightness of both images, as inpainting papers define it."""
    return (images - truth).abs().sum(dim=_PIXELS) / (images + truth).sum(dim=_PIXELS).clamp(min=1e-12)


def mean_known_colour(images: Tensor, known: Tensor) -> Tensor:
    """Returns the mean colour of each image's known pixels, or black if none is known."""
    return (images * known).sum(dim=(2, 3), keepdim=True) / known.sum(dim=(2, 3), keepdim=True).clamp(min=1)


def measure(images: Tensor, truth: Tensor, known: Tensor, by_hole_share: bool = False) -> dict[str, Tensor | float]:
    """Returns the metrics' sums over the batch, which `means` takes."""
    whole = {"psnr": psnr(images, truth), "ssim": ssim(images, truth), "mae": mae(images, truth)}
    fills = {"hole_psnr": images, "flat_hole_psnr": mean_known_colour(truth, known)}
    percents = 100 * (~known).sum(dim=_PIXELS) / known[0].numel()
    sums: dict[str, Tensor | float] = {"count": len(images)} | {name: each.sum() for name, each in whole.items()}
    for name, fill in fills.items():
        sums |= sum_of_some(name, psnr(fill, truth, ~known), percents > 0)
    for low, high in pairwise(HOLE_PERCENTS if by_hole_share else ()):
        for name, each in whole.items():
            sums |= sum_of_some(f"{name}_{low}_{high}", each, (low < percents) & (percents <= high))
    return sums


def sum_of_some(name: str, values: Tensor, chosen: Tensor) -> dict[str, Tensor | float]:
    """Sums the `chosen` values, and adds their count under a key of its own."""
    return {name: torch.where(chosen, values, 0).sum(), _COUNT_OF + name: chosen.sum()}


def means(sums: Mapping[str, float]) -> dict[str, float]:
    """Divides each sum by its count. A metric with a count of 0 is left out."""
    counts = {name: sums.get(_COUNT_OF + name, sums["count"]) for name in sums if not name.startswith(_COUNT_OF)}
    return {name: sums[name] / count for name, count in counts.items() if count} | {"count": round(sums["count"])}

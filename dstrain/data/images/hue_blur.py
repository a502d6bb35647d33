"""Hue shift and Gaussian blur. Like `pixel_ops`, they take uint8 batches (n, c, h, w) and a strength per image."""

import torch
from torch import Tensor

MAX_SIGMA = 4
_RADIUS = 11
_UNIT = 256


def hue(images: Tensor, turns: Tensor, fill: Tensor) -> Tensor:
    """Shifts HSV's hue, without the branches of the usual formulas, which a CPU does not vectorise."""
    if images.shape[1] == 1:
        return images
    planes = images.contiguous().float()
    red, green, blue = planes.split(1, dim=1)
    top, bottom = red.maximum(green).clamp_(min=blue), red.minimum(green).clamp_(max=blue)
    chroma = top - bottom
    # The hue: the distance from red around the colour hexagon, in turns.
    way = (chroma - red).add_(green).add_(blue).sub_(bottom).copysign_(green - blue)
    way.div_((chroma * 6).clamp_(min=1)).add_(turns)
    torch.sub(way, torch.arange(3, device=images.device).view(3, 1, 1) / 3, out=planes)
    # A channel is at the top within a sixth of a turn of its own colour, and at the bottom from two sixths on.
    shares = planes.sub_(planes.round()).abs_().mul_(-6).add_(2).clamp_(0, 1)
    return shares.mul_(chroma).add_(bottom.add_(0.5)).to(torch.int32).to(torch.uint8)


def blur(images: Tensor, sigma: Tensor, fill: Tensor) -> Tensor:
    """A Gaussian of at most 23 taps, with the edge repeated. Weights are whole 256ths, so the sums are exact."""
    distances = torch.arange(_RADIUS + 1, dtype=torch.float64, device=images.device)
    bell = (distances / sigma.view(-1, 1)).square_().mul_(-0.5).exp_()
    # Rounding the tail's sums, rather than each weight, keeps the errors from adding up.
    tails = bell.flip(1).cumsum(1).flip(1)
    tails = (tails * (_UNIT / (2 * tails[:, :1] - 1)))[:, 1:].round_().short()
    outer = -tails.diff(dim=1, append=torch.zeros_like(tails[:, :1]))
    radius = int(tails.any(0).sum()) if images.is_cpu else _RADIUS  # asking a GPU would make the host wait
    weights = torch.cat([_UNIT - 2 * tails[:, :1], outer[:, :radius]], dim=1).T[..., None, None, None]
    return _filtered(_filtered(images.short(), weights, 2), weights, 3).to(torch.uint8)


def _filtered(pixels: Tensor, weights: Tensor, dim: int) -> Tensor:
    """Convolves along `dim`. The sums fit 16 unsigned bits, so int16 may wrap around harmlessly."""
    radius, length = len(weights) - 1, pixels.shape[dim]
    shape = [side + 2 * radius * (axis == dim) for axis, side in enumerate(pixels.shape)]
    layout = torch.contiguous_format if pixels.is_contiguous() else torch.channels_last
    padded = torch.empty(shape, dtype=pixels.dtype, device=pixels.device, memory_format=layout)
    before, middle, after = padded.split([radius, length, radius], dim)
    before.copy_(pixels.narrow(dim, 0, 1))
    middle.copy_(pixels)
    after.copy_(pixels.narrow(dim, -1, 1))
    total = pixels * weights[0]
    for distance in range(1, radius + 1):
        pair = padded.narrow(dim, radius - distance, length) + padded.narrow(dim, radius + distance, length)
        total.add_(pair.mul_(weights[distance]))
    return total.add_(_UNIT // 2).bitwise_right_shift_(8).bitwise_and_(255)

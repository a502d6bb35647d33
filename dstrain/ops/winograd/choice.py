"""Picks a tile's side by arithmetic alone. Methods round differently, so timing them would break an exact resume."""

from functools import lru_cache

import torch

from dstrain.ops.winograd.tiles import POINTS

DIRECT = 0
"""In place of a side: `conv2d` is faster."""

# Prices in multiply-adds, fitted to timings on two AVX2 cores.
_PER_TRANSFORMED_VALUE, _PER_TRANSFORMED_WEIGHT, _PER_CALL = 100, 75, 5e7
_DIRECT_WEIGHT_GRADIENT = 1.7
# Elsewhere `conv2d` may have vectors twice as wide, which do little for the transforms.
_HANDICAP = 1 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 2


@lru_cache(maxsize=1024)
def tile_side(shape: tuple[int, ...], outputs: int, for_weights: bool) -> int:
    """For an input of `shape`, and either the convolution or its weight's gradient."""
    batch, channels, height, width = shape
    pairs = channels * outputs

    def price(side: int) -> float:
        if side == DIRECT:
            return 9 * batch * height * width * pairs * (_DIRECT_WEIGHT_GRADIENT if for_weights else 1)
        tiles = batch * -(-height // side) * -(-width // side)
        per_point = tiles * (pairs + _PER_TRANSFORMED_VALUE * (channels + outputs)) + _PER_TRANSFORMED_WEIGHT * pairs
        return _HANDICAP * (_PER_CALL + (side + 2) ** 2 * per_point)

    return min((DIRECT, *POINTS), key=price)

"""Winograd's method: tiles and kernels are evaluated at a few points, multiplied there, and interpolated back.

A tile of `side`² outputs takes (`side` + 2)² products for each pair of channels, in place of 9 × `side`².
"""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

# Besides infinity. These round less than the usual 0, ±1 and ±2.
POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 1 / 2), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
_CACHED_ELEMENTS = 2**20
_LEAST_TILES = 128


class _Transforms(NamedTuple):
    """Each has a row for each point of a tile."""

    inputs: Tensor
    kernels: Tensor
    outputs: Tensor


def convolve(x: Tensor, weight: Tensor, side: int, backward: bool) -> Tensor:
    """In channels_last. Going `backward`, `x` is the gradient of an output, and the result that of the input."""
    matrices, (batch, _, height, width) = _transforms(side), x.shape
    kernels = _each(matrices.kernels.flip(1) if backward else matrices.kernels, weight.flatten(2).mT)
    kernels = rearrange(kernels, "k point c -> point k c" if backward else "k point c -> point c k")
    rows, columns = -(-height // side), -(-width // side)
    result = x.new_empty(batch, rows, side, columns, side, kernels.shape[2])
    for samples in _pieces(x, kernels.shape[2], side):
        products = torch.bmm(_at_points(x[samples], matrices.inputs, side, halo=1), kernels)
        tiles = _each(matrices.outputs.T, products.transpose(0, 1))
        result[samples] = tiles.view(-1, rows, columns, side, side, tiles.shape[2]).transpose(2, 3)
    whole = result.view(batch, rows * side, columns * side, -1)[:, :height, :width]
    return whole.contiguous().permute(0, 3, 1, 2).detach()  # autograd would forbid changing a view in place


def weight_gradient(x: Tensor, grad: Tensor, side: int) -> Tensor:
    matrices = _transforms(side)
    total = x.new_empty(len(matrices.inputs), grad.shape[1], x.shape[1])
    for samples in _pieces(x, grad.shape[1], side):
        inputs = _at_points(x[samples], matrices.inputs, side, halo=1)
        total.baddbmm_(_at_points(grad[samples], matrices.outputs, side, halo=0).mT, inputs, beta=samples.start > 0)
    return _each(matrices.kernels.T, total.transpose(0, 1)).mT.contiguous().unflatten(2, (3, 3))


def _at_points(maps: Tensor, transform: Tensor, side: int, halo: int) -> Tensor:
    """Of shape (points, tiles, channels)."""
    height, width = maps.shape[2:]
    padding, span = (0, 0, halo, halo + -width % side, halo, halo + -height % side), side + 2 * halo
    pixels = maps.permute(0, 2, 3, 1)
    windows = (F.pad(pixels, padding) if any(padding) else pixels).unfold(1, span, side).unfold(2, span, side)
    return _each(transform, rearrange(windows, "n row column c y x -> (n row column) (y x) c")).transpose(0, 1)


def _each(matrix: Tensor, batch: Tensor) -> Tensor:
    """Many small products are several times as fast as the one long product that they amount to."""
    return torch.bmm(matrix.contiguous().expand(len(batch), -1, -1), batch)


def _pieces(x: Tensor, outputs: int, side: int) -> list[slice]:
    """Runs of samples that stay in the cache, but have enough tiles to be worth reading all kernels for."""
    batch, channels, height, width = x.shape
    tiles = max(_CACHED_ELEMENTS // ((side + 2) ** 2 * max(channels, outputs)), _LEAST_TILES)
    count = max(batch * -(-height // side) * -(-width // side) // tiles, 1)
    step = -(-batch // count)
    return [slice(start, start + step) for start in range(0, batch, step)]


@cache
def _transforms(side: int) -> _Transforms:
    points = torch.tensor(POINTS[side], dtype=torch.float64, device="cpu")

    def evaluation(coefficients: int) -> Tensor:
        powers = torch.arange(coefficients, device="cpu")
        return torch.cat([points[:, None] ** powers, (powers == coefficients - 1)[None]])

    along_one_axis = (evaluation(side + 2).inverse().T.contiguous(), evaluation(3), evaluation(side))
    return _Transforms(*(torch.kron(matrix, matrix).float() for matrix in along_one_axis))

"""Convolution as one dense pixels × pixels matrix for each channel. Best for small maps in large batches."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from dstrain.kernels.depthwise.problem import Cost, Problem, empty_output


def convolve(x: Tensor, weight: Tensor, problem: Problem) -> Tensor:
    rows, columns = problem.height - 1 - problem.radius[0], problem.width - 1 - problem.radius[1]
    every_offset = F.pad(weight[:, 0].to(problem.working_dtype), (columns, columns, rows, rows))
    out = empty_output(x)
    for channels in _pieces(problem):
        windows = every_offset[channels].unfold(1, problem.height, 1).unfold(2, problem.width, 1)
        matrices = windows.reshape(-1, problem.pixels, problem.pixels)
        # The windows come in reverse order of their output pixels.
        y = torch.bmm(_by_channel(x[:, channels], problem), matrices.mT).flip(2)
        out[:, channels] = rearrange(y, "c n (h w) -> n c h w", h=problem.height)
    return out


def weight_gradient(x: Tensor, grad: Tensor, problem: Problem) -> Tensor:
    row_taps = _taps(problem.height, problem.kernel_height, problem.working_dtype, x.device)
    column_taps = _taps(problem.width, problem.kernel_width, problem.working_dtype, x.device)
    gradients = []
    for channels in _pieces(problem):
        pairs = torch.bmm(_by_channel(grad[:, channels], problem).mT, _by_channel(x[:, channels], problem))
        pairs = rearrange(pairs, "c (h w) (y x) -> c (h y) (w x)", h=problem.height, y=problem.height)
        gradients.append(row_taps.T @ (pairs @ column_taps))
    return torch.cat(gradients)[:, None]


def _by_channel(x: Tensor, problem: Problem) -> Tensor:
    return rearrange(x, "n c h w -> c n (h w)").contiguous().to(problem.working_dtype)


@lru_cache(maxsize=256)
def _taps(length: int, kernel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For each pair of an output and an input position, returns a one-hot row for the kernel tap that joins them."""
    positions = torch.arange(length, device=device)
    tap = positions - positions[:, None] + kernel // 2
    return (tap.view(-1, 1) == torch.arange(kernel, device=device)).to(dtype)


def _pieces(problem: Problem) -> list[slice]:
    return problem.pieces(problem.channels, problem.pixels * (problem.pixels + problem.batch))


def convolve_cost(problem: Problem) -> Cost:
    matrices = problem.channels * problem.pixels**2
    return Cost(
        calls=10 + 10 * len(_pieces(problem)),
        moved=3 * matrices + 14 * problem.elements,
        products=problem.batch * matrices,
    )


def weight_gradient_cost(problem: Problem) -> Cost:
    matrices = problem.channels * problem.pixels**2
    cost = convolve_cost(problem)
    return cost._replace(moved=cost.moved + 5 * matrices, products=cost.products + problem.kernel_width * matrices)

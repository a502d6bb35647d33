"""The weight gradient on a CPU, a few kernel columns at a time, so that each call suits oneDNN's depth-wise kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from dstrain.kernels.depthwise.direct import WIDEST_WEIGHT_GRADIENT
from dstrain.kernels.depthwise.problem import Cost, Problem


def weight_gradient(x: Tensor, grad: Tensor, problem: Problem) -> Tensor:
    # Summing by pieces also rounds less than oneDNN's single running total.
    return torch.stack([_by_strips(x[samples], grad[samples], problem) for samples in _pieces(problem)]).sum(0)


def _by_strips(x: Tensor, grad: Tensor, problem: Problem) -> Tensor:
    x, grad = (each.to(problem.working_dtype).contiguous(memory_format=torch.channels_last) for each in (x, grad))
    rows, columns = problem.radius
    # That kernel also declines a map that is lower than the weight.
    added_rows = rows if problem.kernel_height > problem.height else 0
    padded = F.pad(x, (columns, columns, added_rows, added_rows))
    strips = []
    for start in _strip_starts(problem):
        width = min(WIDEST_WEIGHT_GRADIENT, problem.kernel_width - start)
        window = padded.narrow(3, start, problem.width + width - 1)
        shape = (problem.channels, 1, problem.kernel_height, width)
        strips.append(conv2d_weight(window, shape, grad, padding=(rows - added_rows, 0), groups=problem.channels))
    return torch.cat(strips, dim=3)


def _strip_starts(problem: Problem) -> range:
    return range(0, problem.kernel_width, WIDEST_WEIGHT_GRADIENT)


def _pieces(problem: Problem) -> list[slice]:
    return problem.pieces(problem.batch, problem.channels * problem.pixels)


def weight_gradient_cost(problem: Problem) -> Cost:
    strips = len(_strip_starts(problem))
    return Cost(
        calls=len(_pieces(problem)) * (8 + 12 * strips), moved=problem.elements * (2 + 2 * strips), taps=problem.taps
    )

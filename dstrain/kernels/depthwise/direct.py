"""PyTorch's own convolution. Best for small kernels and for little work."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad as gradients

from dstrain.kernels.depthwise.problem import Cost, Problem, empty_output

# Past these widths oneDNN leaves its depth-wise kernels for a general one that is about this many times slower.
WIDEST_CHANNELS_FIRST = 9
WIDEST_WEIGHT_GRADIENT = 3
GENERAL_KERNEL_SLOWDOWN = 7
# It always skips the kernel's rows that fall on padding, and such columns only on maps up to this width.
WIDEST_UNROLLED_MAP = 8


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.conv2d(x, weight, bias, padding=(weight.shape[2] // 2, weight.shape[3] // 2), groups=weight.shape[0])


def convolve(x: Tensor, weight: Tensor, problem: Problem) -> Tensor:
    needs_channels_last = problem.device == "cpu" and problem.kernel_width > WIDEST_CHANNELS_FIRST
    source = x.contiguous(memory_format=torch.channels_last) if needs_channels_last else x
    y, out = conv2d(source, weight.to(x.dtype)), empty_output(x)
    return y if y.stride() == out.stride() else out.copy_(y)


def weight_gradient(x: Tensor, grad: Tensor, problem: Problem) -> Tensor:
    shape = (problem.channels, 1, problem.kernel_height, problem.kernel_width)
    return gradients.conv2d_weight(x, shape, grad, padding=problem.radius, groups=problem.channels)


def convolve_cost(problem: Problem) -> Cost:
    rows, columns = problem.radius
    row_taps = problem.kernel_height - rows * (rows + 1) / problem.height
    skipped = columns * (columns + 1) / problem.width if problem.width <= WIDEST_UNROLLED_MAP else 0
    return Cost(taps=problem.elements * row_taps * (problem.kernel_width - skipped))


def weight_gradient_cost(problem: Problem) -> Cost:
    tuned = problem.kernel_width <= WIDEST_WEIGHT_GRADIENT and problem.kernel_height <= problem.height
    if tuned:
        return convolve_cost(problem)
    return Cost(calls=problem.batch * problem.channels / 30, taps=GENERAL_KERNEL_SLOWDOWN * problem.taps)

"""PyTorch's own convolution. Best for small kernels and for little work."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad as gradients

from dstrain.kernels.depthwise.problem import Problem, Work, empty_output

# Past these widths oneDNN leaves its depth-wise kernels for a general one that is about this many times slower.
WIDEST_CHANNELS_FIRST = 9
WIDEST_WEIGHT_GRADIENT = 3
GENERAL_KERNEL_SLOWDOWN = 7
# It always skips the kernel's rows that fall on padding, and such columns only on maps up to this width.
WIDEST_UNROLLED_MAP = 8


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.conv2d(x, weight, bias, padding=(weight.shape[2] // 2, weight.shape[3] // 2), groups=weight.shape[0])


def conv2d_weight(x: Tensor, grad: Tensor, height: int, width: int, padding: tuple[int, int]) -> Tensor:
    channels = x.shape[1]
    return gradients.conv2d_weight(x, (channels, 1, height, width), grad, padding=padding, groups=channels)


def wants_channels_last(problem: Problem) -> bool:
    return problem.device == "cpu" and problem.kernel_width > WIDEST_CHANNELS_FIRST


def convolve(x: Tensor, weight: Tensor, problem: Problem) -> Tensor:
    source = x.contiguous(memory_format=torch.channels_last) if wants_channels_last(problem) else x
    y, out = conv2d(source, weight.to(x.dtype)), empty_output(x)
    return y if y.stride() == out.stride() else out.copy_(y)


def weight_gradient(x: Tensor, grad: Tensor, problem: Problem) -> Tensor:
    return conv2d_weight(x, grad, problem.kernel_height, problem.kernel_width, problem.radius)


def convolve_work(problem: Problem) -> Work:
    rows, columns = problem.radius
    row_taps = problem.kernel_height - rows * (rows + 1) / problem.height
    skipped = columns * (columns + 1) / problem.width if problem.width <= WIDEST_UNROLLED_MAP else 0
    return Work(taps=problem.elements * row_taps * (problem.kernel_width - skipped))


def weight_gradient_work(problem: Problem) -> Work:
    tuned = problem.kernel_width <= WIDEST_WEIGHT_GRADIENT and problem.kernel_height <= problem.height
    if tuned:
        return convolve_work(problem)
    return Work(calls=problem.batch * problem.channels / 30, taps=GENERAL_KERNEL_SLOWDOWN * problem.taps)

"""PyTorch's convolution on a channels-first copy. On a GPU the two layouts have different kernels."""

from torch import Tensor

from dstrain.kernels.depthwise import direct
from dstrain.kernels.depthwise.problem import Problem, empty_output


def convolve(x: Tensor, weight: Tensor, problem: Problem) -> Tensor:
    return empty_output(x).copy_(direct.conv2d(x.contiguous(), _channels_first(weight.to(x.dtype))))


def weight_gradient(x: Tensor, grad: Tensor, problem: Problem) -> Tensor:
    return direct.weight_gradient(x.contiguous(), grad.contiguous(), problem)


def _channels_first(weight: Tensor) -> Tensor:
    """Copies the weight with channels-first strides. `contiguous()` would not, as its second dimension is 1."""
    return weight.new_empty(weight.shape).copy_(weight)

"""The public function, and the two registered operators behind it.

As registered operators they stay whole under torch.compile. Each one's derivatives are these two again, so gradients
of any order work, and nothing but the arguments is kept for the backward pass.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from dstrain.kernels.depthwise import direct
from dstrain.kernels.depthwise.choice import can_gain, choose
from dstrain.kernels.depthwise.problem import Problem, empty_output
from dstrain.kernels.rerouting import needs_stock_operators
from dstrain.tensors import product_type

# A first call times the methods and caches their matrices. Those must not lie in the memory of a compiled CUDA graph.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def depthwise_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `conv2d(x, weight, bias, padding="same", groups=channels)` by the fastest exact method for the shape.

    Args:
        x: Shape (batch, channels, height, width), with or without the batch.
        weight: Shape (channels, 1, rows, columns), where rows and columns are odd.
        bias: Shape (channels,).
    """
    _check_shapes(x, weight)
    device = x.device.type
    if x.numel() == 0 or not can_gain(max(weight.shape[2:]), x.dtype, device) or needs_stock_operators():
        return direct.conv2d(x, weight, bias)
    if x.dim() == 3:
        return depthwise_conv2d(x[None], weight, bias)[0]
    y = _convolve(x.to(product_type(x)), weight)
    return y if bias is None else y + bias.to(y.dtype)[:, None, None]


def _check_shapes(x: Tensor, weight: Tensor) -> None:
    if x.dim() not in (3, 4) or weight.dim() != 4 or weight.shape[:2] != (x.shape[-3], 1):
        raise ValueError(
            "depthwise_conv2d takes x of (batch, channels, height, width) and a weight of (channels, 1, rows, columns),"
            f" not {tuple(x.shape)} and {tuple(weight.shape)}."
        )
    if weight.shape[2] % 2 == 0 or weight.shape[3] % 2 == 0:
        raise ValueError(f"depthwise_conv2d takes odd kernel sizes, not {tuple(weight.shape[2:])}.")


@torch.library.custom_op("dstrain::depthwise_conv2d", mutates_args=(), tags=_TAGS)
def _convolve(x: Tensor, weight: Tensor) -> Tensor:
    problem = Problem.of(x, *weight.shape[2:])
    reaching = _fit_kernel(weight, problem.kernel_height, problem.kernel_width)
    with torch.autocast(problem.device, enabled=False), torch.cuda.device_of(x):
        return choose(problem).convolve.convolve(x, reaching, problem)


@torch.library.custom_op("dstrain::depthwise_conv2d_weight_gradient", mutates_args=(), tags=_TAGS)
def _weight_gradient(x: Tensor, grad: Tensor, kernel_height: int, kernel_width: int) -> Tensor:
    problem = Problem.of(x, kernel_height, kernel_width)
    with torch.autocast(problem.device, enabled=False), torch.cuda.device_of(x):
        reaching = choose(problem).weight_gradient.weight_gradient(x, grad, problem)
    gradient = _empty_weight_gradient(x, grad, kernel_height, kernel_width)
    return gradient.copy_(_fit_kernel(reaching, kernel_height, kernel_width))


def _fit_kernel(kernel: Tensor, height: int, width: int) -> Tensor:
    """Crops or zero-pads a kernel around its centre."""
    rows, columns = (height - kernel.shape[2]) // 2, (width - kernel.shape[3]) // 2
    return F.pad(kernel, (columns, columns, rows, rows)) if rows or columns else kernel


def _empty_weight_gradient(x: Tensor, grad: Tensor, kernel_height: int, kernel_width: int) -> Tensor:
    return x.new_empty((x.shape[1], 1, kernel_height, kernel_width), dtype=torch.float32)


def _save_tensors(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _convolve_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    return (
        _convolve(grad, weight.flip(2, 3)) if ctx.needs_input_grad[0] else None,
        _weight_gradient(x, grad, *weight.shape[2:]) if ctx.needs_input_grad[1] else None,
    )


def _weight_gradient_backward(ctx: Any, kernel: Tensor) -> tuple[Tensor | None, ...]:
    x, grad = ctx.saved_tensors
    return _convolve(grad, kernel.flip(2, 3)), _convolve(x, kernel), None, None


_convolve.register_fake(lambda x, weight: empty_output(x))
_convolve.register_autograd(_convolve_backward, setup_context=_save_tensors)
_weight_gradient.register_fake(_empty_weight_gradient)
_weight_gradient.register_autograd(_weight_gradient_backward, setup_context=_save_tensors)


# FLOP counters see the convolution's nominal work, whichever method runs.
@register_flop_formula(torch.ops.dstrain.depthwise_conv2d)
def _convolve_flops(x: torch.Size, weight: torch.Size, **_: Any) -> int:
    return 2 * math.prod(x) * math.prod(weight[2:])


@register_flop_formula(torch.ops.dstrain.depthwise_conv2d_weight_gradient)
def _weight_gradient_flops(x: torch.Size, grad: torch.Size, *kernel: int, **_: Any) -> int:
    return 2 * math.prod(x) * math.prod(kernel)

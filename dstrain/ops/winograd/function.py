"""The public function, and the two registered operators behind it, whose derivatives are these two again."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_input, conv2d_weight
from torch.utils.flop_counter import register_flop_formula

from dstrain.ops.depthwise.problem import is_channels_last
from dstrain.ops.rerouting import Convolve, reroute, runs_eagerly
from dstrain.ops.tensors import product_type
from dstrain.ops.winograd import tiles
from dstrain.ops.winograd.choice import DIRECT, tile_side

FEWEST_CHANNELS = 64


def accelerate_dense(model: nn.Module) -> list[str]:
    """Makes wide 3×3 layers use `winograd_conv2d`, in place, and returns the names of those it changed."""

    def replacement(layer: nn.Conv2d) -> Convolve | None:
        wide = min(layer.in_channels, layer.out_channels) >= FEWEST_CHANNELS and layer.groups == 1
        return winograd_conv2d if wide and layer.kernel_size == (3, 3) and layer.stride == (1, 1) else None

    return reroute(model, replacement)


def winograd_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`conv2d(x, weight, bias, padding=1)` for a 3×3 kernel, by the fastest method for the shape."""
    if not _gains(x, weight):
        return F.conv2d(x, weight, bias, padding=1)
    y = _convolve(x, weight, False)
    return y if bias is None else y + bias[:, None, None]


def _gains(x: Tensor, weight: Tensor) -> bool:
    if not (x.is_cpu and x.dtype == product_type(weight) == torch.float32 and x.dim() == 4 and is_channels_last(x)):
        return False
    if not runs_eagerly() or x.shape[1] != weight.shape[1]:
        return False
    return tile_side(x.shape, len(weight), torch.is_grad_enabled() and weight.requires_grad) != DIRECT


@torch.library.custom_op("dstrain::winograd_conv2d", mutates_args=())
def _convolve(x: Tensor, weight: Tensor, backward: bool) -> Tensor:
    shape = _output_shape(x, weight, backward)
    with torch.autocast("cpu", enabled=False):
        if side := tile_side(x.shape, shape[1], False):
            return tiles.convolve(x, weight, side, backward)
        y = conv2d_input(shape, weight, x, padding=1) if backward else F.conv2d(x, weight, padding=1)
        return y.contiguous(memory_format=torch.channels_last)


@torch.library.custom_op("dstrain::winograd_conv2d_weight_gradient", mutates_args=())
def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        if side := tile_side(x.shape, grad.shape[1], True):
            return tiles.weight_gradient(x, grad, side)
        return conv2d_weight(x, (grad.shape[1], x.shape[1], 3, 3), grad, padding=1).contiguous()


def _output_shape(x: Tensor, weight: Tensor, backward: bool) -> tuple[int, ...]:
    return len(x), weight.shape[backward], *x.shape[2:]


@_convolve.register_fake
def _empty_output(x: Tensor, weight: Tensor, backward: bool) -> Tensor:
    return x.new_empty(_output_shape(x, weight, backward)).contiguous(memory_format=torch.channels_last)


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.goes_backward = inputs[2:] == (True,)


def _convolve_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    return (
        _convolve(grad, weight, not ctx.goes_backward) if ctx.needs_input_grad[0] else None,
        _weight_gradient(*((grad, x) if ctx.goes_backward else (x, grad))) if ctx.needs_input_grad[1] else None,
        None,
    )


def _weight_gradient_backward(ctx: Any, kernel: Tensor) -> tuple[Tensor, Tensor]:
    x, grad = ctx.saved_tensors
    return _convolve(grad, kernel, True), _convolve(x, kernel, False)


_convolve.register_autograd(_convolve_backward, setup_context=_remember)
_weight_gradient.register_fake(lambda x, grad: x.new_empty(grad.shape[1], x.shape[1], 3, 3))
_weight_gradient.register_autograd(_weight_gradient_backward, setup_context=_remember)


# FLOP counters see the convolution's nominal work.
@register_flop_formula(torch.ops.dstrain.winograd_conv2d)
def _convolve_flops(x: torch.Size, weight: torch.Size, *rest: Any, **others: Any) -> int:
    return 2 * math.prod(x) // x[1] * math.prod(weight)


@register_flop_formula(torch.ops.dstrain.winograd_conv2d_weight_gradient)
def _weight_gradient_flops(x: torch.Size, grad: torch.Size, **others: Any) -> int:
    return 2 * math.prod(x) * grad[1] * 9

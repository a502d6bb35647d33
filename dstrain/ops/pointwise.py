"""Wide 1×1 convolutions on a CPU as matrix products, which beat oneDNN's weight gradient."""

from functools import partial
from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.ops.depthwise.problem import is_channels_last
from dstrain.ops.rerouting import Convolve, reroute, runs_eagerly
from dstrain.ops.tensors import product_type

# The smallest layers that gain. In fp32, oneDNN wins where it has AVX-512.
FEWEST_WEIGHTS = {torch.bfloat16: 2**19}
if torch.backends.cpu.get_cpu_capability() == "AVX2":
    FEWEST_WEIGHTS[torch.float32] = 2**18


def accelerate_pointwise(model: nn.Module) -> list[str]:
    def replacement(layer: nn.Conv2d) -> Convolve | None:
        wide = layer.in_channels * layer.out_channels >= min(FEWEST_WEIGHTS.values())
        return partial(_convolve, layer.stride) if wide and layer.kernel_size == (1, 1) and layer.groups == 1 else None

    return reroute(model, replacement)


def _convolve(stride: tuple[int, ...], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = product_type(weight)
    if not runs_eagerly() or not _gains(x, weight, dtype):
        return F.conv2d(x, weight, bias, stride)
    bias = None if bias is None else bias.to(dtype)
    return _Product.apply(x.to(dtype), weight.to(dtype), bias, stride)


def _gains(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    learns, wide = torch.is_grad_enabled() and weight.requires_grad, weight.numel() >= FEWEST_WEIGHTS.get(dtype, inf)
    return x.is_cpu and learns and wide and x.dim() == 4 and is_channels_last(x)


class _Product(torch.autograd.Function):
    """Keeps the weight itself. `F.linear` would keep a view of it, and so the memory that ZeRO-3 means to free."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.read = (..., slice(None, None, stride[0]), slice(None, None, stride[1])) if max(stride) > 1 else ...
        return _times(x[ctx.read], weight.flatten(1), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_x = _times(grad, weight.flatten(1).T, None) if ctx.needs_input_grad[0] else None
        if d_x is not None and ctx.read is not ...:
            d_x, d_read = torch.zeros_like(x), d_x
            d_x[ctx.read] = d_read
        d_weight = (_pixels(grad).T @ _pixels(x[ctx.read])).view_as(weight) if ctx.needs_input_grad[1] else None
        return d_x, d_weight, _pixels(grad).sum(0) if ctx.needs_input_grad[2] else None, None


def _times(maps: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    y = F.linear(_pixels(maps), matrix, bias).view(len(maps), *maps.shape[2:], len(matrix)).movedim(-1, 1)
    # Autograd lets nothing write in place to a view that a custom function returns.
    return y if torch.is_grad_enabled() else y.detach()


def _pixels(maps: Tensor) -> Tensor:
    return maps.movedim(1, -1).flatten(0, 2)

"""Strided depth-wise layers in bf16 on a CPU, where oneDNN takes ten times longer for the input's gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from dstrain.kernels.rerouting import needs_stock_operators
from dstrain.tensors import product_type


def strided_conv2d(stride: tuple[int, ...], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    geometry: dict[str, Any] = {"stride": stride, "padding": [n // 2 for n in weight.shape[2:]], "groups": len(weight)}
    suits = x.is_cpu and x.dim() == 4 and product_type(weight) == torch.bfloat16 and x.requires_grad
    if not suits or torch.compiler.is_compiling() or needs_stock_operators():
        return F.conv2d(x, weight, bias, **geometry)
    y = _Convolution.apply(x.bfloat16(), weight.bfloat16(), geometry)
    return y if bias is None else y + bias.bfloat16()[:, None, None]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: dict[str, Any]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return F.conv2d(x, weight, **geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        # The weight's layout decides the result's.
        precise = weight.to(torch.float32, memory_format=torch.channels_last)
        d_weight = conv2d_weight(x, weight.shape, grad, **ctx.geometry) if ctx.needs_input_grad[1] else None
        return conv2d_input(x.shape, precise, grad.float(), **ctx.geometry).to(x.dtype), d_weight, None

"""1×1 convolutions as matrix products, which beat oneDNN's weight gradient in fp32 on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.ops.depthwise.layer import has_own_forward


def accelerate_pointwise(model: nn.Module) -> None:
    """In place. Each layer keeps its class, parameters and hooks."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and not has_own_forward(layer):
            is_pointwise = layer.kernel_size == layer.stride == (1, 1) and layer.padding == (0, 0)
            if is_pointwise and layer.groups == 1 and layer.bias is None:
                vars(layer)["_conv_forward"] = _convolve


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    fp32_on_cpu = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    learning = torch.is_grad_enabled() and weight.requires_grad and bias is None
    if fp32_on_cpu and learning and x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last):
        return _Product.apply(x, weight)
    return F.conv2d(x, weight, bias)


class _Product(torch.autograd.Function):
    """Keeps the parameter itself. `F.linear` would keep a view of it, and so the memory that ZeRO-3 means to free."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        # Detached, the result is no view, which an in-place activation after it could not change.
        return (x.movedim(1, -1) @ weight.flatten(1).T).movedim(-1, 1).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        x, grad = x.movedim(1, -1), grad.movedim(1, -1).contiguous()
        return (
            (grad @ weight.flatten(1)).movedim(-1, 1) if ctx.needs_input_grad[0] else None,
            (grad.flatten(0, -2).T @ x.flatten(0, -2)).view_as(weight) if ctx.needs_input_grad[1] else None,
        )

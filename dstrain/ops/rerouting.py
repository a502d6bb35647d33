"""Putting a faster convolution into the layers of any model. Each keeps its class, parameters and hooks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def reroute(
    model: nn.Module, suits: Callable[[nn.Conv2d], bool], convolve: Callable[[Tensor, Tensor, Tensor | None], Tensor]
) -> list[str]:
    """Only ordinary layers whose output has their input's size are asked about. Returns the changed ones' names."""
    plain = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d) and _is_plain(layer)}
    changed = [name for name, layer in plain.items() if suits(layer)]
    for name in changed:
        vars(plain[name])["_conv_forward"] = convolve
    return changed


def needs_stock_operators() -> bool:
    """An exported graph must run without dstrain, and torch.func cannot differentiate a registered operator."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def _is_plain(layer: nn.Conv2d) -> bool:
    has_own_forward = any(
        name in vars(layer) or getattr(type(layer), name) is not getattr(nn.Conv2d, name)
        for name in ("forward", "_conv_forward")
    )
    return (
        not has_own_forward
        and all(size % 2 == 1 for size in layer.kernel_size)
        and layer.stride == layer.dilation == (1, 1)
        and layer.padding_mode == "zeros"
        and layer.padding in ("same", tuple(size // 2 for size in layer.kernel_size))
    )

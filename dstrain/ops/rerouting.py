"""Putting other operators into the layers of any model. Each keeps its class, parameters and hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Convolve = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def reroute(model: nn.Module, replacement: Callable[[nn.Conv2d], Convolve | None]) -> list[str]:
    """Only ordinary layers that are padded by their kernel's radius are asked about. Returns the changed ones."""
    changed = []
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d) and _is_plain(layer) and (convolve := replacement(layer)):
            vars(layer)["_conv_forward"] = convolve
            changed.append(name)
    return changed


def replace_function(layer: nn.Module, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Within the layer's forward pass, whatever its class makes of it."""
    # Not the bound method, which the compiler knows by its identity: each block would need a graph of its own.
    forward = vars(layer).get("forward") or partial(type(layer).forward, layer)
    vars(layer)["forward"] = partial(_forward, forward, original, replacement)


def needs_stock_operators() -> bool:
    """An exported graph must run without dstrain, and torch.func cannot differentiate a registered operator."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def runs_eagerly() -> bool:
    """For the operators that give way to the stock ones under torch.compile too."""
    return not (torch.compiler.is_compiling() or needs_stock_operators())


def _is_plain(layer: nn.Conv2d) -> bool:
    has_own_forward = any(
        name in vars(layer) or getattr(type(layer), name) is not getattr(nn.Conv2d, name)
        for name in ("forward", "_conv_forward")
    )
    return (
        not has_own_forward
        and all(size % 2 == 1 for size in layer.kernel_size)
        and layer.dilation == (1, 1)
        and layer.padding_mode == "zeros"
        and layer.padding in ("same", tuple(size // 2 for size in layer.kernel_size))
    )


def _forward(forward: Callable[..., Any], original: Any, replacement: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _Replacing(original, replacement):
        return forward(*args, **kwargs)


class _Replacing(TorchFunctionMode):
    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        self.original, self.replacement = original, replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.replacement if func is self.original else func)(*args, **(kwargs or {}))

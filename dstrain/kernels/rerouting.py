"""Putting other operators into the layers of any model. Each keeps its class, parameters and hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


def replace_function(layer: nn.Module, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Within the layer's forward pass, whatever its class makes of it."""
    # Not the bound method, which the compiler knows by its identity: each block would need a graph of its own.
    forward = vars(layer).get("forward") or partial(type(layer).forward, layer)
    vars(layer)["forward"] = partial(_forward, forward, original, replacement)


def needs_stock_operators() -> bool:
    """An exported graph must run without dstrain, and torch.func cannot differentiate a registered operator."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def _forward(forward: Callable[..., Any], original: Any, replacement: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _Replacing(original, replacement):
        return forward(*args, **kwargs)


class _Replacing(TorchFunctionMode):
    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        self.original, self.replacement = original, replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.replacement if func is self.original else func)(*args, **(kwargs or {}))

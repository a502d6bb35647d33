"""Activation checkpointing of any model's repeated blocks."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The innermost composite modules of which some parent holds several, such as residual or attention blocks."""
    composite = {m for m in model.modules() if m is not model and _is_composite(m)}
    # Plain sequences, and modules outside lists, are mostly parts of blocks. They count where nothing else is found.
    tiers: list[tuple[Any, set[nn.Module]]] = [
        (_LISTS, {m for m in composite if not isinstance(m, nn.Sequential)}),
        (nn.Module, composite),
    ]
    for parents, candidates in tiers:
        repeated: set[type] = set()
        for parent in model.modules():
            if isinstance(parent, parents):
                kinds = Counter(type(child) for child in parent.children() if child in candidates)
                repeated |= {kind for kind, count in kinds.items() if count > 1}
        if blocks := {m for m in candidates if type(m) in repeated}:
            return [m for m in model.modules() if m in blocks and sum(inner in blocks for inner in m.modules()) == 1]
    return []


def _is_composite(module: nn.Module) -> bool:
    can_be_called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    return can_be_called and any(list(child.parameters()) for child in module.children())


def recompute_in_backward(block: nn.Module) -> None:
    block.forward = partial(_checkpointed, block, block.forward)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():  # a compiled graph applies each change of a buffer once by itself
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    before = [(m, name, buffer.clone()) for m in block.modules() for name, buffer in m.named_buffers(recurse=False)]
    contexts = (nullcontext(), _on_copies(before))
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)


@contextmanager
def _on_copies(copies: list[tuple[nn.Module, str, torch.Tensor]]) -> Iterator[None]:
    """Recompute from the buffers as the first pass found them, and leave the real ones, such as BatchNorm's, alone."""
    real = [(module, name, module._buffers[name]) for module, name, _ in copies]
    try:
        for module, name, buffer in copies:
            module._buffers[name] = buffer
        yield
    finally:
        for module, name, kept in real:
            module._buffers[name] = kept

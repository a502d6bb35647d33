"""Runs a module's forward pass again in the backward pass, so that its activations need not be held meanwhile."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop


def recomputed(module: nn.Module, forward: Callable[..., Any], stop_early: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `forward` under torch's activation checkpointing. The repeat sees `module` as the first pass found it.

    With `stop_early` it ends once it has the last tensor that is needed, which often spares a matrix product.
    """
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    contexts = (nullcontext(), _Replay(module))
    # A block may add to a list or a cache that it is given. Only the first pass gets the caller's own.
    first, before = [(args, kwargs)], _copy_containers((args, kwargs))

    def call(*tensors: Tensor) -> Any:
        args, kwargs = first.pop() if first else _copy_containers(before)
        return forward(*args, **kwargs)

    tensors = [leaf for leaf in tree_leaves(before) if isinstance(leaf, Tensor)]  # they tell torch the device
    with set_checkpoint_early_stop(stop_early):
        return checkpoint(call, *tensors, use_reentrant=False, context_fn=lambda: contexts)


def _copy_containers(value: Any, depth: int = 3) -> Any:
    """Copies lists, dicts and plain objects, the objects `depth` levels deep. Tensors and modules are shared."""

    def copy_object(leaf: Any) -> Any:
        if not (depth and hasattr(leaf, "__dict__")) or callable(leaf) or isinstance(leaf, Tensor | ModuleType | Enum):
            return leaf
        twin = copy.copy(leaf)
        vars(twin).update(_copy_containers(vars(leaf), depth - 1))
        return twin

    return tree_map(copy_object, value)


class _Replay:
    """torch restores its own generators for a repeat, but not buffers, attributes or Python's generators."""

    def __init__(self, module: nn.Module) -> None:
        self._modules = list(module.modules())
        self._attributes = [_with_copied_buffers(vars(each)) for each in self._modules]
        self._generators = random.getstate(), np.random.get_state()

    def __enter__(self) -> None:
        self._active = self._as_before()  # a gradient penalty repeats the pass twice
        self._active.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._active.__exit__(None, None, None)

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        attributes, generators = [vars(each) for each in self._modules], (random.getstate(), np.random.get_state())
        self._set([_with_copied_buffers(each) for each in self._attributes], self._generators)
        yield
        self._set(attributes, generators)

    def _set(self, attributes: list[dict[str, Any]], generators: tuple[Any, Any]) -> None:
        for module, values in zip(self._modules, attributes, strict=True):
            object.__setattr__(module, "__dict__", values)
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def _with_copied_buffers(attributes: dict[str, Any]) -> dict[str, Any]:
    buffers = attributes["_buffers"]
    return attributes | {"_buffers": {name: None if kept is None else kept.clone() for name, kept in buffers.items()}}

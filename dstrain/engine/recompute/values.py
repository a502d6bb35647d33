"""Results of operators that are either held or can be computed again.

A value that is not held refers to the call that makes it, and that call to its inputs. So Python's reference counts
keep exactly what the backward pass still needs, and no call is repeated more than once.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from dstrain.engine.partitions import gathered

_NESTS = (list, tuple)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Value:
    """The contents of one storage between two writes."""

    number: int
    size: int
    """Bytes. What exists anyway, such as weights and the batch, counts as 0."""
    call: "Call | None"
    storage: UntypedStorage | None = None
    uses: int = 0


class View:
    """How to see a value, or a weight that ZeRO-3 may have released since, as the tensor that it once was."""

    __slots__ = ("__weakref__", "_conjugate", "_dtype", "_layout", "source")

    def __init__(self, source: Value | nn.Parameter, tensor: Tensor) -> None:
        self.source, self._dtype, self._conjugate = source, tensor.dtype, tensor.is_conj()
        start = 0 if isinstance(source, Value) else source.storage_offset()
        self._layout = (tensor.storage_offset() - start, tensor.size(), tensor.stride())

    def tensor(self, copy: bool = False) -> Tensor:
        offset, size, stride = self._layout
        if isinstance(self.source, Value):
            storage = _restore(self.source)
        else:
            weight = gathered(self.source)
            storage, offset = weight.untyped_storage(), offset + weight.storage_offset()
        tensor = torch.empty(0, dtype=self._dtype, device=storage.device)
        tensor.set_(storage.clone() if copy else storage, offset, size, stride)
        return tensor.conj() if self._conjugate else tensor


@dataclass(eq=False, slots=True)
class Call:
    operator: Callable[..., Any]
    arguments: Any
    """Positional and named ones, with views in place of tensors."""
    inputs: list[Value]
    written: list[View]
    outputs: dict[int, "weakref.ref[Value]"] = field(default_factory=dict)
    """By their place among the written arguments and then the results."""
    generator: tuple[torch.Generator, Tensor] | None = None
    grad_enabled: bool = False

    def repeat(self, last_time: bool) -> list[Value]:
        """Give a storage to each output that is still wanted and has none, and return those."""
        written = {view: view.tensor(copy=not (last_time and _is_spare(view.source))) for view in self.written}
        args, kwargs = map_leaves(self.arguments, View, lambda v: written[v] if v in written else v.tensor())
        with _generator_at(self.generator), torch.set_grad_enabled(self.grad_enabled), torch._C._DisableAutocast():
            results = [*written.values(), *tensors_in(self.operator(*args, **kwargs))]
        made = {at: value for at, output in self.outputs.items() if (value := output()) and value.storage is None}
        for place, value in made.items():
            value.storage, value.call = results[place].untyped_storage(), None if last_time else self
        return list(made.values())


def _restore(value: Value) -> UntypedStorage:
    """The value's storage, computed from its nearest held ancestors. Chains are too long for recursion."""
    pending = [value]
    while value.storage is None:
        if pending[-1].storage is not None or (call := pending[-1].call) is None:
            pending.pop()
        elif lacking := next((source for source in call.inputs if source.storage is None), None):
            pending.append(lacking)
        else:
            call.repeat(last_time=True)
    return value.storage


def _is_spare(source: Value | nn.Parameter) -> bool:
    """Whether nothing else reads it, so that it may be overwritten as it was the first time."""
    return isinstance(source, Value) and source.uses == 1 and source.size > 0


@contextmanager
def _generator_at(recorded: tuple[torch.Generator, Tensor] | None) -> Iterator[None]:
    if not recorded:
        yield
        return
    generator, then = recorded
    now = generator.get_state()
    generator.set_state(then)
    yield
    generator.set_state(now)


def map_leaves(tree: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """An operator's arguments are plain nests, for which this is several times as fast as torch's pytree."""
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in _NESTS:
        return [map_leaves(item, kind, function) for item in tree]
    return {key: map_leaves(item, kind, function) for key, item in tree.items()} if type(tree) is dict else tree


def tensors_in(tree: Any) -> list[Tensor]:
    found = []
    for item in tree if isinstance(tree, _NESTS) else (tree,):
        if isinstance(item, _NESTS):
            found += tensors_in(item)
        elif isinstance(item, Tensor) and item.layout == torch.strided:
            found.append(item)
    return found

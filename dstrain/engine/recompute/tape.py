"""Recording one forward pass, operator by operator, while holding only some of what autograd stores."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._subclasses import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from dstrain.engine.partitions import gathered
from dstrain.engine.recompute.operators import Traits, traits_of
from dstrain.engine.recompute.trace import NO_CALL, Trace
from dstrain.engine.recompute.values import Call, Value, View, map_leaves, tensors_in

_PLAIN = (Tensor, nn.Parameter, FakeTensor)


@dataclass(frozen=True)
class Precedent:
    """An earlier pass. As long as this one calls the same operators, it keeps the same values."""

    operators: list[Any]
    kept: Set[int]


class Tape(TorchDispatchMode):
    def __init__(self, budget: int, precedent: Precedent | None = None, timed: bool = False) -> None:
        super().__init__()
        self.operators: list[Any] = []
        self.values: list[Value] = []
        self._trace, self._room, self._precedent, self._timed = Trace(), budget, precedent, timed
        # By a storage's address, which the weak reference keeps from being given to another.
        self._current: dict[int, tuple[Value, StorageWeakRef]] = {}
        self._calls: list[Call] = []
        self._weight_views: list[View] = []
        self._blank: set[Value] = set()
        self._stored: list[tuple[int, weakref.ref[View]]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that hides a mode from the compiler costs more than the recording

    @contextmanager
    def recording(self) -> Iterator[None]:
        # The graph keeps its hooks, and through them must not keep the tape and all its values.
        pack = weakref.WeakMethod(self._pack)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: pack()(tensor), _unpack), self:  # type: ignore[misc]
            yield

    def trace(self) -> Trace:
        """Nodes that are gone already, such as those of a metric, do not count."""
        nodes: dict[int, dict[int, None]] = {}
        for node, reference in self._stored:
            if (view := reference()) and isinstance(view.source, Value):
                nodes.setdefault(node, {})[view.source.number] = None
        self._trace.stored = [tuple(values) for values in nodes.values()]
        return self._trace

    def hold_weights(self, weights: Iterable[nn.Parameter]) -> None:
        """Gather ZeRO-3's weights now, for as long as a call needs them."""
        whole = {weight: Value(-1, 0, None, gathered(weight).clone().untyped_storage()) for weight in weights}
        for view in self._weight_views:
            view.source = whole[view.source]  # type: ignore[index]

    def settle(self, kept: Set[int]) -> None:
        """Hold exactly the values `kept`, computing those that this pass has not held, and let go of the rest."""
        trace, values = self._trace, self.values
        for value in values:
            if value.call and value.number not in kept:
                value.storage = None
        calls = sorted(trace.repeats(kept, {value.number for value in values if value.storage is not None}))
        last_reads = {number: call for call in calls for number in trace.inputs[call]}
        for call in calls:
            self._calls[call].repeat(last_time=False)
            for number in trace.inputs[call] + trace.outputs[call]:
                if values[number].call and number not in kept and last_reads.get(number, call) == call:
                    values[number].storage = None
        for value in values:
            if value.storage is not None:
                value.call = None
        self.values, self._calls, self._current, self._blank, self._weight_views = [], [], {}, set(), []

    def value_of(self, tensor: Tensor) -> Value:
        storage = tensor.untyped_storage()
        known = self._current.get(storage._cdata)
        return known[0] if known else self._new_value(storage, 0, None)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, traits_of(operator)
        if traits.only_views:
            return self.run(operator, args, kwargs)
        given, written = tensors_in([*args, *kwargs.values()]), []
        if traits.writes:
            written = tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in traits.writes])
            written = list({id(tensor): tensor for tensor in written}.values())
        call = self._call(operator, traits, args, kwargs, given, written)
        before = [self._before_write(tensor) for tensor in written]
        began = self._clock(given)
        result = self.run(operator, args, kwargs)
        seconds = self._clock(given) - began

        results = tensors_in(result)
        known = {tensor.untyped_storage()._cdata for tensor in given}
        for place, tensor in enumerate([*written, *results]):
            key = (storage := tensor.untyped_storage())._cdata
            if place < len(written) and not before[place].size:
                self._new_value(storage, 0, None)  # a buffer: it is not ours to make again
            elif place < len(written) or key not in known:
                known.add(key)
                value = self._new_value(storage, storage.nbytes(), call if type(tensor) in _PLAIN else None)
                if call:
                    call.outputs[place] = weakref.ref(value)
        if call and call.outputs:
            self._add(operator, traits, call, seconds, results)
        return result

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        return operator(*args, **kwargs)

    def _call(
        self, operator: Any, traits: Traits, args: Any, kwargs: Any, given: list[Tensor], written: list[Tensor]
    ) -> Call | None:
        if not traits.repeatable or any(type(tensor) not in _PLAIN for tensor in given):
            return None
        if traits.allocates:
            return Call(operator, ((), {}), [], [])  # completed by `_add`, without its argument's contents
        changed = {id(tensor) for tensor in written if traits.overwrites}
        views = {id(tensor): self._view(tensor, overwritten=id(tensor) in changed) for tensor in given}
        arguments = map_leaves([args, kwargs], Tensor, lambda tensor: views.get(id(tensor), tensor))
        for place in traits.statistics:
            arguments[0][place] = None if args[place] is None else args[place].clone()
        inputs = list(dict.fromkeys(view.source for view in views.values() if isinstance(view.source, Value)))
        call = Call(operator, arguments, inputs, [views[id(tensor)] for tensor in written])
        call.grad_enabled = torch.is_grad_enabled()
        if traits.random:
            generator = kwargs.get("generator") or _default_generator(kwargs.get("device"), given)
            call.generator = (generator, generator.get_state())
        return call

    def _add(self, operator: Any, traits: Traits, call: Call, seconds: float, results: list[Tensor]) -> None:
        made = [value for reference in call.outputs.values() if (value := reference())]
        if traits.allocates:
            call.operator = _allocator(made[0].size, results[0].device)
        if traits.blank:
            self._blank.update(made)
        trace, precedent = self._trace, self._precedent
        if precedent and precedent.operators[len(self.operators) : len(self.operators) + 1] != [operator]:
            self._precedent = precedent = None
        self.operators.append(operator)
        self._calls.append(call)
        for value in made:
            trace.makers[value.number] = len(trace.inputs) if value.call else NO_CALL
        trace.inputs.append(tuple(value.number for value in call.inputs))
        trace.outputs.append(tuple(value.number for value in made))
        trace.seconds.append(seconds)
        for tensor in results if precedent else []:
            if (value := self.value_of(tensor)).number in precedent.kept:  # type: ignore[union-attr]
                self._hold(value, tensor.untyped_storage())

    def _new_value(self, storage: UntypedStorage, size: int, call: Call | None) -> Value:
        value = Value(len(self.values), size, call, None if call else storage)
        self.values.append(value)
        self._current[storage._cdata] = (value, StorageWeakRef(storage))
        self._trace.sizes.append(size)
        self._trace.makers.append(NO_CALL)
        return value

    def _view(self, tensor: Tensor, overwritten: bool = False) -> View:
        if (weight := _sharded(tensor)) is not None:
            self._weight_views.append(View(weight, tensor))
            return self._weight_views[-1]
        value = self.value_of(tensor)
        value.uses += 1
        if value in self._blank and not overwritten:
            value.storage, value.call, self._trace.makers[value.number] = tensor.untyped_storage(), None, NO_CALL
        return View(value, tensor)

    def _before_write(self, tensor: Tensor) -> Value:
        """The old contents may be needed again, by this call or by one that has read them."""
        if (value := self.value_of(tensor)).storage is not None:
            if value.call and not (self._precedent and value.number in self._precedent.kept):
                value.storage, self._room = None, self._room + value.size
            elif value.uses:
                value.storage = value.storage.clone()
        return value

    def _hold(self, value: Value, storage: UntypedStorage) -> None:
        if value.storage is None and value.size <= self._room:
            value.storage, self._room = storage, self._room - value.size

    def _pack(self, tensor: Tensor) -> View | Tensor:
        if type(tensor) not in _PLAIN or tensor.layout != torch.strided:
            return tensor.detach()
        view = self._view(tensor)
        if isinstance(view.source, Value) and not self._precedent:
            self._hold(view.source, tensor.untyped_storage())
        self._stored.append((torch._C._autograd._get_sequence_nr(), weakref.ref(view)))
        return view

    def _clock(self, given: list[Tensor]) -> float:
        if self._timed and any(tensor.is_cuda for tensor in given):
            torch.cuda.synchronize()
        return time.perf_counter()


def _unpack(packed: View | Tensor) -> Tensor:
    # A gradient penalty unpacks while the tape still runs.
    with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
        return packed.tensor() if isinstance(packed, View) else packed


def _sharded(tensor: Tensor) -> Any:
    """The ZeRO-3 weight that `tensor` shows, if any."""
    base = tensor if tensor._base is None else tensor._base
    return base if hasattr(base, "ds_id") else None


def _default_generator(device: torch.device | None, given: list[Tensor]) -> torch.Generator:
    if (device or (given[0].device if given else torch.device("cpu"))).type == "cuda":
        return torch.cuda.default_generators[torch.cuda.current_device()]
    return torch.default_generator


def _allocator(size: int, device: torch.device) -> Callable[[], Tensor]:
    return lambda: torch.empty(size, dtype=torch.uint8, device=device)

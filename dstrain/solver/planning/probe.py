"""Watches a trial pass: which tensors it makes and stores, region by region, and which weights it changes."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from dstrain.engine.activations import Call
from dstrain.engine.weight_writes import storage_of, written_by

_LARGEST_REAL_ELEMENTS = 2**20
_NORMS = (torch.ops.aten.native_layer_norm.default, torch.ops.aten.native_group_norm.default)


@dataclass(eq=False)
class _Stored:
    """Takes a tensor's place in the graph, so that the trial holds no activations."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Probe(TorchDispatchMode):
    """Tensors are numbered by their storage, so a view has the number of its base."""

    def __init__(self, fakes: FakeTensorMode | None, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.operators: list[set[int]] = []
        """The tensors that each operator reads or makes."""
        self.growing: set[int] = set()
        """What follows from the batch, and so grows with it."""
        self.unfused: set[int] = set()
        self.written: set[int] = set()
        self.passes: list[list[Call]] = []
        self.flops = self.logits = self.gradient_order = 0
        self._fakes = fakes
        # The weak reference keeps a storage's address from being given to another.
        self._numbers: dict[int, tuple[int, StorageWeakRef | Tensor]] = {}
        self._stored: list[tuple[Call, int, weakref.ref[_Stored]]] = []
        self._packed: set[int] = set()
        self._weights = {self.number(weight) for weight in weights}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # hiding the mode from the compiler would import it, which takes a second

    def number(self, tensor: Tensor, is_new: bool = False) -> int:
        if (storage := storage_of(tensor)) not in self._numbers:
            dense = tensor.layout == torch.strided
            self._numbers[storage] = len(self.sizes), StorageWeakRef(tensor.untyped_storage()) if dense else tensor
            self.sizes.append(tensor.untyped_storage().nbytes() if is_new and dense else 0)
        return self._numbers[storage][0]

    def numbers(self, nest: Any, is_new: bool = False) -> set[int]:
        return {self.number(leaf, is_new) for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)}

    def record(self, work: Callable[[], Any]) -> None:
        """Runs one forward pass."""
        self.passes.append([Call()])
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack), self:
            result = work()
        for call, number, stored in self._stored:
            if stored():  # a part of the graph that is gone already, such as a metric's, does not count
                call.stored.add(number)
        self._stored = []
        del result

    def region(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a region's `forward`."""
        with self._call(Call(name, self.numbers([args, kwargs]))) as call:
            result = forward(*args, **kwargs)
        call.outputs = self.numbers(result)
        return result

    @contextmanager
    def _call(self, call: Call) -> Iterator[Call]:
        calls = self.passes[-1]
        if calls[-1].region:  # a module that is shared may lie within another region
            yield call
            return
        calls.append(call)
        yield call
        calls.append(Call())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, kwargs = self.passes[-1][-1], kwargs or {}
        given, written = self.numbers([args, kwargs]), self.numbers(written_by(operator, args, kwargs))
        result = self._run(operator, args, kwargs)
        touched = given | self.numbers(result, is_new=True)
        if given & self.growing:
            # A fused loss also makes its weight's gradient, which does not grow.
            weights = {leaf.shape for leaf in args if isinstance(leaf, nn.Parameter)}
            results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.shape not in weights]
            self.growing |= self.numbers(results)
        if touched != given or written:
            self.operators.append(touched)
        self.written |= written
        call.repeatable &= written.isdisjoint(call.inputs) and written.isdisjoint(self._weights)
        call.fills_stored |= not written.isdisjoint(self._packed)
        if flops := _flops(operator, args, kwargs, result):
            self.flops, call.flops = self.flops + flops, call.flops + flops
            self.unfused |= touched
        if operator is torch.ops.dstrain.head_loss.default:
            self.logits = max(self.logits, len(args[0]) * len(args[1]))
        return result

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """What follows from the batch alone is really computed, so that code may branch on it."""
        if operator is torch.ops.aten._grouped_mm.default and isinstance(args[1], FakeTensor):
            return args[1].new_empty(args[0].shape[-2], args[1].shape[-1])  # torch's own fake knows only bf16
        if (
            operator in _NORMS
            and args[0].is_cpu
            and args[0].itemsize > min(a.itemsize for a in args if torch.is_tensor(a))
        ):
            # The CPU's kernels refuse this, but their fakes do not. The plan then keeps fp32 weights.
            raise RuntimeError("a norm layer with half-precision weights gets an fp32 input")
        shape = args[0] if args and isinstance(args[0], list) and all(type(n) is int for n in args[0]) else []
        large = torch.Size(shape).numel() > _LARGEST_REAL_ELEMENTS
        with self._fakes if self._fakes and large else nullcontext():
            return operator(*args, **kwargs)

    def _pack(self, tensor: Tensor) -> _Stored:
        stored = _Stored(tensor.shape, tensor.dtype, tensor.device)
        self._packed.add(self.number(tensor))
        self._stored.append((self.passes[-1][-1], self.number(tensor), weakref.ref(stored)))
        return stored

    def _unpack(self, stored: _Stored) -> Tensor:
        """A gradient penalty differentiates within the forward pass. Its values do not matter here."""
        self.gradient_order = max(self.gradient_order, 2 if torch.is_grad_enabled() else 1)
        return torch.zeros(stored.shape, dtype=stored.dtype, device=stored.device)


def _flops(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    if operator is torch.ops.aten._grouped_mm.default:
        return 2 * args[0].numel() * args[1].shape[-1]
    formula = flop_registry.get(getattr(operator, "overloadpacket", None))
    return formula(*args, **kwargs, out_val=result) if formula else 0

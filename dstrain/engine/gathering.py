"""Makes a repeated block ZeRO-3's unit of gathering: one collective for its forward pass, one for its backward."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from deepspeed.utils import set_z3_leaf_module, z3_leaf_module
from torch import Tensor, nn

_PLAIN = (Tensor, nn.Parameter)


def make_unit(block: nn.Module) -> None:
    """Makes ZeRO-3 gather a block as a whole, outside any compiled graph. Call it before the engine starts."""
    set_z3_leaf_module(block, True)


def gather_with_their_blocks(module: nn.Module, zero: Any) -> None:
    """Completes `make_unit` once the engine has started, so that small weights too are gathered with their block."""
    offload, hooked = zero.parameter_offload, [each for each in module.modules() if hasattr(each, "ds_id")]
    units = [each for each in hooked if z3_leaf_module(each)]  # a unit within another has no hooks
    for each in hooked:
        _ListArguments(each)
    # DeepSpeed keeps small weights whole, at the price of a collective for each after every step.
    inside = {parameter for unit in units for parameter in unit.parameters()}
    for parameter in inside:
        parameter.ds_persist = False  # type: ignore[attr-defined]
    zero.persistent_parameters[:] = [parameter for parameter in zero.persistent_parameters if parameter not in inside]
    for unit in units:
        fetch = partial(offload.pre_sub_module_backward_function, unit)
        unit.forward = partial(_without_holding_weights, unit.forward, list(unit.parameters()), fetch)


class _ListArguments:
    """Copies a module's changes to its list arguments back to the caller's lists, as DeepSpeed's hooks pass copies."""

    def __init__(self, module: nn.Module) -> None:
        self._originals: list[list[Any]] = []
        self._copies: list[tuple[list[Any], list[Any]]] = []
        module.register_forward_pre_hook(self._note_originals, prepend=True)
        module.register_forward_pre_hook(self._note_copies)
        module.register_forward_hook(self._write_back, prepend=True)

    def _note_originals(self, module: nn.Module, args: Any) -> None:
        self._originals = _lists_in(args)

    def _note_copies(self, module: nn.Module, args: Any) -> None:
        self._copies = [(items, list(items)) for items in _lists_in(args)]

    def _write_back(self, module: nn.Module, args: Any, output: Any) -> None:
        for original, (items, before) in zip(self._originals, self._copies, strict=False):
            if list(map(id, items)) != list(map(id, before)):
                original[:] = items
        self._originals, self._copies = [], []


def _lists_in(value: Any) -> list[list[Any]]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else []
    return [value] * isinstance(value, list) + [found for item in items for found in _lists_in(item)]


class _WeightView(NamedTuple):
    weight: Any
    shape: torch.Size
    strides: tuple[int, ...]


def _without_holding_weights(
    forward: Callable[..., Any], weights: list[Any], fetch: Callable[[], None], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `forward` so that autograd keeps no reference to the gathered weights.

    Autograd saves a linear layer's weight as a transposed view, which would keep the gathered copy alive until the
    backward pass. Here only the view's shape and strides are saved, and it is rebuilt from the copy gathered then.
    """
    by_address = {weight.data_ptr(): weight for weight in weights}

    def pack(tensor: Tensor) -> Any:
        is_plain = type(tensor) in _PLAIN and tensor.layout == torch.strided
        weight = by_address.get(tensor.data_ptr()) if is_plain else None
        if weight is None or weight.dtype != tensor.dtype or not tensor.numel():
            return tensor.detach(), tensor._version
        return _WeightView(weight, tensor.shape, tensor.stride())

    def unpack(stored: Any) -> Tensor:
        # The loss may reach into the block, past the hook on its outputs.
        if any(weight.ds_status.name != "AVAILABLE" for weight in weights):
            fetch()
        if isinstance(stored, _WeightView):
            return stored.weight.data.as_strided(stored.shape, stored.strides)
        if stored[0]._version != stored[1]:  # with hooks, autograd leaves this check out
            raise RuntimeError("A tensor that the backward pass needs has been changed in place.")
        return stored[0]

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return forward(*args, **kwargs)

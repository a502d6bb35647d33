"""Builds a model of which no rank holds more than its shard, with the same values as a plain build.

DeepSpeed's zero.Init empties a layer's weights when its constructor ends, so that a parent which initialises them
afterwards silently does nothing. Here a weight is gathered again whenever any code touches it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as registration
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dstrain.distributed import ranks
from dstrain.engine.partitions import gather_shards
from dstrain.tensors import put_values

_SHARE = "_dstrain_share"
_FEWEST_ELEMENTS = 1024
_FACTS = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_meta", "is_leaf", "grad", "grad_fn")
_NEEDS_NO_VALUES = {getattr(Tensor, name).__get__ for name in _FACTS} | {
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.is_floating_point,
    Tensor.requires_grad_,
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    Tensor.__hash__,
}


@contextmanager
def sharded_build(most_whole_bytes: int, sharded: list[Tensor]) -> Iterator[None]:
    """A context that shards new parameters once the whole ones take more than `most_whole_bytes`.

    All ranks must run the same code in it. Sharded parameters are appended to `sharded`, and have no values until
    `fill` is called.
    """
    with ExitStack() as stack:
        if ranks.world_size() > 1:
            mode = _Sharding(most_whole_bytes, sharded)
            stack.enter_context(registration.register_module_parameter_registration_hook(mode.registered))
            stack.enter_context(registration.register_module_module_registration_hook(mode.registered))
            stack.enter_context(mode)
        yield


def lacks_values(parameter: Tensor) -> bool:
    """Whether a parameter lacks its values, because it is sharded or on the meta device."""
    return parameter.is_meta or hasattr(parameter, _SHARE)


def fill(parameter: Tensor) -> None:
    """Gathers a sharded parameter, or gives a meta parameter zeros. All ranks must call it in the same order."""
    if parameter.is_meta:
        put_values(parameter, torch.zeros(parameter.shape, dtype=parameter.dtype))
    elif (share := vars(parameter).pop(_SHARE, None)) is not None:
        parameter.data = gather_shards(share, parameter.shape)


def _shard(parameter: Tensor) -> None:
    length = -(-parameter.numel() // ranks.world_size())
    own = parameter.detach().view(-1)[ranks.rank() * length :][:length]
    setattr(parameter, _SHARE, F.pad(own, (0, length - len(own))))
    parameter.data = torch.full((), torch.nan, dtype=parameter.dtype).expand(parameter.shape)


class _Sharding(TorchFunctionMode):
    def __init__(self, most_whole_bytes: int, sharded: list[Tensor]) -> None:
        self._limit, self._bytes, self._hollowed = most_whole_bytes, 0, sharded
        self._whole: dict[Tensor, int] = {}
        """The bytes of each whole parameter, least recently used first."""

    def registered(self, owner: nn.Module, name: str, member: nn.Module | nn.Parameter | None) -> None:
        """Tracks new parameters. It also sees new modules, because a copied module registers no parameters."""
        with torch._C.DisableTorchFunction():
            found = list(member.parameters()) if isinstance(member, nn.Module) else [member]
            for parameter in found:
                if not (parameter is None or is_lazy(parameter) or parameter in self._whole or lacks_values(parameter)):
                    self._touch([parameter])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _NEEDS_NO_VALUES:
            self._touch([leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, nn.Parameter)])
        return func(*args, **(kwargs or {}))

    def _touch(self, parameters: list[Tensor]) -> None:
        plain = [p for p in parameters if not is_lazy(p) and p.is_cpu and p.layout == torch.strided]
        large = [p for p in plain if p.is_floating_point() and p.numel() >= _FEWEST_ELEMENTS]
        for parameter in large:
            fill(parameter)
            self._bytes += parameter.nbytes - self._whole.pop(parameter, 0)
            self._whole[parameter] = parameter.nbytes
        # The last few stay whole, since a constructor mostly goes on with what it has just made.
        for parameter in list(self._whole)[: -len(large) - 1] if large and self._bytes > self._limit else []:
            if self._bytes > self._limit and not ranks.all_sum(torch.tensor([float(_has_aliases(parameter))])):
                self._bytes -= self._whole.pop(parameter)
                _shard(parameter)
                self._hollowed.append(parameter)


def _has_aliases(parameter: Tensor) -> bool:
    """Whether a view exists, through which the values might still be written."""
    storage = parameter.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2 or not parameter.is_contiguous()

"""Detects when a model or a task changes its own weights, as `nn.Embedding(max_norm=...)` does.

The optimizer updates a master copy and writes it over the weight, so such a change lasts only where the weight is its
own master: in fp32 on stage 0. Anywhere else it is refused.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from dstrain.distributed import ranks
from dstrain.engine.buffers import copy_all
from dstrain.engine.layout import Layout
from dstrain.errors import UserError, name_some

unwatched = _disable_current_modes
"""A context for dstrain's own writes, which reach the master copies."""


def storage_of(tensor: Tensor) -> int:
    """Returns an id of the tensor's storage, which its views and its `.data` share."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the tensors that a call of an ATen operator changes in place."""
    given = [args[place] if place < len(args) else kwargs.get(name) for place, name in _written_arguments(operator)]
    return [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]


@cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments if hasattr(operator, "_schema") else [])
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def keeps_writes(layout: Layout, parameter: nn.Parameter) -> bool:
    """Whether a change to this parameter survives the next update on this layout."""
    return not layout.precision.half_weights and layout.stage < (1 if parameter.requires_grad else 3)


def lost_write_error(names: Iterable[str], layout: Layout) -> UserError:
    place = "with half-precision weights" if layout.precision.half_weights else f"on ZeRO-{layout.stage}"
    return UserError(
        f"The model or the task changes {name_some(list(names))} itself, and {place} that change would be lost. Use "
        "deepspeed: zero0 with solver.weights: fp32, keep the values in a buffer, or call self.solver.set_weights."
    )


class WriteGuard:
    """Refuses writes that would be lost. The plan's trial pass finds those of the forward pass earlier."""

    def __init__(self, weights: dict[str, nn.Parameter], layout: Layout, expected: frozenset[str]) -> None:
        self._layout, self._watched_hooks = layout, set[str]()
        self._guarded = {name: weight for name, weight in weights.items() if not keeps_writes(layout, weight)}
        self.expected = {name: weights[name] for name in sorted(expected)}
        self._frozen = {name: weight for name, weight in weights.items() if not weight.requires_grad}

    @contextmanager
    def around_passes(self) -> Iterator[None]:
        """Refuses the passes' writes if they would be lost, and merges the expected ones across the ranks."""
        if unfrozen := [name for name, weight in self._frozen.items() if weight.requires_grad]:
            raise UserError(
                f"task: {name_some(unfrozen)} were frozen when the optimizer was built, so they cannot learn now. "
                "Leave them trainable, or start a second run with --load_path."
            )
        merged = self.expected if self._layout.dims.data_size > 1 else {}
        before = {name: weight.detach().clone() for name, weight in merged.items()}
        with self._by_versions():
            yield
        for name, values in before.items():
            _merge(name, self.expected[name].data, values)

    @contextmanager
    def around_inference(self) -> Iterator[None]:
        """A context that undoes expected writes, so that evaluating changes neither what is learned nor any rank."""
        before = [weight.detach().clone() for weight in self.expected.values()]
        yield
        copy_all([weight.data for weight in self.expected.values()], before)

    @contextmanager
    def around_hook(self, hook: str) -> Iterator[None]:
        """Refuses a hook's writes. On its first call every operator is checked, to find writes through `.data` too."""
        if not self._guarded or hook in self._watched_hooks:
            with self._by_versions():
                yield
            return
        self._watched_hooks.add(hook)
        storages = {name: weight.untyped_storage() for name, weight in self._guarded.items()}
        with _WriteRecorder() as watch:
            yield
        moved = self._layout.stage < 3  # there only an assignment to `.data` gives a weight another storage
        if written := [
            name
            for name, storage in storages.items()
            if storage._cdata in watch.written or (moved and storage._cdata != storage_of(self._guarded[name]))
        ]:
            raise lost_write_error(written, self._layout)

    @contextmanager
    def _by_versions(self) -> Iterator[None]:
        versions = [weight._version for weight in self._guarded.values()]
        yield
        if written := [n for (n, w), v in zip(self._guarded.items(), versions, strict=True) if w._version != v]:
            raise lost_write_error(written, self._layout)


class _WriteRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.written: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.written.update(map(storage_of, written_by(operator, args, kwargs or {})))
        return operator(*args, **(kwargs or {}))


def _merge(name: str, weight: Tensor, before: Tensor) -> None:
    """Applies every rank's changes to `weight` on all ranks, as one process with the whole batch would have."""
    bounds = torch.stack([weight, -weight]).where(weight != before, -torch.inf)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group=ranks.group_for(bounds))
    changed = bounds[0] > -torch.inf
    if not torch.allclose(bounds[0][changed], -bounds[1][changed], atol=1e-7):
        raise UserError(
            f"The model sets {name} from its batch, and so to other values on each rank. Set it before training, "
            "or use one rank."
        )
    weight.copy_(bounds[0].where(changed, before))

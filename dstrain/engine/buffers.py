"""Keeping the model's buffers alike on all ranks, and unharmed by skipped updates. DeepSpeed does neither."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from dstrain.distributed import ranks
from dstrain.distributed.parallel_dims import ParallelDims


class Buffers:
    """The buffers of a task's submodules. The task's own, such as a large bank, are left to the task."""

    def __init__(self, task: nn.Module, dims: ParallelDims) -> None:
        places = {
            f"{prefix}.{name}": (module, name)
            for prefix, module in task.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if module is not task and name not in module._non_persistent_buffers_set
        }
        self.names, self._places = list(places), list(places.values())
        self._good, self._dims = [buffer.clone() for buffer in self.current()], dims

    def current(self) -> list[Tensor]:
        """Looked up each time, because a module may assign a new tensor instead of writing in place."""
        return [getattr(module, name) for module, name in self._places]

    def synchronise(self) -> None:
        """Average the running statistics. For all other buffers rank 0's values hold, as under DDP."""
        if self._dims.data_size == 1:
            return
        statistics: list[Tensor] = []
        others: list[Tensor] = []
        for (module, _), buffer in zip(self._places, self.current(), strict=True):
            averaged = isinstance(module, _NormBase) and module.training and buffer.is_floating_point()
            (statistics if averaged else others).append(buffer)
        together(statistics, lambda flat: ranks.all_sum(flat).div_(self._dims.data_size))
        together(others, ranks.broadcast)

    def remember(self) -> None:
        copy_all(self._good, self.current())

    def keep_if(self, applied: bool | Tensor) -> None:
        """Remember the buffers, or roll them back after a skipped update. A tensor decides that on its device."""
        if isinstance(applied, Tensor):
            for new, old in zip(_by_type(self.current()), _by_type(self._good), strict=True):
                _unflatten_into(new, _flatten(new).where(applied, _flatten(old)))
        elif not applied:
            copy_all(self.current(), self._good)
        self.remember()


@torch.no_grad()
def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


@torch.no_grad()
def together(tensors: Iterable[Tensor], collective: Callable[[Tensor], Tensor]) -> None:
    """Apply a collective to many tensors in place, with one call for each type."""
    for group in _by_type(tensors):
        _unflatten_into(group, collective(_flatten(group)))


def _by_type(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.dtype].append(tensor)
    return list(groups.values())


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _unflatten_into(tensors: list[Tensor], flat: Tensor) -> None:
    parts = flat.split([tensor.numel() for tensor in tensors])
    copy_all(tensors, [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)])

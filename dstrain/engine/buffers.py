"""Keeps the model's buffers equal on all ranks, and rolls them back after a skipped update. DeepSpeed does neither."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch._utils import _take_tensors as buckets_of
from torch.nn.modules.batchnorm import _NormBase

from dstrain.distributed import ranks
from dstrain.distributed.parallel_dims import ParallelDims

_BUCKET_BYTES = 2**26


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
        """Returns the buffers. They are looked up each time, because a module may replace one with a new tensor."""
        return [getattr(module, name) for module, name in self._places]

    def synchronise(self) -> None:
        """Averages the running statistics over the ranks. All other buffers get rank 0's values, as under DDP."""
        if self._dims.data_size == 1:
            return
        statistics: list[Tensor] = []
        others: list[Tensor] = []
        for (module, _), buffer in zip(self._places, self.current(), strict=True):
            averaged = isinstance(module, _NormBase) and module.training and buffer.is_floating_point()
            (statistics if averaged else others).append(buffer)
        apply_in_buckets(statistics, lambda flat: ranks.all_sum(flat).div_(self._dims.data_size))
        apply_in_buckets(others, ranks.broadcast)

    def remember(self) -> None:
        copy_all(self._good, self.current())

    def keep_if(self, applied: bool | Tensor) -> None:
        """Rolls the buffers back unless the update was applied. If `applied` is a tensor, the device decides."""
        if isinstance(applied, Tensor):
            buckets = buckets_of(self.current(), _BUCKET_BYTES)
            for new, old in zip(buckets, buckets_of(self._good, _BUCKET_BYTES), strict=True):
                _unflatten_into(new, _flatten(new).where(applied, _flatten(old)))
        elif not applied:
            copy_all(self.current(), self._good)
        self.remember()


@torch.no_grad()
def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


@torch.no_grad()
def apply_in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], Tensor]) -> None:
    """Applies a collective to many tensors in place, with one call for each bucket of tensors of one dtype."""
    for bucket in buckets_of(tensors, _BUCKET_BYTES):
        _unflatten_into(bucket, collective(_flatten(bucket)))


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _unflatten_into(tensors: list[Tensor], flat: Tensor) -> None:
    parts = flat.split([tensor.numel() for tensor in tensors])
    copy_all(tensors, [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)])

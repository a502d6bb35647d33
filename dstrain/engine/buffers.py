"""Keeping the model's buffers alike on all ranks, and unharmed by skipped updates. DeepSpeed does neither."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from dstrain.ops import ranks


class Buffers:
    """The buffers of a task's submodules. The task's own, such as a large bank, are left to the task."""

    def __init__(self, task: nn.Module) -> None:
        places = {
            f"{prefix}.{name}": (module, name)
            for prefix, module in task.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if module is not task and name not in module._non_persistent_buffers_set
        }
        self.names, self._places = list(places), list(places.values())
        self._good: list[Tensor] = []

    def current(self) -> list[Tensor]:
        """Looked up each time, because a module may assign a new tensor instead of writing in place."""
        return [getattr(module, name) for module, name in self._places]

    def synchronise(self) -> None:
        """Average the running statistics. For all other buffers rank 0's values hold, as under DDP."""
        if ranks.world_size() == 1:
            return
        statistics: list[Tensor] = []
        others: list[Tensor] = []
        for (module, _), buffer in zip(self._places, self.current(), strict=True):
            averaged = isinstance(module, _NormBase) and module.training and buffer.is_floating_point()
            (statistics if averaged else others).append(buffer)
        together(statistics, lambda flat: ranks.all_sum(flat).div_(ranks.world_size()))
        together(others, ranks.broadcast)

    def remember(self) -> None:
        current = self.current()
        if self._good:
            copy_all(self._good, current)
        else:
            self._good = [buffer.clone() for buffer in current]

    def roll_back(self) -> None:
        copy_all(self.current(), self._good)


@torch.no_grad()
def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


@torch.no_grad()
def together(tensors: Iterable[Tensor], collective: Callable[[Tensor], Tensor]) -> None:
    """Apply a collective to many tensors in place, with one call for each type."""
    by_type = defaultdict(list)
    for tensor in tensors:
        by_type[tensor.dtype].append(tensor)
    for group in by_type.values():
        flat = collective(torch.cat([tensor.reshape(-1) for tensor in group]))
        parts = flat.split([tensor.numel() for tensor in group])
        copy_all(group, [part.view_as(tensor) for part, tensor in zip(parts, group, strict=True)])

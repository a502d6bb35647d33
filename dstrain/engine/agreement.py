"""Detects that the ranks have diverged, before a collective would hang or mix up their data."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from dstrain.distributed import ranks
from dstrain.errors import RunError, UserError, first_line

_OUT_OF_MEMORY, _END = -2, -1
_LONGEST_WAIT_AFTER_FAILURE = 60
_REMEMBERED_CALLS = 200_000
_NO_CPU_MEMORY = "DefaultCPUAllocator: can't allocate memory"


class OutOfMemoryEverywhereError(Exception):
    """Some rank ran out of memory. Every rank raises this, and none is left in a collective."""


@contextmanager
def sharing_out_of_memory() -> Iterator[None]:
    """A context that tells the other ranks if this one runs out of memory. They raise at their next `check_memory`."""
    try:
        yield
    except RuntimeError as error:
        out_of_memory = isinstance(error, torch.OutOfMemoryError) or _NO_CPU_MEMORY in str(error)
        if out_of_memory and ranks.min_and_max(_OUT_OF_MEMORY, _LONGEST_WAIT_AFTER_FAILURE):
            raise _shared_failure(first_line(error)) from None
        raise
    check_memory()


def check_memory() -> None:
    """Waits for all ranks, and raises if any has run out of memory."""
    _all_agree(_END, ranks.TIMEOUT.total_seconds())


def _all_agree(value: int, seconds: float) -> bool:
    """Whether all ranks call this with the same `value` within `seconds`."""
    found = ranks.min_and_max(value, seconds)
    if found and found[0] == _OUT_OF_MEMORY:
        raise _shared_failure("Another rank ran out of memory.")
    return found == (value, value)


def _shared_failure(cause: str) -> Exception:
    """Returns the error to raise. The ranks can retry only if all have queued the same number of NCCL collectives."""
    if len(set(ranks.gather_objects(ranks.collectives_started(only_nccl=True)))) == 1:
        return OutOfMemoryEverywhereError(cause)
    return RunError(f"{cause} The ranks cannot start again together. Set solver.memory_limit below a GPU's memory.")


class CallOrder:
    """Checks that all ranks call the same modules in the same order, as ZeRO-3 needs to gather their weights.

    The sequences of calls seen so far form a tree. The ranks compare a call only if it is new, or at a fork of the
    tree. So a model that always takes the same path is checked in its first pass, and never waits again.
    """

    def __init__(self, task: nn.Module, seconds: float) -> None:
        """A rank waits up to `seconds` for the others, which do not answer if they took a known path."""
        self._seconds, self._calls = seconds, 0
        self._known: dict[Hashable, dict[int, Any]] = {}
        self._here: dict[int, Any] | None = None
        for number, (name, module) in enumerate(task.named_modules()):
            if hasattr(module, "ds_id"):
                module.register_forward_pre_hook(partial(self._call, number, name), prepend=True)

    @contextmanager
    def forward_pass(self, kind: Hashable) -> Iterator[None]:
        """A context for one forward pass. Each `kind` of pass has its own tree of calls."""
        if self._calls > _REMEMBERED_CALLS:
            self._known, self._calls = {}, 0
        self._here = self._known.setdefault(kind, {})
        yield
        self._call(_END, "nothing more")
        self._here = None

    def _call(self, number: int, name: str, *hook_arguments: Any) -> None:
        if (here := self._here) is None:
            return
        if here.keys() != {number} and not _all_agree(number, self._seconds):
            raise UserError(
                f"The ranks call different modules in one pass (rank {ranks.rank()} calls {name}), which ZeRO-3 cannot "
                "gather. Use zero0, zero1 or zero2, or choose only among the layers inside a repeated block."
            )
        self._calls += number not in here
        self._here = here.setdefault(number, {})

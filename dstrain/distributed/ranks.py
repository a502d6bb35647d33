"""Collective operations that also work in a single process, without a process group."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dstrain.distributed.launchers import local_ranks as local_ranks

T = TypeVar("T")
TRAINING = "training"

# Only a last resort: the watchdog ends a stalled job sooner, and can say which rank stalled.
TIMEOUT = timedelta(hours=6)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@functools.cache
def host_group(purpose: str, /) -> Any:
    """Returns a gloo group for CPU tensors, which does not wait for the GPU.

    Threads must not share a group, so each passes its own `purpose`.
    """
    return dist.new_group(backend="gloo", timeout=TIMEOUT)


def group_for(tensor: torch.Tensor) -> Any:
    return host_group(TRAINING) if tensor.is_cpu else None


def all_sum(tensor: torch.Tensor) -> torch.Tensor:
    """Sums `tensor` over the ranks, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor, group=group_for(tensor))
    return tensor


def broadcast(tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
    """Overwrites `tensor` with the values of rank `source`."""
    if world_size() > 1:
        dist.broadcast(tensor, source, group=group_for(tensor))
    return tensor


def sum_numbers(numbers: dict[str, float]) -> dict[str, float]:
    """Sums each number over the ranks, which must all give the same names."""
    return start_sum(numbers)()


def start_sum(numbers: dict[str, float]) -> Callable[[], dict[str, float]]:
    """Begins `sum_numbers` in the background, and returns the function that gives its result."""
    if world_size() == 1:
        return lambda: numbers
    names = sorted(numbers)
    totals = torch.tensor([numbers[name] for name in names], dtype=torch.float64)
    work = dist.all_reduce(totals, group=host_group(TRAINING), async_op=True)

    def result() -> dict[str, float]:
        work.wait()
        return numbers | dict(zip(names, totals.tolist(), strict=True))

    return result


def min_and_max(value: int, seconds: float) -> tuple[int, int] | None:
    """Returns the lowest and the highest `value` of all ranks, or None if some do not answer within `seconds`."""
    if world_size() == 1:
        return value, value
    both = torch.tensor([-value, value])
    work = dist.all_reduce(both, dist.ReduceOp.MAX, group=host_group(TRAINING), async_op=True)
    try:
        work.wait(timedelta(seconds=seconds))
    except RuntimeError:
        if work.is_completed():  # not a timeout, but a rank that is gone
            raise
        return None
    lowest, highest = both.tolist()
    return -lowest, highest


def gather_objects(value: T, purpose: str = TRAINING) -> list[T]:
    """Returns the list of every rank's value."""
    if world_size() == 1:
        return [value]
    values = [value] * world_size()
    dist.all_gather_object(values, value, group=host_group(purpose))
    return values


def gather_on_first(value: T, purpose: str = TRAINING) -> list[T]:
    """Returns the list of every rank's value on rank 0, and an empty list on the others."""
    if world_size() == 1:
        return [value]
    values = [value] * world_size() if rank() == 0 else None
    dist.gather_object(value, values, group=host_group(purpose))
    return values or []


def from_first(value: T, purpose: str = TRAINING) -> T:
    """Returns rank 0's value on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, 0, group=host_group(purpose))
    return box[0]


def barrier() -> None:
    all_sum(torch.zeros(1))


def collectives_started(only_nccl: bool = False) -> int:
    """Counts the collectives that this rank has started. In a stall, the rank with the fewest holds the others up."""
    if world_size() == 1:
        return 0
    groups: Any = dist.distributed_c10d._world.pg_map  # DeepSpeed makes groups of its own
    counted = [group for group in groups if not (only_nccl and dist.get_backend(group) == "gloo")]
    return sum(group._get_sequence_number_for_group() for group in counted)

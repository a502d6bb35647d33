"""The training and evaluation loaders: which samples each rank reads, and when."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from dstrain.data.order import Draws, Sampler
from dstrain.data.reading import read_batch, source_of
from dstrain.data.source import Source
from dstrain.data.transfer import HostBatch, concrete
from dstrain.data.workers import WorkerPool
from dstrain.errors import UserError

MAX_AUTO_WORKERS = 16
IN_MEMORY_WORKERS = 2
CPU_CORES_PER_WORKER = 8


@dataclass(frozen=True)
class BatchLayout:
    rank: int
    world_size: int
    global_batch_size: int
    micro_batch_size: int

    @property
    def accumulation(self) -> int:
        return self.global_batch_size // (self.world_size * self.micro_batch_size)


@dataclass(frozen=True)
class Update:
    micro_batches: Sequence[Any]
    unreadable: list[str]


@dataclass(frozen=True)
class EvalBatch:
    batch: Any
    counts: bool
    unreadable: list[str]


def fingerprint(dataset: Any) -> dict[str, str | int]:
    """What a checkpoint stores to tell whether the data set has changed."""
    return (dataset if isinstance(dataset, Source) else source_of(dataset)).fingerprint()


def auto_workers(dataset: Any, device: torch.device, local_ranks: int) -> int:
    cores = len(os.sched_getaffinity(0)) // local_ranks
    in_memory = isinstance(dataset, Source) and dataset.in_memory
    if device.type == "cpu":  # workers take their cores from the model
        return 0 if in_memory else min(cores // CPU_CORES_PER_WORKER, MAX_AUTO_WORKERS)
    return min(max(cores - 1, 1), IN_MEMORY_WORKERS if in_memory else MAX_AUTO_WORKERS)


class _Job(NamedTuple):
    """One batch to read."""

    epoch: int | Literal["eval"]
    positions: range
    indices: Sequence[int]
    side: int | None = None


def _read(source: Source, seed: int, job: _Job) -> HostBatch:
    picks = [(index, Draws(seed, job.epoch, at)) for index, at in zip(job.indices, job.positions, strict=True)]
    return read_batch(source, picks, replace=job.epoch != "eval", side=job.side)


class _Loader:
    def __init__(
        self, source: Source, seed: int, device: torch.device, num_workers: int | Literal["auto"], local_ranks: int
    ) -> None:
        self._source = source
        self._device = concrete(device)
        self.num_workers = auto_workers(source, self._device, local_ranks) if num_workers == "auto" else num_workers
        source.prepare(local_ranks)
        self._pool = WorkerPool(partial(_read, source, seed), self.num_workers, self._device)

    def _finished(self, host: HostBatch, following: HostBatch | None) -> Any:
        batch = host.to(self._device)
        if following is not None:
            following.start_upload(self._device)
        return self._source.finish(batch)

    def close(self) -> None:
        self._pool.close()


class _MicroBatches(Sequence[Any]):
    """Moves and finishes a micro-batch when it is asked for, so that the device holds only the one in use."""

    def __init__(self, makers: list[Callable[[], Any]]) -> None:
        self._makers: list[Callable[[], Any]] = [cache(makers[0])] if len(makers) == 1 else makers

    def __len__(self) -> int:
        return len(self._makers)

    def __getitem__(self, index: int | slice) -> Any:
        return _MicroBatches(self._makers[index]) if isinstance(index, slice) else self._makers[index]()

    def __iter__(self) -> Iterator[Any]:
        return (make() for make in self._makers)


class TrainLoader(_Loader):
    """This rank's part of each update. `image_size(update)` is the side of that update's images.

    By default an epoch has as many updates as the set has whole batches.
    """

    def __init__(
        self,
        dataset: Any,
        layout: BatchLayout,
        *,
        seed: int,
        device: torch.device,
        num_workers: int | Literal["auto"],
        local_ranks: int = 1,
        shuffle: bool = True,
        image_size: Callable[[int], int] | None = None,
        steps_per_epoch: int | None = None,
    ) -> None:
        source = source_of(dataset)
        self.steps_per_epoch = steps_per_epoch or len(source) // layout.global_batch_size
        if len(source) < layout.global_batch_size:
            raise UserError(
                f"The training set has {len(source)} samples, fewer than one batch of {layout.global_batch_size}. "
                "Lower dataloader.global_batch_size."
            )
        if image_size is not None and not source.resizable:
            raise UserError(f"Progressive resizing needs a built-in image data set, not {type(dataset).__name__}.")
        self._layout, self._image_size = layout, image_size
        self._sampler = Sampler(len(source), self.steps_per_epoch * layout.global_batch_size, seed, shuffle)
        super().__init__(source, seed, device, num_workers, local_ranks)

    def updates(self, start: int, stop: int, order: np.ndarray | None = None) -> Iterator[Update]:
        """Updates `start` to `stop - 1`, counted from 0 across epochs. `order` names the sample at each position."""
        needed = len(self._source) - len(self._source) % self._layout.global_batch_size
        if order is not None and len(order) < needed:
            raise UserError(f"task: epoch_order() gave {len(order)} samples, but an epoch has {needed}.")
        accumulation = self._layout.accumulation
        jobs = (job for update in range(start, stop) for job in self._jobs(update, order))
        results = self._pool.map(jobs, spare=accumulation + 1)
        while pairs := list(islice(results, accumulation)):
            hosts = [host for host, _ in pairs]
            following = [*hosts[1:], pairs[-1][1]]
            makers: list[Callable[[], Any]] = [
                partial(self._finished, *pair) for pair in zip(hosts, following, strict=True)
            ]
            yield Update(_MicroBatches(makers), [line for host in hosts for line in host.unreadable])

    def _jobs(self, update: int, order: np.ndarray | None) -> Iterator[_Job]:
        layout = self._layout
        epoch, step = divmod(update, self.steps_per_epoch)
        share = layout.global_batch_size // layout.world_size
        first = step * layout.global_batch_size + layout.rank * share
        side = self._image_size(update) if self._image_size else None
        for start in range(first, first + share, layout.micro_batch_size):
            positions = range(start, start + layout.micro_batch_size)
            yield _Job(epoch, positions, self._sampler.indices(epoch, positions, order), side)


class EvalLoader(_Loader):
    """Each sample once over all ranks, in the same number of batches on every rank."""

    def __init__(
        self,
        dataset: Any,
        *,
        rank: int,
        world_size: int,
        batch_size: int,
        device: torch.device,
        num_workers: int | Literal["auto"],
        local_ranks: int = 1,
        seed: int = 0,
    ) -> None:
        source = source_of(dataset)
        if len(source) == 0:
            raise UserError("The evaluation set is empty.")
        mine = range(rank * len(source) // world_size, (rank + 1) * len(source) // world_size)
        steps = math.ceil(len(source) / (world_size * batch_size))
        parts = [mine[step * batch_size : (step + 1) * batch_size] for step in range(steps)]
        self._jobs = [_Job("eval", part, part) for part in parts]
        super().__init__(source, seed, device, num_workers, local_ranks)

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[EvalBatch]:
        for host, following in self._pool.map(self._jobs):
            yield EvalBatch(self._finished(host, following), host.counts, host.unreadable)

"""The training and evaluation loaders: which samples each rank reads, and when."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch

from dstrain.data.reading import BatchRequest, Reader, source_of
from dstrain.data.sampler import Sampler
from dstrain.data.source import Source
from dstrain.data.transfer import HostBatch, bytes_in, concrete
from dstrain.errors import UserError

MAX_AUTO_WORKERS = 16
IN_MEMORY_WORKERS = 2
CPU_CORES_PER_WORKER = 8
KEPT_UPDATE_BYTES = 64 * 2**20

MakeReader = Callable[[Source, int, int, torch.device, int], Reader]


@dataclass(frozen=True)
class BatchLayout:
    """How a global batch is divided among the data-parallel ranks and into micro-batches."""

    data_rank: int
    data_size: int
    global_batch_size: int
    micro_batch_size: int

    @property
    def accumulation(self) -> int:
        return self.global_batch_size // (self.data_size * self.micro_batch_size)


@dataclass(frozen=True)
class Update:
    """This rank's data for one optimizer update, and a message for each sample that had to be replaced."""

    micro_batches: "MicroBatches"
    unreadable: list[str]


@dataclass(frozen=True)
class EvalBatch:
    """One evaluation batch. If `counts` is false, it is only a filler that keeps the ranks in step."""

    batch: Any
    counts: bool
    unreadable: list[str]


def fingerprint(dataset: Any) -> dict[str, str | int]:
    """Returns the facts that a checkpoint stores to detect a changed data set."""
    return (dataset if isinstance(dataset, Source) else source_of(dataset)).fingerprint()


def auto_workers(dataset: Any, device: torch.device, local_ranks: int) -> int:
    """Returns the number of workers per rank for `num_workers: auto`."""
    cores = len(os.sched_getaffinity(0)) // local_ranks
    in_memory = isinstance(dataset, Source) and dataset.in_memory
    if device.type == "cpu":  # workers take their cores from the model
        return 0 if in_memory else min(cores // CPU_CORES_PER_WORKER, MAX_AUTO_WORKERS)
    return min(max(cores - 1, 1), IN_MEMORY_WORKERS if in_memory else MAX_AUTO_WORKERS)


class MicroBatches(Sequence[Any]):
    """An update's micro-batches. Each is moved to the device and finished only when it is accessed.

    So the device holds one at a time. A small update stays on the device, so that two passes over it upload it once.
    """

    def __init__(self, reader: Reader, hosts: list[HostBatch], following: HostBatch | None) -> None:
        self._reader, self._hosts = reader, hosts
        self._following = [*hosts[1:], following]
        self._keep = len(hosts) > 1 and sum(bytes_in(host.batch) for host in hosts) <= KEPT_UPDATE_BYTES
        self._only: Any = None

    def __len__(self) -> int:
        return len(self._hosts)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return MicroBatches(self._reader, self._hosts[index], None)
        host = self._hosts[index]
        if self._only is not None:
            return self._only
        batch = host.to(self._reader.device, self._keep)
        if following := self._following[index]:
            following.start_upload(self._reader.device)
        finished = self._reader.finish(batch)
        if len(self) == 1:
            self._only = finished
        return finished

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))


class _Loader:
    def __init__(
        self,
        source: Source,
        seed: int,
        device: torch.device,
        num_workers: int | Literal["auto"],
        local_ranks: int,
        reader: MakeReader,
    ) -> None:
        device = concrete(device)
        workers = auto_workers(source, device, local_ranks) if num_workers == "auto" else num_workers
        self._reader = reader(source, seed, workers, device, local_ranks)

    def close(self) -> None:
        self._reader.close()


class TrainLoader(_Loader):
    """Yields this rank's part of each training update.

    Args:
        dataset: A built-in source or any map-style data set.
        layout: How each global batch is divided.
        seed: Seeds the order and the augmentation.
        device: Where the batches go.
        num_workers: The number of worker processes, or "auto".
        local_ranks: The number of ranks that share this machine's cores and memory.
        shuffle: Whether each epoch has its own random order.
        image_size: Gives the image side for an update's number, for progressive resizing.
        steps_per_epoch: The updates in an epoch. By default, the number of whole batches in the data set.
        reader: Makes the `Reader` that produces the batches.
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
        reader: MakeReader = Reader,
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
        super().__init__(source, seed, device, num_workers, local_ranks, reader)

    def updates(self, start: int, stop: int, order: np.ndarray | None = None) -> Iterator[Update]:
        """Yields updates `start` to `stop - 1`, counted from 0 across epochs.

        `order`, if given, lists the index of the sample at each position of the epoch.
        """
        needed = len(self._reader.source) - len(self._reader.source) % self._layout.global_batch_size
        if order is not None and len(order) < needed:
            raise UserError(f"task: epoch_order() gave {len(order)} samples, but an epoch has {needed}.")
        accumulation = self._layout.accumulation
        requests = (request for update in range(start, stop) for request in self._requests(update, order))
        results = self._reader.map(requests, spare=accumulation + 1)
        while pairs := list(islice(results, accumulation)):
            hosts = [host for host, _ in pairs]
            micro_batches = MicroBatches(self._reader, hosts, pairs[-1][1])
            yield Update(micro_batches, [line for host in hosts for line in host.unreadable])

    def _requests(self, update: int, order: np.ndarray | None) -> Iterator[BatchRequest]:
        layout = self._layout
        epoch, step = divmod(update, self.steps_per_epoch)
        share = layout.global_batch_size // layout.data_size
        first = step * layout.global_batch_size + layout.data_rank * share
        side = self._image_size(update) if self._image_size else None
        for start in range(first, first + share, layout.micro_batch_size):
            positions = range(start, start + layout.micro_batch_size)
            yield BatchRequest(epoch, positions, self._sampler.indices(epoch, positions, order), side)


class EvalLoader(_Loader):
    """Yields this rank's evaluation batches. Each sample is read once, and all ranks get equally many batches."""

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int,
        device: torch.device,
        data_rank: int = 0,
        data_size: int = 1,
        num_workers: int | Literal["auto"],
        local_ranks: int = 1,
        seed: int = 0,
        reader: MakeReader = Reader,
    ) -> None:
        source = source_of(dataset)
        if len(source) == 0:
            raise UserError("The evaluation set is empty.")
        mine = range(data_rank * len(source) // data_size, (data_rank + 1) * len(source) // data_size)
        steps = math.ceil(len(source) / (data_size * batch_size))
        parts = [mine[step * batch_size : (step + 1) * batch_size] for step in range(steps)]
        self._requests = [BatchRequest("eval", part, part) for part in parts]
        super().__init__(source, seed, device, num_workers, local_ranks, reader)

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[EvalBatch]:
        for host, following in self._reader.map(self._requests):
            batch = MicroBatches(self._reader, [host], following)[0]
            yield EvalBatch(batch, host.counts, host.unreadable)

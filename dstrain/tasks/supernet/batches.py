"""The calibration and validation batches, decoded once for all subnets."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

import torch

from dstrain.data.images.base import ImageSet
from dstrain.data.images.views import Subset
from dstrain.data.loader import EvalLoader, auto_workers
from dstrain.data.reading import require_enough_readable, source_of
from dstrain.data.sampler import SampleRng, shuffled
from dstrain.data.transfer import HostBatch, concrete, map_tensors
from dstrain.distributed import ranks
from dstrain.errors import UserError
from dstrain.tasks.services import Services
from dstrain.tasks.supernet.settings import Calibration

log = logging.getLogger(__name__)


class _Selection(Subset):
    """Some samples of a data set. Its batches are not converted, since uint8 images take a quarter of the memory."""

    def sample(self, index: int, rng: SampleRng, side: int | None = None) -> Any:
        return super().sample(index, SampleRng("selected", self.indices[index]), side)

    def finish(self, batch: Any) -> Any:
        return batch


class CachedBatches:
    """Yields the same batches any number of times. Up to `memory` bytes of them are cached on the host."""

    def __init__(
        self, solver: Services, split: str, dataset: Any, indices: Sequence[int], batch_size: int, memory: int
    ) -> None:
        self.free, self._solver, self._split = memory, solver, split
        self._dataset, self._source = dataset, source_of(dataset)
        self._indices, self._batch_size = indices, batch_size
        self._cached: list[HostBatch] = []
        self._unreadable: set[str] = set()

    def facts(self) -> dict[str, Any]:
        """Returns all that results from these batches depend on, to tell whether stored results are still valid."""
        prepared = asdict(self._dataset.preprocessing) if isinstance(self._dataset, ImageSet) else None
        given = getattr(self._solver.config.dataloader, self._split).model_dump(mode="json")
        return self._source.fingerprint() | {"given": given, "used": len(self._indices), "preprocessing": prepared}

    def __iter__(self) -> Iterator[Any]:
        """Yields equally many batches on every rank, with None for one in which nothing could be read."""
        device = concrete(self._solver.device)
        for host in self._on_host():
            self._solver.tick()
            yield self._source.finish(host.to(device)) if host.counts else None

    def _on_host(self) -> Iterator[HostBatch]:
        yield from self._cached
        if not (rest := self._indices[len(self._cached) * self._batch_size :]):
            return
        workers, local_ranks = self._solver.config.dataloader.num_workers, ranks.local_ranks()
        loader = EvalLoader(
            _Selection(self._source, rest),
            batch_size=self._batch_size,
            device=torch.device("cpu"),
            num_workers=auto_workers(self._source, self._solver.device, local_ranks) if workers == "auto" else workers,
            local_ranks=local_ranks,
        )
        with closing(loader):
            for item in loader:
                self._note_unreadable(item.unreadable)
                host = HostBatch(item.batch, item.unreadable, item.counts)
                if (size := _bytes_in(item.batch)) < self.free:
                    self._cached.append(host)
                self.free = max(self.free - size, 0)
                yield host

    def _note_unreadable(self, lines: list[str]) -> None:
        for line in set(lines) - self._unreadable:
            log.warning(f"Unreadable sample of dataloader.{self._split}, left out: {line}")
        self._unreadable.update(lines)
        share = self._solver.config.dataloader.max_unreadable_share
        example = f"One is {min(self._unreadable, default='')}"
        require_enough_readable(self._split, len(self._unreadable), len(self._indices), share, example)


def calibration_batches(solver: Services, settings: Calibration, memory: int) -> CachedBatches:
    """Returns a seeded choice of training images in full batches, prepared as validation images are."""
    if (dataset := solver.train_set) is None:
        raise UserError("dataloader.train: is required for calibration, unless task.params.calibration.samples is 0.")
    dataset = _uncached(dataset)
    if isinstance(dataset, ImageSet):
        dataset.augment = None
        if isinstance(solver.val_set, ImageSet):
            dataset.preprocessing = solver.val_set.preprocessing
    count = min(settings.samples, len(dataset))
    size = min(settings.batch_size, count)
    indices = shuffled(range(count // size * size), len(dataset), solver.seed, 0)
    return CachedBatches(solver, "train", dataset, indices, size, memory)


def validation_batches(solver: Services, batch_size: int, memory: int) -> CachedBatches:
    dataset, size = _uncached(solver.val_set), solver.config.dataloader.eval_batch_size or batch_size
    return CachedBatches(solver, "val", dataset, range(len(dataset)), size, memory)


def _uncached(dataset: Any) -> Any:
    """Returns a copy of an image set with its own cache turned off, as the batches are cached instead."""
    if isinstance(dataset, ImageSet):
        dataset = copy.copy(dataset)
        dataset.cache = False
    return dataset


def _bytes_in(batch: Any) -> int:
    sizes: list[int] = []
    map_tensors(lambda tensor: sizes.append(tensor.nbytes), batch)
    return sum(sizes)

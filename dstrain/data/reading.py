"""Reads batches from any data set, and handles samples that cannot be read."""

import random
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from dstrain.data.images.base import ImageSet
from dstrain.data.sampler import SampleRng
from dstrain.data.source import Source
from dstrain.data.transfer import HostBatch
from dstrain.data.workers import WorkerPool
from dstrain.errors import EvaluationError, UserError

MAX_REPLACEMENTS = 20
LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[1]))


class UserSet(Source):
    """Adapts a user's map-style data set. It seeds the global random generators before each sample."""

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, m) for m in ("__len__", "__getitem__")):
            raise UserError(f"The data set {type(dataset).__name__} must be map-style, with __len__ and __getitem__.")
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def sample(self, index: int, rng: SampleRng, side: int | None = None) -> Any:
        torch.default_generator.manual_seed(rng.below(2**63))
        np.random.seed(rng.below(2**32))
        random.seed(rng.below(2**63))
        return self.dataset[index]

    def stack(self, samples: list[Any]) -> Any:
        try:
            return getattr(self.dataset, "collate", default_collate)(samples)
        except Exception as error:
            raise UserError(
                f"Samples of {type(self.dataset).__name__} could not be put into one batch: {cause_of(error)}\n"
                "Samples of unequal shapes need a method collate(samples) on the data set that pads them."
            ) from error


def source_of(dataset: Any) -> Source:
    """Returns `dataset` as a `Source`. A subclass of an image set that overrides `__getitem__` is read through that."""
    overridden = isinstance(dataset, ImageSet) and type(dataset).__getitem__ is not ImageSet.__getitem__
    return dataset if isinstance(dataset, Source) and not overridden else UserSet(dataset)


def cause_of(error: Exception) -> str:
    """Describes `error` in one line, with the last line of the user's own code in its traceback."""
    message = " ".join(str(error).split())
    cause = message if isinstance(error, UserError) else f"{type(error).__name__}: {message}"
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*LIBRARY_FOLDERS, "<"))]
    own = own or [frame for frame in frames if frame.name == "__getitem__"]
    return f"{cause} (at {own[-1].filename}:{own[-1].lineno})" if own else cause


def read_batch(source: Source, picks: Sequence[tuple[int, SampleRng]], *, replace: bool, side: int | None) -> HostBatch:
    """Reads the samples in `picks`, each an index and its generator, as one batch.

    Unreadable samples are listed in the result. They are replaced if `replace` is true, and otherwise left out. If no
    sample is left, the batch holds a filler and its `counts` is false.
    """
    samples, unreadable = [], []
    with global_generators_kept() if isinstance(source, UserSet) else nullcontext():
        for index, rng in picks:
            try:
                samples.append(source.sample(index, rng, side))
            except Exception as error:
                unreadable.append(f"{source.name(index)}: {cause_of(error)}")
                if replace:
                    samples.append(_replacement(source, index, rng, side))
        batch = source.stack(samples or [_replacement(source, 0, SampleRng("filler"), side)])
    return HostBatch(batch, unreadable, counts=bool(samples))


class BatchRequest(NamedTuple):
    """One batch to read: the samples' positions in the epoch, their indices in the data set, and the image side."""

    epoch: int | Literal["eval"]
    positions: range
    indices: Sequence[int]
    side: int | None = None


def read_request(source: Source, seed: int, request: BatchRequest) -> HostBatch:
    rngs = [SampleRng(seed, request.epoch, position) for position in request.positions]
    picks = list(zip(request.indices, rngs, strict=True))
    return read_batch(source, picks, replace=request.epoch != "eval", side=request.side)


class Reader:
    """Reads a source's batches in worker processes. Subclasses move some or all of that work to the device."""

    def __init__(self, source: Source, seed: int, workers: int, device: torch.device, local_ranks: int) -> None:
        source.prepare(local_ranks)
        self.source, self.device = source, device
        self._pool = WorkerPool(partial(read_request, source, seed), workers, device)

    def map(self, requests: Iterable[BatchRequest], spare: int = 2) -> Iterator[tuple[HostBatch, HostBatch | None]]:
        """Yields each request's batch in order, paired with the next batch if that is ready too."""
        return self._pool.map(requests, spare)

    def finish(self, batch: Any) -> Any:
        """Turns a batch that has been moved to the device into the model's input."""
        return self.source.finish(batch)

    def close(self) -> None:
        self._pool.close()


def require_enough_readable(split: str, unreadable: int, total: int, share: float, hint: str) -> None:
    """Raises if more than `share` of the samples are unreadable, or all of them."""
    if unreadable > min(share * total, total - 1):
        raise EvaluationError(
            f"dataloader.{split}: {unreadable} of {total} samples are unreadable, more than "
            f"dataloader.max_unreadable_share ({share}) allows. {hint}"
        )


def _replacement(source: Source, index: int, rng: SampleRng, side: int | None) -> Any:
    """Returns a readable sample, if possible another one than `index`."""
    count = len(source)
    others = [(index + 1 + rng.below(count - 1)) % count for _ in range(MAX_REPLACEMENTS)]
    if count <= MAX_REPLACEMENTS:  # few enough to try them all
        others = [(others[0] + step) % count for step in range(count)]
    for other in others:
        try:
            return source.sample(other, rng, side)
        except Exception as error:
            failure = f"{source.name(other)}: {cause_of(error)}"
    raise UserError(f"The data set cannot be read: {len(others)} samples in a row failed. The last was\n  {failure}")


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Restores the global random generators on exit.

    Without workers, samples are seeded in the main process, and that must not change the model's random numbers.
    """
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])

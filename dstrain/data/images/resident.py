"""Keeps a decoded image set on the device, and crops batches from it without workers."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from dstrain.data.images.base import ImageSet
from dstrain.data.images.batch_crop import Crops
from dstrain.data.images.batch_draws import BatchRng, draw_views
from dstrain.data.images.views import BuiltInImages, with_pixels
from dstrain.data.reading import BatchRequest, Reader, cause_of, read_request
from dstrain.data.sampler import SampleRng
from dstrain.data.source import Source, SourceWrapper
from dstrain.data.transfer import HostBatch
from dstrain.data.workers import WorkerPool
from dstrain.errors import UserError

CHUNK_BYTES = 2**23
# The size of a set of files is an estimate from a few of them.
SIZE_MARGIN = 1.3


def resident_bytes(images: ImageSet) -> int:
    """Returns the device memory that is reserved for a set."""
    return math.ceil(images.decoded_bytes * (1 if images.native else SIZE_MARGIN))


class ResidentImages:
    """All images in one flat uint8 tensor, each as (channels, height, width)."""

    def __init__(self, count: int, capacity: int, device: torch.device) -> None:
        self.flat = torch.empty(capacity, dtype=torch.uint8, device=device)
        self.starts, self.shapes = np.zeros(count, np.int64), np.zeros((count, 2), np.int64)
        self.channels = 0
        self.unreadable: dict[int, str] = {}

    @classmethod
    def load(cls, images: ImageSet, device: torch.device, workers: int) -> Self | None:
        """Decodes the whole set. Returns None if it exceeds the reserved memory, or if channel counts differ."""
        if not (capacity := resident_bytes(images)):
            return None
        self, used = cls(len(images), capacity, device), 0
        step = max(CHUNK_BYTES * len(images) // capacity, 1)
        chunks = [range(first, min(first + step, len(images))) for first in range(0, len(images), step)]
        with closing(WorkerPool(partial(_decode, images), workers)) as pool:
            for chunk, ((pixels, shapes, unreadable), _) in zip(chunks, pool.map(chunks), strict=True):
                sizes = shapes.prod(axis=1)
                channels = {self.channels, *shapes[:, 2].tolist()} - {0}
                if used + len(pixels) > capacity or len(channels) > 1:
                    return None
                self.flat[used : used + len(pixels)] = pixels
                self.starts[chunk], self.shapes[chunk] = used + sizes.cumsum() - sizes, shapes[:, :2]
                self.channels, used = max(channels, default=0), used + len(pixels)
                self.unreadable |= unreadable
        return self


def _decode(images: ImageSet, indices: range) -> tuple[torch.Tensor, np.ndarray, dict[int, str]]:
    planes, shapes, unreadable = [np.zeros(0, np.uint8)], np.zeros((len(indices), 3), np.int64), {}
    for row, index in enumerate(indices):
        try:
            image = images.decode(index)
            planes.append(image.transpose(2, 0, 1).ravel())
            shapes[row] = image.shape
        except Exception as error:  # reported each time that the sample is drawn
            unreadable[index] = cause_of(error)
    return torch.from_numpy(np.concatenate(planes)), shapes, unreadable


class _IndicesOnly(SourceWrapper):
    """A source whose samples are their indices. Through it, `read_batch` picks replacements for unreadable samples."""

    def __init__(self, base: Source, unreadable: dict[int, str]) -> None:
        super().__init__(base)
        self._unreadable = unreadable

    def sample(self, index: int, rng: SampleRng, side: int | None = None) -> tuple[int, SampleRng]:
        if index in self._unreadable:
            raise UserError(self._unreadable[index])
        return index, rng

    def stack(self, samples: list[tuple[int, SampleRng]]) -> tuple[np.ndarray, BatchRng]:
        indices, rng = zip(*samples, strict=True)
        return np.array(indices), BatchRng.of(rng)


class ResidentReader(Reader):
    """Crops batches on the device, with the same result as workers. The host only draws the random parameters."""

    def __init__(self, built_in: BuiltInImages, resident: ResidentImages, source: Source, seed: int, *_: Any) -> None:
        self.source, self.device = source, resident.flat.device
        self._built_in, self._resident, self._seed = built_in, resident, seed

    def map(self, requests: Iterable[BatchRequest], spare: int = 2) -> Iterator[tuple[HostBatch, HostBatch | None]]:
        return ((self._read(request), None) for request in requests)

    def finish(self, batch: Any) -> Any:
        return super().finish(with_pixels(batch, lambda crops: crops.cut(self._resident.flat)))

    def close(self) -> None:
        pass

    def _read(self, request: BatchRequest) -> HostBatch:
        resident, images, count = self._resident, self._built_in.images, self._built_in.views
        if request.indices and resident.unreadable.keys().isdisjoint(request.indices):
            host = HostBatch((np.array(request.indices), BatchRng.at(self._seed, request.epoch, request.positions)), [])
        else:
            host = read_request(_IndicesOnly(self.source, resident.unreadable), self._seed, request)
        (indices, rng), size = host.batch, images.size_at(request.side)
        cuts, views = draw_views(images, resident.shapes[indices], size, rng, count)
        each, interpolation = np.tile(indices, count), images.preprocessing.interpolation
        crops = Crops.of(resident.starts[each], resident.shapes[each], cuts, resident.channels, size, interpolation)
        return replace(host, batch=self._built_in.batch(replace(views, pixels=crops), indices, rng.seeds().tolist()))

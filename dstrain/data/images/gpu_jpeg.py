"""Decoding a share of the JPEG files on the GPU, beside the workers.

A worker reads such a file, checks it and rng its crop. A thread of the main process then decodes and crops it on a
stream of its own. Only the most common kind of JPEG goes this way. The workers decode all other files.
"""

import io
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import tee
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.ExifTags import Base as ExifTag
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor
from torchcodec.decoders import decode_jpeg

from dstrain.data.images import crop
from dstrain.data.images.augment import View, ViewBatch
from dstrain.data.images.base import ImageSet
from dstrain.data.images.batch_crop import Crops
from dstrain.data.images.folder import ListedImages
from dstrain.data.images.views import BuiltInImages, with_pixels
from dstrain.data.reading import BatchRequest, Reader, read_request
from dstrain.data.sampler import SampleRng
from dstrain.data.source import Source, SourceWrapper
from dstrain.data.transfer import HostBatch, upload
from dstrain.data.workers import in_order

MAX_JPEG_PIXELS = 2**22
MAX_JPEG_BYTES = 2**23
# The files of a batch are decoded in groups of about this many decoded bytes.
GROUP_BYTES = 2**27
BATCHES_AHEAD = 2
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")  # in a scan, only stuffed bytes and restart markers follow 0xFF
_END_OF_IMAGE = b"\xff\xd9"


class Jpeg(NamedTuple):
    sample: int
    data: bytes
    shape: crop.Size


def plain_jpeg(images: ImageSet, index: int) -> Jpeg | None:
    """Returns the sample's file if it is a complete, upright, baseline YCbCr JPEG. Decoders disagree on other kinds."""
    if not (isinstance(images, ListedImages) and _decodes_as_built_in(type(images))):
        return None
    path, offset, length = images.place(index)
    with suppress(Exception), open(path, "rb") as file:  # the worker's own decoding will report the error
        length = os.fstat(file.fileno()).st_size if length is None else length
        if length > MAX_JPEG_BYTES:
            return None
        stream = io.BytesIO(data := os.pread(file.fileno(), length, offset))
        header = JpegImageFile(stream)  # reads up to the first scan
        after_scan = _MARKER.search(data, stream.tell())
        if (
            after_scan is not None
            and after_scan.group() == _END_OF_IMAGE
            and [layer[0] for layer in header.layer] == [1, 2, 3]
            and header.info.get("adobe_transform", 1) == 1
            and not header.info.get("progressive")
            and header.width * header.height <= MAX_JPEG_PIXELS
            and header.getexif().get(ExifTag.Orientation, 1) == 1
        ):
            return Jpeg(index, data, (header.height, header.width))
    return None


def _decodes_as_built_in(kind: type[ListedImages]) -> bool:
    """Whether the class keeps the built-in decoding. A user's subclass may change the pixels as it reads them."""
    return kind.decode is ListedImages.decode and kind.with_alpha is ListedImages.with_alpha


def decodes_on(images: ImageSet, device: torch.device) -> bool:
    """Tests on a few files whether `device` can decode them. It cannot if torchcodec was built without nvJPEG."""
    jpegs = [jpeg for index in images.probes() if (jpeg := plain_jpeg(images, index))]
    return any(_decode([jpeg.data], [jpeg.shape], device) is not None for jpeg in jpegs)


def _decode(files: Iterable[Tensor | bytes], shapes: list[crop.Size], device: torch.device) -> Tensor | None:
    """Returns the decoded images in one flat tensor, or None if the decoder refuses one."""
    try:
        images = decode_jpeg(list(files), device=device)
    except RuntimeError as error:
        if "out of memory" in str(error):  # not the files' fault, so it must not change how they are decoded
            raise
        return None
    as_expected = [image.shape for image in images] == [(3, *shape) for shape in shapes]
    return torch.cat([image.flatten() for image in images]) if as_expected else None


class _Group(NamedTuple):
    """Files that are decoded in one call, and the views that are cut from them."""

    samples: list[int]
    shapes: list[crop.Size]
    data: Tensor
    lengths: list[int]
    rows: Tensor
    crops: Crops


@dataclass(frozen=True)
class _Pixels:
    """A batch's images: those that the worker has decoded, and the JPEG data of the others."""

    shape: tuple[int, ...]
    rows: Tensor
    decoded: Tensor
    groups: list[_Group]


class _Sample(NamedTuple):
    number: int
    jpeg: Jpeg | None
    cuts: list[crop.Cut]
    views: list[View]
    seed: int
    size: crop.Size


class _PartlyDecoded(SourceWrapper):
    """The source that the workers read. It leaves some files encoded, chosen by their index alone."""

    def __init__(self, built_in: BuiltInImages, share: float, refused: frozenset[int] = frozenset()) -> None:
        super().__init__(built_in.source)
        self._built_in, self._images, self._share, self._refused = built_in, built_in.images, share, refused

    def sample(self, index: int, rng: SampleRng, side: int | None = None) -> _Sample:
        images, size, cuts, views = self._images, self._images.size_at(side), [], []
        chosen = SampleRng("decoder", index).chance(self._share) and index not in self._refused
        if jpeg := plain_jpeg(images, index) if chosen else None:
            for _ in range(self._built_in.views):
                cut, transforms, erasure = images.draw_view(jpeg.shape, size, rng)
                cuts.append(cut)
                views.append(View(np.zeros(0, np.uint8), transforms, erasure))
        else:
            pixels = images.pixels(index)
            views = [images.view(pixels, rng, side) for _ in range(self._built_in.views)]
        return _Sample(index, jpeg, cuts, views, rng.below(2**63), size)

    def stack(self, samples: list[_Sample]) -> Any:
        views = [sample.views[number] for number in range(self._built_in.views) for sample in samples]
        shape = (*samples[0].size, 3)
        rows = [row for row, view in enumerate(views) if view.pixels.size]
        decoded = np.array([views[row].pixels for row in rows], np.uint8, order="C").reshape(-1, *shape)
        encoded = np.array([row for row, sample in enumerate(samples) if sample.jpeg], np.int64)
        group_of = np.cumsum([3 * np.prod(sample.jpeg.shape) for sample in samples if sample.jpeg]) // GROUP_BYTES
        groups = [self._group(samples, encoded[group_of == number]) for number in np.unique(group_of)]
        pixels = _Pixels((len(views), *shape), torch.tensor(rows, dtype=torch.int64), torch.from_numpy(decoded), groups)
        indices = np.array([sample.number for sample in samples])
        return self._built_in.batch(ViewBatch.of(views, pixels), indices, [sample.seed for sample in samples])

    def _group(self, samples: list[_Sample], rows: np.ndarray) -> _Group:
        count, own = self._built_in.views, [samples[row] for row in rows]
        numbers, files, shapes = zip(*(sample.jpeg for sample in own), strict=True)
        sizes = 3 * np.prod(shapes, axis=1)
        cuts = np.array([sample.cuts[number] for number in range(count) for sample in own])
        starts, interpolation = np.tile(sizes.cumsum() - sizes, count), self._images.preprocessing.interpolation
        return _Group(
            samples=list(numbers),
            shapes=list(shapes),
            data=torch.frombuffer(bytearray().join(files), dtype=torch.uint8),
            lengths=list(map(len, files)),
            rows=torch.from_numpy(np.concatenate([rows + number * len(samples) for number in range(count)])),
            crops=Crops.of(starts, np.tile(shapes, (count, 1)), cuts, 3, own[0].size, interpolation),
        )


class _UndecodableError(Exception):
    """Raised with the set of samples that the device's decoder refuses."""


class GpuJpegReader(Reader):
    """A reader that decodes the fraction `share` of the JPEG files on the device."""

    def __init__(
        self,
        built_in: BuiltInImages,
        share: float,
        source: Source,
        seed: int,
        workers: int,
        device: torch.device,
        local_ranks: int,
    ) -> None:
        super().__init__(_PartlyDecoded(built_in, share), seed, workers, device, local_ranks)
        self.source, self._built_in, self._share, self._seed = source, built_in, share, seed
        self._thread = ThreadPoolExecutor(1, "dstrain-jpeg", self._start_thread)

    def map(self, requests: Iterable[BatchRequest], spare: int = 2) -> Iterator[tuple[HostBatch, HostBatch | None]]:
        requests, again = tee(requests)
        read = zip(again, super().map(requests, spare), strict=True)
        submitted = (self._thread.submit(self._decoded, request, host) for request, (host, _) in read)
        return in_order(submitted, BATCHES_AHEAD)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        super().close()

    def _start_thread(self) -> None:
        """Gives the thread its own stream, since the decoder waits for the current stream."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(torch.cuda.Stream(self.device, priority=-1))

    def _decoded(self, request: BatchRequest, host: HostBatch) -> HostBatch:
        refused: frozenset[int] = frozenset()
        while True:
            try:
                return replace(host, batch=with_pixels(host.batch, self._pixels))
            except _UndecodableError as error:
                refused |= error.args[0]
                host = read_request(_PartlyDecoded(self._built_in, self._share, refused), self._seed, request)

    def _pixels(self, pixels: _Pixels) -> Tensor:
        batch = torch.empty(pixels.shape, dtype=torch.uint8, device=self.device)
        batch[upload(pixels.rows, self.device)] = upload(pixels.decoded, self.device)
        for group in pixels.groups:
            files = group.data.split(group.lengths)
            if (flat := _decode(files, group.shapes, self.device)) is None:
                singly = zip(group.samples, files, group.shapes, strict=True)
                refused = {sample for sample, file, shape in singly if _decode([file], [shape], self.device) is None}
                raise _UndecodableError(refused or set(group.samples))
            rows, crops = upload((group.rows, group.crops), self.device)
            batch[rows] = crops.cut(flat)
        if self.device.type == "cuda":
            torch.cuda.current_stream().record_event().synchronize()  # only this thread waits
        return batch

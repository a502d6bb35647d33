"""Writes a pack atomically."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import ValidationError

from dstrain.data.hashing import digest
from dstrain.data.images.base import ImageSet
from dstrain.data.images.crop import resize
from dstrain.data.images.folder import ListedImages
from dstrain.data.images.packed import INDEX, MANIFEST, VERSION, Format, Manifest, Packed, origin_of, shard_name
from dstrain.data.listing import Listing, is_stray
from dstrain.data.reading import cause_of
from dstrain.data.workers import WorkerPool
from dstrain.errors import RunError, UserError

SHARD_BYTES = 2**32  # large, because each mapped shard takes a file descriptor
IMAGES_PER_JOB = 8


def pack(
    dataset: ImageSet,
    out: Path,
    *,
    max_side: int | None = None,
    workers: int | Literal["auto"] = "auto",
    progress: Callable[[int, int], None] | None = None,
) -> list[str]:
    """Writes `dataset` to the folder `out`, and returns "name: cause" for each image that could not be read.

    Images whose longer side exceeds `max_side` are shrunk to it. `progress` is called with the images done and the
    total.
    """
    if not isinstance(dataset, ImageSet) or isinstance(dataset, Packed):
        raise UserError(f"Only built-in image sets other than packs can be packed, not {type(dataset).__name__}.")
    if max_side is not None and max_side < 1:
        raise UserError(f"max_side must be at least 1, not {max_side}.")
    out = Path(out).expanduser().resolve()
    _check_replaceable(out)
    origin = origin_of(dataset)  # before reading, so that a change during packing makes the pack stale
    contents = dataset.contents if isinstance(dataset, ListedImages) else None
    count = len(os.sched_getaffinity(0)) if workers == "auto" else workers
    jobs = (range(len(dataset))[start : start + IMAGES_PER_JOB] for start in range(0, len(dataset), IMAGES_PER_JOB))
    try:
        with closing(WorkerPool(partial(_decode, dataset, max_side), count)) as pool, _draft_of(out) as draft:
            images = (image for decoded, _ in pool.map(jobs) for image in decoded)
            places, sizes, unreadable = _write_shards(images, draft, len(dataset), progress)
            if not sizes:
                raise UserError(f"No image could be read. The first was {dataset.name(0)}: {unreadable[0]}")
            names = map(
                dataset.listing.name if isinstance(dataset, ListedImages) else dataset.name, range(len(dataset))
            )
            index = Listing.of(names, dataset.labels, dataset.classes, places)
            _append(draft / INDEX, index_bytes := index.to_bytes())
            manifest = Manifest(
                format="dstrain-pack",
                version=VERSION,
                shard_bytes=sizes,
                index_hash=digest(index_bytes),
                content_hash=dataset.content_hash(),
                max_side=max_side,
                native=dict(dataset.native) if dataset.native else None,
                unreadable=unreadable,
                origin=origin,
                contents=contents,
                transparency=True,
            )
            _append(draft / MANIFEST, manifest.model_dump_json(indent=2).encode())
    except OSError as error:
        raise RunError(f"The pack {out} could not be written: {error}") from error
    return [f"{dataset.name(index)}: {cause}" for index, cause in unreadable.items()]


def _decode(dataset: ImageSet, max_side: int | None, indices: range) -> list[torch.Tensor | str]:
    """Returns each decoded image, or the reason why it is unreadable."""
    results: list[torch.Tensor | str] = []
    for index in indices:
        try:
            image = dataset.decode(index)
        except Exception as error:
            results.append(cause_of(error))
            continue
        if max_side and (scale := max_side / max(image.shape[:2])) < 1:
            height, width = (max(round(side * scale), 1) for side in image.shape[:2])
            image = resize(image, (height, width), "bicubic")
        results.append(torch.from_numpy(np.require(image, requirements=("C", "W"))))
    return results


def _write_shards(
    images: Iterator[torch.Tensor | str], folder: Path, total: int, progress: Callable[[int, int], None] | None
) -> tuple[np.ndarray, list[int], dict[int, str]]:
    """Returns each image's shard, offset, height, width and channels; the shards' sizes; and the failures."""
    places = np.zeros((total, 5), np.int64)
    sizes: list[int] = []
    unreadable = {}
    for index, image in enumerate(images):
        if isinstance(image, str):
            unreadable[index] = image
        else:
            if not sizes or sizes[-1] + image.numel() > SHARD_BYTES:
                sizes.append(0)
            places[index] = (len(sizes) - 1, sizes[-1], *image.shape)
            sizes[-1] += image.numel()
            _append(folder / shard_name(len(sizes) - 1), image.numpy().data)
        if progress:
            progress(index + 1, total)
    return places, sizes, unreadable


def _append(file: Path, data: bytes | memoryview) -> None:
    with file.open("ab") as stream:
        stream.write(data)


def _is_pack_file(file: Path) -> bool:
    return file.is_file() and (file.name in (MANIFEST, INDEX) or file.match("pixels-*.bin") or is_stray(file.name))


def _check_replaceable(out: Path) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    with suppress(OSError, ValidationError):
        Format.model_validate_json((out / MANIFEST).read_bytes())
        if all(map(_is_pack_file, out.iterdir())):
            return
    raise UserError(f"{out} exists and is not just a pack, so it is left alone. Name a new folder.")


@contextmanager
def _draft_of(out: Path) -> Iterator[Path]:
    """Yields an empty folder, which replaces `out` once it is complete and synced to disk."""
    staging = out.with_name(f".{out.name}.packing")
    staging.mkdir(parents=True, exist_ok=True)
    with (staging / "lock").open("w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another process is writing the pack {out}.") from None
        draft, old = staging / "new", staging / "old"
        try:
            for leftover in (draft, old):  # of a process that was killed
                shutil.rmtree(leftover, ignore_errors=True)
            draft.mkdir()
            yield draft
            for path in (*draft.iterdir(), draft):
                descriptor = os.open(path, os.O_RDONLY)
                os.fsync(descriptor)
                os.close(descriptor)
            _check_replaceable(out)
            if out.exists():
                out.rename(old)
            draft.rename(out)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

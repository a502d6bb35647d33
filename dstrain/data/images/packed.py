"""Packs: an image set decoded once into shards that are mapped into memory. docs/data.md describes the format."""

import mmap
import os
import pkgutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from dstrain.data import DATASETS
from dstrain.data.contents import CONTENTS
from dstrain.data.hashing import digest
from dstrain.data.images.base import ImageSet
from dstrain.data.images.cache import pixels_at
from dstrain.data.images.folder import ListedImages, existing_folder
from dstrain.data.listing import Listing
from dstrain.errors import UserError

VERSION = 1
MANIFEST = "pack.json"
INDEX = "index.safetensors"
FILES_STAMPED = 20_000
IMAGES_PROBED = 128
_OPAQUE = (".jpg", ".jpeg")


class Origin(BaseModel):
    """The source of a pack's images, and a hash of its state when it was packed."""

    target: Literal["image_folder", "image_list", "webdataset"]
    params: dict[Literal["root", "file"], Path]
    stamp: str


class Format(BaseModel):
    """The part of the manifest that every version keeps."""

    format: Literal["dstrain-pack"]
    version: int


class Manifest(Format):
    shard_bytes: list[int]
    index_hash: str
    content_hash: str
    max_side: int | None
    native: dict[str, Any] | None
    unreadable: dict[int, str]
    origin: Origin | None
    contents: str | None = None
    transparency: bool = False
    """Whether transparent images were composited onto a background. Earlier packs dropped the alpha channel."""


@dataclass(kw_only=True, eq=False)
class Packed(ImageSet):
    """A pack of decoded images. It also takes the arguments of `ImageSet`.

    Args:
        root: A folder that `dstrain pack` wrote.
        check_source: Whether to refuse the pack if its source has changed, or if it has lost its transparency.
    """

    root: Path
    check_source: bool = True

    memory_mapped = True

    def __post_init__(self) -> None:
        self.root = root = existing_folder(self.root)
        self._manifest = manifest = _read_manifest(root)
        try:
            if digest((root / INDEX).read_bytes()) != manifest.index_hash:
                raise ValueError(f"{INDEX} does not match its checksum")
            self._listing, _ = Listing.read(root / INDEX)
            self._shards = [_map(root / shard_name(n), size) for n, size in enumerate(manifest.shard_bytes)]
        except (OSError, ValueError, SafetensorError) as error:
            raise UserError(f"The pack {root} is incomplete or damaged: {error}. Copy or pack it again.") from error
        source = _source_at(manifest.origin) if self.check_source and manifest.origin else None
        if source is not None and manifest.origin and _has_changed(source, manifest.origin.stamp, manifest.contents):
            raise UserError(
                f"The pack {root} is stale: {next(iter(manifest.origin.params.values()))} has changed since it was "
                "packed. Run dstrain pack again, or set check_source to false to use the pack as it is."
            )
        if self.check_source and not manifest.transparency and (lost := self._lost_transparency(source)):
            raise UserError(
                f"The pack {root} was written by a version that dropped transparency, and {lost}. Run dstrain pack "
                "again, or set check_source to false to use the pack as it is."
            )
        self.set_up(self._listing.labels, self._listing.classes, manifest.native)

    def name(self, index: int) -> str:
        return f"{self._listing.name(index)} in {self.root}"

    def decode(self, index: int) -> np.ndarray:
        if index in self._manifest.unreadable:
            raise UserError(f"{self._manifest.unreadable[index]} (when it was packed)")
        shard, offset, *shape = self._listing.places[index].tolist()
        return pixels_at(self._shards[shard], offset, shape)

    def content_hash(self) -> str:
        return self._manifest.content_hash

    def fingerprint(self) -> dict[str, str | int]:
        own = {"max_side": self._manifest.max_side, CONTENTS: self._manifest.contents}
        return super().fingerprint() | {key: value for key, value in own.items() if value}

    def _lost_transparency(self, source: ListedImages | None) -> str | None:
        """Checks a sample of the images for lost transparency, and describes the evidence if it finds any."""
        count = len(self._listing.labels)
        picks = [
            index
            for index in range(0, count, (count - 1) // IMAGES_PROBED + 1)
            if index not in self._manifest.unreadable and not self._listing.name(index).lower().endswith(_OPAQUE)
        ]
        if source is None:
            blank = sum(not self.decode(index).any() for index in picks)
            return "most of its images are plain black" if self._manifest.origin and 2 * blank > len(picks) else None
        for index in picks:
            with suppress(UserError, OSError, RuntimeError):
                image = source.with_alpha(index)
                if image.shape[2] == 4 and image[..., 3].min() < 255:
                    return f"{source.name(index)} has transparent parts"
        return None


def shard_name(number: int) -> str:
    return f"pixels-{number:05}.bin"


def _map(file: Path, size: int) -> mmap.mmap:
    with file.open("rb") as stream:
        if (found := os.fstat(stream.fileno()).st_size) != size:
            raise ValueError(f"{file.name} has {found:,} bytes instead of {size:,}")
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def _read_manifest(root: Path) -> Manifest:
    try:
        text = (root / MANIFEST).read_bytes()
        if (version := Format.model_validate_json(text).version) > VERSION:
            raise UserError(f"The pack {root} has version {version}; this dstrain reads up to {VERSION}. Upgrade it.")
        return Manifest.model_validate_json(text)
    except (OSError, ValidationError) as error:
        raise UserError(f"{root} has no valid {MANIFEST}: it is not a pack, or was only half written.") from error


def _stamp(dataset: ListedImages) -> str:
    """A hash of all names and labels, and of the sizes and times of files spread evenly over the set."""
    listing = dataset.listing  # its labels, unlike the set's, are not changed by use_classes
    facts: list[object] = [digest(listing.text), digest(listing.labels), listing.classes]
    picks = range(0, len(dataset), (len(dataset) - 1) // FILES_STAMPED + 1)
    for file in dict.fromkeys(dataset.place(index)[0] for index in picks):
        with suppress(OSError):  # a missing file is missing from the hash too
            facts.append(((stat := os.stat(file)).st_size, int(stat.st_mtime)))
    return digest(ascii(facts).encode())


def origin_of(dataset: ImageSet) -> Origin | None:
    targets = {path: name for name, path in DATASETS.items()}
    target = targets.get(f"{type(dataset).__module__}.{type(dataset).__name__}")
    if not (target and isinstance(dataset, ListedImages)):
        return None
    return Origin.model_validate({"target": target, "params": dataset.location(), "stamp": _stamp(dataset)})


def _has_changed(source: ListedImages, stamp: str, contents: str | None) -> bool:
    """Compares a source with its stored hashes. The stamp skips files of a large set, so `contents` is checked too."""
    return _stamp(source) != stamp or (len(source) > FILES_STAMPED and bool(contents) and contents != source.contents)


def _source_at(origin: Origin) -> ListedImages | None:
    try:
        source: ListedImages = pkgutil.resolve_name(DATASETS[origin.target])(**origin.params)
    except UserError:  # the source is gone, or the pack was copied to another machine
        return None
    return source

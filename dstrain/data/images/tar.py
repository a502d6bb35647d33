"""Tar shards in WebDataset's layout, read at any position through an index."""

import glob
import json
import os
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dstrain.data.contents import Place
from dstrain.data.images.decode import IMAGE_SUFFIXES
from dstrain.data.images.folder import ListedImages
from dstrain.data.images.labels import number_labels
from dstrain.data.listing import Listing, cached_listing, is_stray
from dstrain.errors import UserError

MAX_LABEL_BYTES = 2**20
NUMBER_RANGE = re.compile(r"(.*?)\{(\d+)\.\.(\d+)\}(.*)")


@dataclass(kw_only=True, eq=False)
class WebDataset(ListedImages):
    """Images in uncompressed tar shards. It also takes the arguments of `ImageSet`.

    An image `KEY.jpg` has its label in `KEY.cls`, or else as "label" in `KEY.json`.

    Args:
        root: A folder of .tar files, one such file, or a pattern such as `train-*.tar` or `train-{000..146}.tar`.
    """

    root: Path

    def __post_init__(self) -> None:
        self.root = Path(self.root).expanduser().absolute()
        self._shards = shards = _find_shards(self.root)
        folder = Path(os.path.commonpath([os.path.dirname(shard) for shard in shards]))
        self.use_listing(folder, cached_listing(("tar", *shards), lambda: (_index(shards, folder), shards)))

    def place(self, index: int) -> Place:
        shard, offset, length = self.listing.places[index].tolist()
        return self._shards[shard], offset, length

    def sizes(self) -> np.ndarray:
        return self.listing.places[:, 2]

    def location(self) -> dict[str, Path]:
        return {"root": self.root}


def _find_shards(root: Path) -> list[str]:
    shards = []
    if root.is_dir():
        shards = sorted(str(file) for file in root.glob("*.[tT][aA][rR]") if not is_stray(file.name))
    elif root.is_file():
        shards = [str(root)]
    elif match := NUMBER_RANGE.fullmatch(str(root)):
        before, first, last, after = match.groups()
        for number in range(int(first), int(last) + 1):
            shards.append(f"{before}{number:0{len(first)}}{after}")
            if not os.path.isfile(shards[-1]):
                raise UserError(f"The shard {shards[-1]} does not exist.")
    else:
        shards = sorted(glob.glob(str(root)))
    if not shards:
        raise UserError(f"There are no uncompressed .tar files at {root}.")
    return shards


def _index(shards: list[str], folder: Path) -> Listing:
    names, texts, places = [], [], []
    for number, shard in enumerate(shards):
        prefix = os.path.relpath(shard, folder)
        try:
            for image, label in _samples(shard):
                names.append(f"{prefix}/{image.name}")
                texts.append(label)
                places.append((number, image.offset_data, image.size))
        except tarfile.TarError as error:
            raise UserError(f"{shard} is truncated, damaged or compressed: {error}.") from error
        except OSError as error:
            raise UserError(f"{shard} cannot be read: {error.strerror}.") from error
    if not names:
        raise UserError(f"{shards[0]}{' and the other shards hold' if shards[1:] else ' holds'} no images.")
    return Listing.of(names, *number_labels(texts, lambda index: f"{folder}/{names[index]}"), places)


def _samples(shard: str) -> Iterator[tuple[tarfile.TarInfo, str]]:
    with open(shard, "rb") as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        samples: dict[str, dict[str, tarfile.TarInfo]] = {}
        for member in archive:
            if member.isfile() and not any(is_stray(part) for part in member.name.split("/") if part.strip(".")):
                parent, _, base = member.name.rpartition("/")
                key, dot, suffix = base.partition(".")
                samples.setdefault(f"{parent}/{key}", {})[dot + suffix.lower()] = member
        # tarfile takes a cut or damaged header for the end of the archive.
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"no valid header or end mark at byte {archive.offset}")
        for members in samples.values():
            images = [member for suffix, member in members.items() if suffix.endswith(IMAGE_SUFFIXES)]
            if len(images) > 1:
                raise UserError(f"{shard}: {images[0].name} and {images[1].name} are two images of one sample.")
            if not images:
                continue
            if not (note := members.get(".cls") or members.get(".json")):
                raise UserError(f"{shard}: {images[0].name} has no label in a .cls or .json file of the same name.")
            stream.seek(note.offset_data)
            yield images[0], _label(stream.read(min(note.size, MAX_LABEL_BYTES)), ".cls" not in members, shard, note)


def _label(data: bytes, is_json: bool, shard: str, note: tarfile.TarInfo) -> str:
    try:
        text = data.decode("utf-8-sig")
        label = json.loads(text)["label"] if is_json else text.strip()
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{shard}: {note.name} holds no label: {type(error).__name__}: {error}") from error
    if not isinstance(label, int | str) or label == "":
        raise UserError(f"{shard}: the label in {note.name} must be one number or name, not {label!r:.100}.")
    return str(label)

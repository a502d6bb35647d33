"""The file names and labels of a data set, stored in a few arrays and cached between runs.

Forked workers share arrays, whereas reading a million Python strings would copy them into each worker.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse, pairwise
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from dstrain.data.hashing import digest
from dstrain.errors import UserError

INDEX_VERSION = 1
# A file changed this recently could change again with the same time stamp.
SETTLE_SECONDS = 2
_NAMES_AT_ONCE = 4096


@dataclass(frozen=True)
class Listing:
    text: np.ndarray  # the names as bytes, each ended by a zero
    ends: np.ndarray
    labels: np.ndarray
    places: np.ndarray  # a row per sample for sources that keep many in one file
    classes: list[str]

    @classmethod
    def of(
        cls,
        names: Iterable[str],
        labels: Sequence[int] | np.ndarray,
        classes: Iterable[str],
        places: Sequence[Sequence[int]] | np.ndarray = (),
    ) -> Self:
        text = np.frombuffer(("\0".join(names) + "\0").encode(errors="surrogateescape"), np.uint8)
        return cls(
            text, np.flatnonzero(text == 0), np.array(labels, np.int32), np.array(places, np.int64), list(classes)
        )

    def name(self, index: int) -> str:
        index = range(len(self.ends))[index]
        start = self.ends[index - 1] + 1 if index else 0
        return self.text[start : self.ends[index]].tobytes().decode(errors="surrogateescape")

    def encoded_names(self) -> Iterator[bytes]:
        """Yields all names as bytes. It splits thousands at a time, which is much faster than calling `name`."""
        bounds = [-1, *self.ends[_NAMES_AT_ONCE - 1 : -1 : _NAMES_AT_ONCE], self.ends[-1]]
        for before, end in pairwise(bounds):
            yield from self.text[before + 1 : end].tobytes().split(b"\0")

    def to_bytes(self, notes: object = None) -> bytes:
        arrays = {"text": self.text, "ends": self.ends, "labels": self.labels, "places": self.places}
        return save(arrays, {"classes": json.dumps(self.classes), "notes": json.dumps(notes)})

    @classmethod
    def read(cls, file: Path) -> tuple[Self, object]:
        """Returns the listing in `file`, and the notes that were stored with it."""
        with safe_open(file, "numpy") as stored:
            arrays = {key: stored.get_tensor(key) for key in ("text", "ends", "labels", "places")}
            metadata = stored.metadata()
        return cls(**arrays, classes=json.loads(metadata["classes"])), json.loads(metadata["notes"])


def is_stray(name: str) -> bool:
    """Whether an editor, an archiver or a file server left this file or folder behind."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def files_below(root: Path, endings: tuple[str, ...]) -> list[Path]:
    """Returns the files below `root` with one of `endings`, sorted. Stray files and links to folders are skipped."""
    if not root.exists():
        raise UserError(f"{root} does not exist.")
    found = [root] if root.is_file() and root.name.lower().endswith(endings) else []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = filterfalse(is_stray, subfolders)
        found += [Path(folder, name) for name in filterfalse(is_stray, names) if name.lower().endswith(endings)]
    return sorted(filter(os.path.isfile, found), key=lambda path: path.parts)


def index_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "dstrain" / "index"


def cached_listing(key: Sequence[object], scan: Callable[[], tuple[Listing, list[str]]]) -> Listing:
    """Returns the listing from the user's cache, or calls `scan` and caches its result.

    `scan` also returns the paths to watch. The cached listing is used while none of them has changed.
    """
    file = index_folder() / f"{digest(ascii([INDEX_VERSION, *map(str, key)]).encode())}.safetensors"
    with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError):
        listing, stamps = Listing.read(file)
        if isinstance(stamps, dict) and stamps == _stamps(stamps):
            return listing
    settled = (time.time() - SETTLE_SECONDS) * 1e9
    listing, watched = scan()
    with suppress(OSError):  # a read-only home only costs the next start a scan
        stamps = _stamps(watched)
        if all(modified < settled for _, modified, _ in stamps.values()):
            _replace(file, listing.to_bytes(stamps))
    return listing


def _stamps(paths: Iterable[str]) -> dict[str, list[int]]:
    return {path: [(stat := os.stat(path)).st_size, stat.st_mtime_ns, stat.st_ctime_ns] for path in paths}


def _replace(file: Path, content: bytes) -> None:
    """Writes `file` atomically, since several ranks may write it at once."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, file.name)
        draft.write_bytes(content)
        draft.replace(file)

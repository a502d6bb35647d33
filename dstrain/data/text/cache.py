"""A disk cache of arrays that are computed once per machine, and then memory-mapped by every rank and run."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from xxhash import xxh3_64

from dstrain.data.hashing import digest
from dstrain.errors import UserError

VERSION = 2
_NOTES = "notes.json"
_UNREADABLE = (OSError, ValueError, KeyError)

Append = Callable[[str, Any], None]


@dataclass(frozen=True)
class CacheEntry:
    arrays: dict[str, np.ndarray]
    notes: dict[str, Any]
    digest: str
    """A hash of the arrays' content, which is the same on every machine."""


def cached(root: Path, key: object, dtypes: Mapping[str, str], fill: Callable[[Append], dict[str, Any]]) -> CacheEntry:
    """Returns the entry for `key`. If there is none, `fill` appends to its arrays and returns its notes."""
    folder = root / digest(json.dumps([VERSION, key]).encode())
    with suppress(*_UNREADABLE):
        return _read(folder, dtypes)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            with suppress(*_UNREADABLE):  # another rank may have written it meanwhile
                return _read(folder, dtypes)
            _write(folder, dtypes, fill)
    except OSError as error:
        raise UserError(f"cannot write tokens to {root}: {error.strerror}. Choose another params.cache_dir.") from None
    return _read(folder, dtypes)


def _read(folder: Path, dtypes: Mapping[str, str]) -> CacheEntry:
    stored = json.loads((folder / _NOTES).read_text())
    arrays = {
        name: np.asarray(np.memmap(folder / name, dtypes[name], "r", shape=size) if size else np.empty(0, dtypes[name]))
        for name, size in stored["sizes"].items()
    }
    return CacheEntry(arrays, stored["notes"], stored["digest"])


def _write(folder: Path, dtypes: Mapping[str, str], fill: Callable[[Append], dict[str, Any]]) -> None:
    draft = folder.with_suffix(".partial")
    for left_over in (draft, folder):
        shutil.rmtree(left_over, ignore_errors=True)
    draft.mkdir()
    sizes, content = dict.fromkeys(dtypes, 0), {name: xxh3_64() for name in dtypes}
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        files = {name: stack.enter_context((draft / name).open("wb")) for name in [*dtypes, _NOTES]}

        def append(name: str, values: Any) -> None:
            array = np.asarray(values, dtypes[name])
            files[name].write(data := array.tobytes())
            content[name].update(data)
            sizes[name] += array.size

        notes = fill(append)
        whole = digest(b"".join(each.digest() for each in content.values()))
        files[_NOTES].write(json.dumps({"sizes": sizes, "notes": notes, "digest": whole}).encode())
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
        draft.rename(folder)

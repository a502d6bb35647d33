"""Detects that files were replaced under the same names. It takes seconds even for a million files."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dstrain.data.hashing import digest

CONTENTS = "contents"
"""The key in a fingerprint for `contents_digest`."""
FILES_READ = 8192
BYTES_READ = 2**27
_THREADS = 8  # hides the latency of network file systems

Place = tuple[str, int, int | None]
"""Where a sample's bytes are: the file, the offset in it, and their length, or None for the whole file."""


def file_sizes(files: Iterable[str] | Iterable[bytes]) -> np.ndarray:
    """Returns each file's size in bytes, or -1 if the file is missing."""

    def size(file: str | bytes) -> int:
        try:
            return os.stat(file).st_size
        except OSError:
            return -1

    return np.fromiter(map(size, files), "<i8")


def contents_digest(sizes: np.ndarray, place: Callable[[int], Place]) -> str:
    """Hashes every sample's size, and the bytes of samples that are spread evenly over the data set.

    A small data set is read whole. Modification times are left out, so that a copy of the data has the same hash.
    """
    picks = range(0, len(sizes), (len(sizes) - 1) // FILES_READ + 1) if len(sizes) else range(0)
    share = BYTES_READ // max(len(picks), 1)

    def read(index: int) -> str:
        (file, offset, _), size = place(index), max(int(sizes[index]), 0)
        spans = (
            [(0, size)] if size <= share else [(size // 2 - share // 4, share // 2), (size - share // 2, share // 2)]
        )
        try:
            with open(file, "rb", buffering=0) as stream:
                return digest(b"".join(os.pread(stream.fileno(), length, offset + start) for start, length in spans))
        except OSError:  # the loader reports it when it reads this sample
            return "unreadable"

    with ThreadPoolExecutor(_THREADS) as pool:
        parts = pool.map(lambda first: "".join(map(read, picks[first::_THREADS])), range(_THREADS))
        return digest(sizes.astype("<i8").tobytes() + "".join(parts).encode())


def digest_of_files(files: Iterable[str | os.PathLike[str]]) -> str:
    names = [os.fspath(file) for file in files]
    return contents_digest(file_sizes(names), lambda index: (names[index], 0, None))

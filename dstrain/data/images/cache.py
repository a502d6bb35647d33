"""Decoded images, kept in memory that a rank shares with its workers."""

import fcntl
import math
import mmap
import os
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

MEMORY_SHARE = 0.2
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def cache_budget(local_ranks: int) -> int:
    """Returns the number of bytes that one data set may cache on one rank."""
    limits = [psutil.virtual_memory().available]
    for file in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    if megabytes := os.environ.get("SLURM_MEM_PER_NODE", "").lstrip("0"):
        limits.append(int(megabytes) * 2**20)
    return int(min(limits) * MEMORY_SHARE / local_ranks)


def pixels_at(buffer: mmap.mmap, offset: int, shape: list[int]) -> np.ndarray:
    return np.frombuffer(buffer, np.uint8, math.prod(shape), offset).reshape(shape)


class PixelCache:
    """A cache of uint8 images that fills until `capacity` bytes are used. Make it before the workers are forked."""

    def __init__(self, count: int, capacity: int) -> None:
        self._pixels = mmap.mmap(-1, max(capacity, 1))  # takes memory only as it is written
        table = np.frombuffer(mmap.mmap(-1, 8 * (1 + 4 * count)), np.int64)
        self._used, self._entries = table[:1], table[1:].reshape(count, 4)  # offset, height, width, channels
        # A file lock, because the kernel frees it if its holder is killed.
        self._lock = os.memfd_create("dstrain-cache-lock")
        weakref.finalize(self, os.close, self._lock)

    def get(self, index: int) -> np.ndarray | None:
        fcntl.lockf(self._lock, fcntl.LOCK_SH)
        offset, *shape = self._entries[index].tolist()
        fcntl.lockf(self._lock, fcntl.LOCK_UN)
        return pixels_at(self._pixels, offset, shape) if shape[0] else None

    def put(self, index: int, image: np.ndarray) -> None:
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        try:
            offset = int(self._used[0])
            if not self._entries[index, 1] and offset + image.size <= len(self._pixels):
                self._used[0] += image.size
                pixels_at(self._pixels, offset, list(image.shape))[:] = image
                self._entries[index] = (offset, *image.shape)
        finally:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)

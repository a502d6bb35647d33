"""XXH3 hashes, used to detect changed data and to turn counters into random numbers."""

import numpy as np
from xxhash import xxh3_64_hexdigest

_SECRET = np.uint64(0xC73AB174C5ECD5A2)
_MULTIPLIER = np.uint64(0x9FB21C651E98DF25)


def digest(data: bytes | np.ndarray) -> str:
    return xxh3_64_hexdigest(data)  # type: ignore[arg-type]


def hash_counters(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """XXH3 of each counter's eight little-endian bytes, with its key as the seed. All arrays are uint64."""
    seeds = keys ^ (keys.astype(np.uint32).byteswap().astype(np.uint64) << 32)
    mixed = _rotated(counters, 32) ^ (_SECRET - seeds)
    mixed = (mixed ^ _rotated(mixed, 49) ^ _rotated(mixed, 24)) * _MULTIPLIER
    mixed = (mixed ^ ((mixed >> 35) + 8)) * _MULTIPLIER
    return mixed ^ (mixed >> 28)


def _rotated(words: np.ndarray, bits: int) -> np.ndarray:
    return (words << bits) | (words >> (64 - bits))

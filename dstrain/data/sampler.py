"""Random numbers and the order of samples, as pure functions of seed, epoch and position."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
from xxhash import xxh3_64_intdigest

from dstrain.data.hashing import hash_counters

SHUFFLE_ROUNDS = 8
LONGEST_TABLE = 2**16


class SampleRng:
    """A counter-based random generator: its n-th number is a hash of n and of the `words` that seed it.

    It is cheap enough to make one per sample, and its numbers do not change with library versions.
    """

    __slots__ = ("count", "key")

    def __init__(self, *words: int | str) -> None:
        self.key = xxh3_64_intdigest(" ".join(map(str, words)).encode())
        self.count = 0

    def below(self, limit: int) -> int:
        self.count += 1
        return xxh3_64_intdigest(self.count.to_bytes(8, "little"), self.key) * limit >> 64

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * self.below(2**53) / 2**53

    def chance(self, probability: float) -> bool:
        return probability > 0 and self.uniform() < probability

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def normal(self, mean: float, std: float) -> float:
        radius = math.sqrt(-2 * math.log(1 - self.uniform()))
        return mean + std * radius * math.cos(self.uniform(0, math.tau))


def shuffled(positions: Sequence[int] | np.ndarray, count: int, seed: int, epoch: int) -> list[int]:
    """Returns the sample indices at `positions` of this epoch's permutation of `count` samples.

    A Feistel network computes any position directly, so the permutation is never held in memory.
    """
    side = max(math.isqrt(count - 1) + 1, 4)
    indices, todo = np.array(positions, np.uint64), np.arange(len(positions))
    while len(todo):
        left, right = np.divmod(indices[todo], side)
        for scramble in _rounds(side, seed, epoch):
            left, right = right, (left + scramble(right)) % side
        indices[todo] = left * side + right
        todo = todo[indices[todo] >= count]  # the network permutes side² numbers; those past the end go round again
    return indices.tolist()


@lru_cache(maxsize=8)
def _rounds(side: int, seed: int, epoch: int) -> list[Callable[[np.ndarray], np.ndarray]]:
    """Returns the Feistel round functions on the numbers below `side`, as lookup tables if those are small."""

    def scramble(key: int, numbers: np.ndarray) -> np.ndarray:
        return hash_counters(np.array([key], np.uint64), numbers) % side

    rng = SampleRng("order", seed, epoch)
    keys = [rng.below(2**64) for _ in range(SHUFFLE_ROUNDS)]
    if side > LONGEST_TABLE:
        return [partial(scramble, key) for key in keys]
    return [scramble(key, np.arange(side, dtype=np.uint64)).__getitem__ for key in keys]


class Sampler:
    """Maps each position of each epoch to a sample's index.

    An epoch has `length` positions, a whole number of batches, so some of the `count` samples may be left out. Each
    epoch leaves out different ones. If there are more positions than samples, the epoch's first samples repeat.
    """

    def __init__(self, count: int, length: int, seed: int, shuffle: bool) -> None:
        self._count, self._length, self._seed, self._shuffle = count, length, seed, shuffle

    def indices(self, epoch: int, positions: range, order: np.ndarray | None = None) -> list[int]:
        """Returns the sample indices at `positions`. `order` is the task's own order for this epoch, if it has one."""
        places = np.arange(positions.start, positions.stop)
        if order is not None:
            return np.asarray(order)[self._places_in_order(epoch, places, len(order))].tolist()
        if not self._shuffle:  # each epoch starts where the last one ended
            return ((epoch * self._length + places) % self._count).tolist()
        return shuffled(places % self._count, self._count, self._seed, epoch)

    def _places_in_order(self, epoch: int, places: np.ndarray, total: int) -> np.ndarray:
        """Maps positions into a task's order. The order is kept, and each epoch skips a different stretch of it."""
        if total <= self._length:
            return places % total
        first = epoch * self._length % total
        wrapped = max(first + self._length - total, 0)
        return np.where(places < wrapped, places, first + places - wrapped)

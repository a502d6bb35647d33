"""Random numbers and the order of samples, as pure functions of seed, epoch and position."""

import math

from xxhash import xxh3_64_intdigest

SHUFFLE_ROUNDS = 8


def _hash(key: int, counter: int) -> int:
    return xxh3_64_intdigest(counter.to_bytes(8, "little"), key)


class Draws:
    """A counter-based generator: draw number n is a hash of n and of the words that name the generator.

    It costs next to nothing to make one per sample, and its numbers do not change with library versions.
    """

    __slots__ = ("_count", "_key")

    def __init__(self, *words: int | str) -> None:
        self._key = xxh3_64_intdigest(" ".join(map(str, words)).encode())
        self._count = 0

    def below(self, limit: int) -> int:
        self._count += 1
        return _hash(self._key, self._count) * limit >> 64

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * self.below(2**53) / 2**53

    def chance(self, probability: float) -> bool:
        return probability > 0 and self.uniform() < probability

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def normal(self, mean: float, std: float) -> float:
        radius = math.sqrt(-2 * math.log(1 - self.uniform()))
        return mean + std * radius * math.cos(self.uniform(0, math.tau))


def shuffled(positions: range, count: int, seed: int, epoch: int) -> list[int]:
    """The samples at `positions` of this epoch's permutation of `count` samples.

    A Feistel network gives any position directly, so no table is built or held however large the set is.
    """
    side = max(math.isqrt(count - 1) + 1, 4)
    draws = Draws("order", seed, epoch)
    keys = [draws.below(2**64) for _ in range(SHUFFLE_ROUNDS)]

    def permute(index: int) -> int:
        while True:
            left, right = divmod(index, side)
            for key in keys:
                left, right = right, (left + _hash(key, right)) % side
            index = left * side + right
            if index < count:  # the network permutes side² numbers; those past the end are sent round again
                return index

    return [permute(position) for position in positions]

"""The data set that a language model reads: rows of equal length, mapped from the cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dstrain.data.sampler import SampleRng
from dstrain.data.source import Source
from dstrain.data.text.cache import CacheEntry
from dstrain.kernels.head_loss import IGNORED

_LEAST_PADDED = 1024


class Rows(NamedTuple):
    """A batch of packed rows. The padding at the end of a row counts as a document without targets."""

    tokens: Tensor
    positions: Tensor
    targets: Tensor
    """The token that follows each one, or IGNORED."""
    bounds: Tensor
    """The start of each document in the flattened batch, and the end of the last one."""
    chosen: Tensor
    """The positions in the flattened batch that have a target."""
    filled: Tensor
    """False for padding."""

    @property
    def learned(self) -> int:
        """The number of targets."""
        return len(self.chosen)


def rows_of(rows: Sequence[Sequence[np.ndarray]], length: int) -> Rows:
    """Builds a batch from rows of stored documents. A document of n tokens takes n - 1 positions."""
    tokens, positions = np.zeros((2, len(rows), length), np.int64)
    targets = np.full_like(tokens, IGNORED)
    filled = np.zeros(tokens.shape, bool)
    for row, documents in enumerate(rows):
        start = 0
        for stored in documents:
            place = slice(start, start := start + len(stored) - 1)
            tokens[row, place] = np.maximum(stored, ~stored)[:-1]
            targets[row, place] = np.where(stored < 0, IGNORED, stored)[1:]
            positions[row, place] = np.arange(len(stored) - 1)
        filled[row, :start] = True
        positions[row, start:] = np.arange(length - start)
    bounds = np.append(np.flatnonzero(positions == 0), positions.size).astype(np.int32)
    arrays = (tokens, positions, targets, bounds, np.flatnonzero(targets != IGNORED), filled)
    return Rows._make(torch.tensor(array, device="cpu") for array in arrays)


class PackedText(Source):
    """The rows of a tokenised and packed text, as a data set."""

    in_memory = True

    def __init__(self, corpus: CacheEntry, packing: CacheEntry, length: int, is_packed: bool = True) -> None:
        self.length, self.notes, self._is_packed = length, corpus.notes | packing.notes, is_packed
        self._tokens, self._pieces = corpus.arrays["tokens"], packing.arrays["pieces"].reshape(-1, 2)
        self._rows = packing.arrays["rows"]
        self._digests = {"tokens": corpus.digest, "packing": packing.digest}

    def __len__(self) -> int:
        return len(self._rows) - 1

    def documents(self, row: int) -> list[np.ndarray]:
        pieces = self._pieces[self._rows[row] : self._rows[row + 1]].tolist()
        return [self._tokens[start : start + size + 1] for start, size in pieces]

    def sample(self, index: int, rng: SampleRng, side: int | None = None) -> list[np.ndarray]:
        return self.documents(index)

    def stack(self, samples: list[list[np.ndarray]]) -> Rows:
        if self._is_packed:
            return rows_of(samples, self.length)
        # One long chat must not pad every batch to its size. Powers of two keep the shapes few, for the compiler.
        longest = max(len(document) - 1 for (document,) in samples)
        return rows_of(samples, min(self.length, max(_LEAST_PADDED, 1 << (longest - 1).bit_length())))

    def name(self, index: int) -> str:
        return f"row {index}"

    def fingerprint(self) -> dict[str, str | int]:
        return {"samples": len(self), **self._digests}

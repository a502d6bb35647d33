"""Cutting documents into pieces, and fitting the pieces into rows. The result depends on the data alone."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

# Pieces are fitted among this many neighbours, which wastes next to nothing and bounds the memory.
WINDOW = 2**14


class Piece(NamedTuple):
    """A stretch of a document: `size` input tokens from `start` on. The targets are the same stretch shifted by one."""

    start: int
    size: int


def cut(documents: np.ndarray, length: int, within: range, tally: Counter[str]) -> Iterator[Piece]:
    """Cuts the documents in the token range `within` into pieces of at most `length` tokens.

    Each row of `documents` is a start, a stop and the prompt's length. A long text continues in the next piece. A long
    chat is truncated, since its rest would lack the prompt. Text is cut at the end of `within`, so that a training part
    never overlaps a validation part.
    """
    for window in range(0, len(documents), WINDOW):
        for start, stop, prompt in documents[window : window + WINDOW].tolist():
            if not prompt:
                end = min(stop - 1, within.stop)
                for first in range(max(start, within.start), end, length):
                    yield Piece(first, min(length, end - first))
            elif start in within and start < stop - 1:
                if stop - 1 - start > length:
                    tally["dropped" if prompt > length else "truncated"] += 1
                    tally["lost_tokens"] += stop - 1 - start - (0 if prompt > length else length)
                if prompt <= length:
                    yield Piece(start, min(length, stop - 1 - start))


def pack(pieces: Iterable[Piece], length: int) -> Iterator[list[Piece]]:
    """Packs pieces into rows by best-fit decreasing: each goes into the fullest row that has room for it."""
    pieces = iter(pieces)
    while window := list(islice(pieces, WINDOW)):
        rows: list[list[Piece]] = []
        rooms: list[tuple[int, int]] = []
        for piece in sorted(window, key=lambda piece: -piece.size):
            if (place := bisect_left(rooms, (piece.size, 0))) < len(rooms):
                room, row = rooms.pop(place)
            else:
                room, row = length, len(rows)
                rows.append([])
            rows[row].append(piece)
            if room > piece.size:
                insort(rooms, (room - piece.size, row))
        yield from sorted(rows, key=min)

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
    """The inputs are `size` tokens from `start` on. Their targets lie one further."""

    start: int
    size: int


def cut(documents: np.ndarray, length: int, within: range, tally: Counter[str]) -> Iterator[Piece]:
    """The pieces `within` these tokens. A row of `documents` is a start, a stop and a prompt's size.

    A long text goes on in the next piece. A long chat does not, since its rest would lack the prompt. Text ends
    where `within` does, so that no part learns what another is judged on.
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
    """Best fit, longest first: each piece goes into the fullest row that has room for it."""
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

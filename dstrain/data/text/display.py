"""Decodes stored tokens for display, marking the spans that the loss covers."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dstrain.data.text.encoding import to_store
from dstrain.data.text.records import Text
from dstrain.data.text.sources import TextSource

LEGEND = "what is learned stands in ⟦brackets⟧"


class Part(NamedTuple):
    text: str
    is_learned: bool


class Shown(NamedTuple):
    """One record's documents, for display."""

    documents: list[list[Part]]
    lost_tokens: int
    """The number of tokens that are cut off because they do not fit in a row."""


def parts_of(stored: np.ndarray, tokenizer: Any) -> list[Part]:
    """Decodes a document into alternating unlearned and learned parts. Its first token is never learned."""
    tokens, learned = np.maximum(stored, ~stored), stored >= 0
    learned[:1] = False
    cuts = np.flatnonzero(np.diff(learned)) + 1
    # Decoded alone, a part could lose its leading space.
    anchor = tokenizer("a", add_special_tokens=False).input_ids

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    runs = [run.tolist() for run in np.split(tokens, cuts)]
    texts = [decode(runs[0]), *(decode(anchor + run)[len(decode(anchor)) :] for run in runs[1:])]
    return [Part(text, number % 2 == 1) for number, text in enumerate(texts)]


def bracketed(parts: list[Part], most: float = math.inf) -> str:
    """Formats `parts` on one line, with learned text in brackets. It is shortened to about `most` characters."""
    if len(parts) > 8 and most < math.inf:
        parts = [*parts[:4], Part(" … ", False), *parts[-4:]]
    texts = [
        part.text if len(part.text) <= most / len(parts) else _shortened(part.text, most / len(parts)) for part in parts
    ]
    return repr("".join(f"⟦{text}⟧" if part.is_learned else text for text, part in zip(texts, parts, strict=True)))


def show_records(source: TextSource, tokenizer: Any, length: float) -> Iterator[Shown]:
    """Yields the records of the source's `part` in file order, with chats cut at `length` tokens."""
    used = source.used_tokens(source.tokenise(tokenizer)) if tuple(source.part) != (0, 1) else range(2**63 - 1)
    position, blocks = 0, list[np.ndarray]()
    for record, documents in source.encoder(tokenizer).encode(source.records()):
        stored = [tokens for tokens, _ in to_store(record, documents)]
        start, position = position, position + sum(map(len, stored))
        if isinstance(record, Text):
            blocks.append(documents[0][max(used.start - start, 0) : max(used.stop + 1 - start, 0)])
            if record.ends:
                text, blocks = np.concatenate(blocks), []
                yield from [Shown([parts_of(text, tokenizer)], 0)] if len(text) > 1 else []
        elif start in used:
            end = int(min(length + 1, max(map(len, documents))))
            lost = sum(max(len(tokens) - end, 0) for tokens in stored)
            yield Shown([parts_of(tokens[:end], tokenizer) for tokens in documents], lost)


def _shortened(text: str, size: float) -> str:
    half = int(size / 2)
    return f"{text[:half]} … {text[-half:]}"

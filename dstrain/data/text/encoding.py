"""Tokenises records. A token that the loss ignores, such as a prompt's, is stored as its bitwise complement."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dstrain.data.text.chat import ChatFormat, Document
from dstrain.data.text.messages import Chat
from dstrain.data.text.records import Completion, Record, Text

_BATCH_CHARACTERS = 2**19
_ANCHOR = "a"

Encoded = tuple[Record, list[np.ndarray]]
"""A record with its documents. Only a chat can have more than one."""


class Encoder:
    def __init__(self, tokenizer: Any, add_eos: bool = True, drop_unprinted: bool = False) -> None:
        self._tokenizer, self.chats = tokenizer, ChatFormat(tokenizer, add_eos, drop_unprinted)
        self._anchor = self.ids(_ANCHOR)
        framed = tokenizer(_ANCHOR).input_ids
        at = framed.index(self._anchor[0])
        self._opening, self._closing = framed[:at], framed[at + len(self._anchor) :]
        if add_eos and tokenizer.eos_token_id not in (None, *self._closing):
            self._closing.append(tokenizer.eos_token_id)
        self._opening_text, self._closing_text = map(tokenizer.decode, (self._opening[:1], self._closing[-1:]))

    def encode(self, records: Iterable[Record]) -> Iterator[Encoded]:
        """Yields each record with its tokens. Records are tokenised in batches, which use all cores."""
        batch, size = [], 0
        for record in records:
            batch.append((record, documents := self._render(record)))
            if (size := size + sum(len(text) + 16 for text, _ in documents)) > _BATCH_CHARACTERS:
                yield from self._encode_batch(batch)
                batch, size = [], 0
        yield from self._encode_batch(batch) if batch else []

    def opening(self, text: str) -> list[int]:
        """Returns the special tokens to put before `text`, unless it begins with them already."""
        return [] if text.lstrip().startswith(self._opening_text) else self._opening

    def closing(self, text: str) -> list[int]:
        """Returns the special tokens to put after `text`, unless it ends with them already."""
        return [] if text.rstrip().endswith(self._closing_text) else self._closing

    def _render(self, record: Record) -> list[Document]:
        if isinstance(record, Chat):
            return self.chats.documents(record)
        if isinstance(record, Completion):
            text = record.prompt + record.completion
            return [Document(text, [(len(record.prompt), len(text))] if record.is_learned else [])]
        # Some tokenizers put a space before any text, which a block from the middle of a document must not get.
        return [Document(record.text if record.begins else _ANCHOR + record.text, [])]

    def _encode_batch(self, batch: list[tuple[Record, list[Document]]]) -> Iterator[Encoded]:
        texts = [text for _, documents in batch for text, _ in documents]
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        encodings = iter(encoded.encodings)
        for record, documents in batch:
            yield record, [self._stored(record, document, next(encodings)) for document in documents]

    def _stored(self, record: Record, document: Document, encoding: Any) -> np.ndarray:
        if isinstance(record, Text):
            return np.array(self._of_text(record, encoding.ids), np.int32)
        ids = ~np.array(encoding.ids, np.int32)
        begins, ends = np.array(encoding.offsets).reshape(-1, 2).T
        learned = np.zeros(len(ids), bool)
        for start, stop in document.learned:
            learned |= (np.maximum(ends, begins + 1) > start) & (begins < stop)
        ids[learned] = ~ids[learned]
        if isinstance(record, Chat):
            return ids
        closing = [token if record.is_learned else ~token for token in self.closing(record.completion)]
        return np.array([*(~token for token in self.opening(document.text)), *ids, *closing], np.int32)

    def _of_text(self, block: Text, ids: list[int]) -> list[int]:
        if block.begins:
            ids = self.opening(block.text) + ids
        elif ids[: len(self._anchor)] == self._anchor:
            ids = ids[len(self._anchor) :]
        else:
            ids = self.ids(block.text)
        return ids + self.closing(block.text) if block.ends else ids

    def ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def to_store(record: Record, documents: list[np.ndarray]) -> list[tuple[np.ndarray, int]]:
    """Cuts each document after its last learned token, and pairs it with its prompt's length (0 for plain text)."""
    if isinstance(record, Text):
        return [(tokens, 0) for tokens in documents]
    learned = ((tokens, np.flatnonzero(tokens[1:] >= 0) + 1) for tokens in documents)
    return [(tokens[: places[-1] + 1], int(places[0])) for tokens, places in learned if len(places)]

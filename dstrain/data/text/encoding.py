"""From records to tokens. A token that is read but not learned, such as a prompt's, is stored as its complement."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dstrain.data.text.chat import ChatFormat
from dstrain.data.text.records import Chat, Completion, Record, Text

_BATCH_CHARACTERS = 2**19
_ANCHOR = "a"

Spans = Sequence[tuple[int, int]]


class Encoder:
    def __init__(self, tokenizer: Any, add_eos: bool) -> None:
        self._tokenizer, self._chats = tokenizer, ChatFormat(tokenizer)
        self._anchor = self._ids(_ANCHOR)
        framed = tokenizer(_ANCHOR).input_ids
        at = framed.index(self._anchor[0])
        self._opening, self._closing = framed[:at], framed[at + len(self._anchor) :]
        if add_eos and tokenizer.eos_token_id not in (None, *self._closing):
            self._closing.append(tokenizer.eos_token_id)

    def encode(self, records: Iterable[Record]) -> Iterator[tuple[Record, np.ndarray]]:
        """Records go to the tokenizer in batches, which it spreads over all cores."""
        batch, size = [], 0
        for record in records:
            batch.append((record, *self._render(record)))
            if (size := size + len(batch[-1][1]) + 16) > _BATCH_CHARACTERS:
                yield from self._encode_batch(batch)
                batch, size = [], 0
        yield from self._encode_batch(batch) if batch else []

    def _render(self, record: Record) -> tuple[str, Spans]:
        if isinstance(record, Chat):
            return self._chats.render(record)
        if isinstance(record, Completion):
            text = record.prompt + record.completion
            return text, [(len(record.prompt), len(text))]
        # Some tokenizers put a space before any text, which a block from amid a document must not get.
        return record.text if record.begins else _ANCHOR + record.text, []

    def _encode_batch(self, batch: list[tuple[Record, str, Spans]]) -> Iterator[tuple[Record, np.ndarray]]:
        texts = [text for _, text, _ in batch]
        encodings = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        for (record, _, spans), encoding in zip(batch, encodings.encodings, strict=True):
            if isinstance(record, Text):
                yield record, np.array(self._of_text(record, encoding.ids), np.int32)
                continue
            ids = np.array(encoding.ids, np.int32)
            begins, ends = np.array(encoding.offsets).reshape(-1, 2).T
            learned = np.zeros(len(ids), bool)
            for start, stop in spans:
                learned |= (np.maximum(ends, begins + 1) > start) & (begins < stop)
            ids = np.where(learned, ids, ~ids)
            if isinstance(record, Completion):
                ids = np.array([*(~token for token in self._opening), *ids, *self._closing], np.int32)
            yield record, ids

    def _of_text(self, block: Text, ids: list[int]) -> list[int]:
        if block.begins:
            ids = self._opening + ids
        elif ids[: len(self._anchor)] == self._anchor:
            ids = ids[len(self._anchor) :]
        else:
            ids = self._ids(block.text)
        return ids + self._closing if block.ends else ids

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

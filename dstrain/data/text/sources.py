"""Text data sets. A source reads no file until the task, which has the tokenizer, asks for its rows."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dstrain.config.schema import Count, Fraction, Patterns
from dstrain.data.hashing import digest
from dstrain.data.listing import index_folder
from dstrain.data.text.cache import Append, CacheEntry, cached
from dstrain.data.text.encoding import Encoder, to_store
from dstrain.data.text.files import find_files
from dstrain.data.text.packing import cut, pack
from dstrain.data.text.records import Record, Text, blocks, read_records
from dstrain.data.text.rows import PackedText
from dstrain.errors import UserError

_LENGTH_STEP = 128

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class TextSource:
    """Base class of text data sets. A subclass defines `records` and `stamp`."""

    length: Count | None = None
    """The number of tokens in a row. By default a row holds the longest chat, as far as the model allows."""
    min_length: Count = 1024
    """A lower bound on the default length."""
    part: tuple[Fraction, Fraction] = (0.0, 1.0)
    """The start and end of the stretch that is used, as shares, so that one file can serve training and validation."""
    add_eos: bool = True
    """Whether each document and reply is made to end in a stop token."""
    drop_unprinted: bool = False
    """Whether a chat may lose what its template does not print, such as reasoning."""
    cache_dir: Path | None = None
    """Where the tokens are cached. By default `dstrain/text` in the user's cache folder."""

    def __post_init__(self) -> None:
        if self.part[0] >= self.part[1]:
            raise UserError(f"params.part should be a start and a later end, but is {list(self.part)}.")

    def records(self) -> Iterator[Record]:
        """Yields the texts, completions and chats in a fixed order."""
        raise NotImplementedError

    def stamp(self) -> object:
        """Returns a JSON value that changes whenever the records do. It is part of the cache key."""
        raise NotImplementedError

    def encoder(self, tokenizer: Any) -> Encoder:
        return Encoder(tokenizer, self.add_eos, self.drop_unprinted)

    def tokenise(self, tokenizer: Any) -> CacheEntry:
        """Returns all records as tokens, from the cache if they are there."""
        key = [self.stamp(), _describe(tokenizer), self.add_eos, self.drop_unprinted]
        return cached(self._root(), key, {"tokens": "<i4", "documents": "<i8"}, partial(self._tokenise, tokenizer))

    def fitting_length(self, corpus: CacheEntry) -> int:
        """Returns the default row length, before the model's own limit is applied."""
        longest: int = corpus.notes["longest_chat"]
        return self.min_length if longest <= self.min_length else -(-longest // _LENGTH_STEP) * _LENGTH_STEP

    def used_tokens(self, corpus: CacheEntry) -> range:
        return range(*(round(share * len(corpus.arrays["tokens"])) for share in self.part))

    def pack(self, corpus: CacheEntry, length: int, packing: bool) -> PackedText:
        """Arranges the tokens in rows of `length`. Without `packing`, each row holds one document."""
        key = [corpus.digest, length, self.part, packing]
        fill = partial(self._pack, corpus, length, packing)
        text = PackedText(corpus, cached(self._root(), key, {"pieces": "<i8", "rows": "<i8"}, fill), length, packing)
        if len(text):
            return text
        if "dropped" in text.notes:
            raise UserError(f"the text has no reply within {length} tokens.")
        if corpus.notes["documents"]:
            raise UserError("the text is too short for params.part.")
        raise UserError(f"the text {'has no record that is to be learned' if text.notes['skipped'] else 'is empty'}.")

    def rows(self, tokenizer: Any, length: int, packing: bool) -> PackedText:
        return self.pack(self.tokenise(tokenizer), length, packing)

    def _root(self) -> Path:
        return self.cache_dir.expanduser() if self.cache_dir else index_folder().parent / "text"

    def _tokenise(self, tokenizer: Any, append: Append) -> dict[str, Any]:
        log.info(f"Tokenising the text into {self._root()}, where later runs will find it.")
        encoder = self.encoder(tokenizer)
        start = stop = documents = skipped = highest = longest = 0
        for record, encoded in encoder.encode(self.records()):
            skipped += not (stored := to_store(record, encoded))
            for tokens, prompt in stored:
                append("tokens", tokens)
                stop, highest = stop + len(tokens), int(np.maximum(tokens, ~tokens).max(initial=highest))
                longest = max(longest, len(tokens) - 1 if prompt else 0)
                if not isinstance(record, Text) or record.ends:
                    append("documents", [start, stop, prompt])
                    start, documents = stop, documents + 1
        notes = {"documents": documents, "skipped": skipped, "highest_token": highest, "longest_chat": longest}
        return notes | encoder.chats.tally | {"stops": list(encoder.chats.stops)}

    def _pack(self, corpus: CacheEntry, length: int, packing: bool, append: Append) -> dict[str, Any]:
        tally = Counter[str]()
        pieces = cut(corpus.arrays["documents"].reshape(-1, 3), length, self.used_tokens(corpus), tally)
        append("rows", 0)
        for row in pack(pieces, length) if packing else ([piece] for piece in pieces):
            tally.update(pieces=len(row), tokens=sum(piece.size for piece in row))
            append("pieces", row)
            append("rows", tally["pieces"])
        return dict(tally)


@dataclass(kw_only=True)
class TextFiles(TextSource):
    """Plain text or JSON Lines files, which may be compressed."""

    files: Patterns
    """Files, folders or shell-style patterns."""
    document: Literal["file", "paragraph", "line"] = "file"
    """What one document is in a plain text file."""
    field: str = "text"
    """The key of the text in JSON Lines."""

    def records(self) -> Iterator[Record]:
        for file in find_files(self.files):
            yield from read_records(file, self.document, self.field)

    def stamp(self) -> object:
        stats = ((str(file), file.stat()) for file in find_files(self.files))
        return [self.document, self.field, *((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats)]


@dataclass(kw_only=True)
class PythonManual(TextSource):
    """The language reference that Python's `help` shows: half a megabyte of English that needs no download."""

    def records(self) -> Iterator[Record]:
        from pydoc_data.topics import topics

        for topic in dict.fromkeys(topics.values()):
            yield from blocks([topic])

    def stamp(self) -> object:
        return digest(repr(list(self.records())).encode())


def _describe(tokenizer: Any) -> str:
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}  # set by each call
    return digest(json.dumps([rules, tokenizer.chat_template, tokenizer.special_tokens_map]).encode())

"""Where text comes from. A source touches no file until the task, which has the tokenizer, asks for its rows."""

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
from dstrain.data.text.cache import Append, Entry, cached
from dstrain.data.text.encoding import Encoder
from dstrain.data.text.packing import cut, pack
from dstrain.data.text.records import Record, Text, blocks, find_files, read_records
from dstrain.data.text.rows import PackedText
from dstrain.errors import UserError

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class TextSource:
    """A source defines `records` and `stamp`."""

    length: Count | None = None
    """Tokens in a row."""
    part: tuple[Fraction, Fraction] = (0.0, 1.0)
    """The stretch of the text that is used, so that one file can serve training and validation."""
    add_eos: bool = True
    cache_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.part[0] >= self.part[1]:
            raise UserError(f"params.part should be a start and a later end, but is {list(self.part)}.")

    def records(self) -> Iterator[Record]:
        raise NotImplementedError

    def stamp(self) -> object:
        """JSON that changes whenever the records do."""
        raise NotImplementedError

    def rows(self, tokenizer: Any, length: int, packing: bool) -> PackedText:
        """Without `packing`, each row holds one document."""
        root = self.cache_dir.expanduser() if self.cache_dir else index_folder().parent / "text"
        key = [self.stamp(), _describe(tokenizer), self.add_eos]
        corpus = cached(root, key, {"tokens": "<i4", "documents": "<i8"}, partial(self._tokenise, tokenizer, root))
        key = [corpus.digest, length, self.part, packing]
        layout = cached(root, key, {"pieces": "<i8", "rows": "<i8"}, partial(self._pack, corpus, length, packing))
        text = PackedText(corpus, layout, length)
        if cut_short := {key: text.notes[key] for key in ("truncated", "dropped") if key in text.notes}:
            log.warning(
                f"Of the chats longer than {length} tokens, {cut_short.get('truncated', 0):,} lose their end, and "
                f"{cut_short.get('dropped', 0):,} are left out since no reply begins by then. Raise params.length."
            )
        if not len(text):
            cause = "is too short for params.part" if corpus.notes["documents"] else "is empty"
            raise UserError(f"the text {f'has no reply within {length} tokens' if cut_short else cause}.")
        return text

    def _tokenise(self, tokenizer: Any, root: Path, append: Append) -> dict[str, Any]:
        log.info(f"Tokenising the text into {root}, where later runs will find it.")
        start = stop = documents = highest = 0
        for record, tokens in Encoder(tokenizer, self.add_eos).encode(self.records()):
            prompt = 0
            if not isinstance(record, Text):
                if not len(learned := np.flatnonzero(tokens[1:] >= 0) + 1):
                    continue
                tokens, prompt = tokens[: learned[-1] + 1], learned[0]
            append("tokens", tokens)
            stop, highest = stop + len(tokens), int(np.maximum(tokens, ~tokens).max(initial=highest))
            if not isinstance(record, Text) or record.ends:
                append("documents", [start, stop, prompt])
                start, documents = stop, documents + 1
        return {"documents": documents, "highest_token": highest}

    def _pack(self, corpus: Entry, length: int, packing: bool, append: Append) -> dict[str, Any]:
        tally = Counter[str]()
        within = range(*(round(share * len(corpus.arrays["tokens"])) for share in self.part))
        pieces = cut(corpus.arrays["documents"].reshape(-1, 3), length, within, tally)
        append("rows", 0)
        for row in pack(pieces, length) if packing else ([piece] for piece in pieces):
            tally.update(pieces=len(row), tokens=sum(piece.size for piece in row))
            append("pieces", row)
            append("rows", tally["pieces"])
        return dict(tally)


@dataclass(kw_only=True)
class TextFiles(TextSource):
    files: Patterns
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

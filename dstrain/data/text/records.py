"""Reading text files and JSON Lines as a stream of records."""

import glob
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from lzma import LZMAError
from pathlib import Path
from typing import Any, TextIO

import fsspec

from dstrain.data.listing import files_below
from dstrain.errors import UserError, name_some

BLOCK_CHARACTERS = 2**16
_JSON, _TEXT = (".jsonl", ".ndjson", ".json"), (".txt", ".text", ".md", ".rst")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_ENDINGS = tuple(kind + compression for kind in _JSON + _TEXT for compression in ("", *_COMPRESSIONS))
_UNDECODED = re.compile("[\ud800-\udfff]")
_UP_TO_LAST_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)


@dataclass(frozen=True)
class Text:
    """A document, or one block of a long one."""

    text: str
    begins: bool = True
    ends: bool = True


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: Any
    place: str


Record = Text | Completion | Chat


def find_files(patterns: Sequence[str]) -> list[Path]:
    """Each is a file, a folder or a shell-style pattern."""
    files: list[Path] = []
    for pattern in map(os.path.expanduser, patterns):
        if not (matches := [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))):
            raise UserError(f"{pattern} does not exist.")
        for path in map(Path, matches):
            if not (found := files_below(path, _ENDINGS) if path.is_dir() else [path]) and len(matches) == 1:
                raise UserError(f"{path} holds no file that ends in {', '.join(_TEXT + _JSON)}.")
            files += found
    return list(dict.fromkeys(file.absolute() for file in files))


def _kind(file: Path) -> str:
    return (file.with_suffix("") if file.suffix.lower() in _COMPRESSIONS else file).suffix.lower()


def read_records(file: Path, document: str, field: str) -> Iterator[Record]:
    compression = _COMPRESSIONS.get(file.suffix.lower())
    try:
        with fsspec.filesystem("file").open(
            file, "rt", compression=compression, encoding="utf-8-sig", errors="surrogateescape"
        ) as stream:
            if _kind(file) in _JSON:
                lines = ((number, line) for number, line in _lines(stream, file, -1) if line.strip())
                for number, line in lines:
                    yield from _parse(line, field, f"{file}:{number}")
            else:
                yield from _text_documents(_lines(stream, file, BLOCK_CHARACTERS), document)
    except (OSError, EOFError, zlib.error, LZMAError) as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def _lines(stream: TextIO, file: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Lines with their numbers. One that is longer than `limit` comes in parts."""
    number = 1
    while line := stream.readline(limit):
        if "\0" in line or _UNDECODED.search(line):
            raise UserError(f"{file}:{number}: this is not UTF-8 text. Save the file as UTF-8.")
        yield number, line
        number += line.endswith("\n")


def _text_documents(lines: Iterator[tuple[int, str]], document: str) -> Iterator[Text]:
    keys = {"file": lambda line: 0, "paragraph": lambda line: line[1].isspace(), "line": lambda line: line[0]}
    for _, group in groupby(lines, keys[document]):
        yield from blocks((line for _, line in group), keep_last_newline=document == "file")


def blocks(parts: Iterable[str], keep_last_newline: bool = True) -> Iterator[Text]:
    """One document, cut between words, where tokenizers cut too. A blank one gives nothing."""
    text, begins = "", True
    for part in parts:
        text += part
        start = 0
        while len(text) - start > BLOCK_CHARACTERS:
            words = _UP_TO_LAST_GAP.match(text, start, start + BLOCK_CHARACTERS)
            cut = words.end() if words else start + BLOCK_CHARACTERS
            yield Text(text[start:cut], begins, ends=False)
            start, begins = cut, False
        text = text[start:]
    if text.strip() or not begins:
        yield Text(text if keep_last_newline else text.removesuffix("\n"), begins)


def _parse(line: str, field: str, place: str) -> Iterator[Record]:
    try:
        record = json.loads(line.removeprefix("\ufeff"))  # files that were joined keep their marks
    except (json.JSONDecodeError, RecursionError) as error:
        cause = f"{error.msg}, column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else "too deep"
        raise UserError(f"{place}: not valid JSON ({cause}). Each line must be one whole object.") from None
    if not isinstance(record, dict):
        raise UserError(f"{place}: each line must be one JSON object, but this is a {type(record).__name__}.")
    if "\\ud" in line.lower() and _UNDECODED.search(json.dumps(record, ensure_ascii=False)):
        raise UserError(f"{place}: an escape such as \\ud83d lacks its other half, so it is no character.")

    def string(key: str) -> str:
        if not isinstance(record[key], str):
            raise UserError(f"{place}: '{key}' should be a string, but is {json.dumps(record[key])[:40]}.")
        return str(record[key])

    if field == "text" and record.get("messages") is not None:
        yield Chat(_messages(record["messages"], place), record.get("tools"), place)
    elif field == "text" and "prompt" in record and "completion" in record:
        yield Completion(string("prompt"), string("completion"))
    elif field in record:
        yield from blocks([string(field)])
    else:
        raise UserError(
            f"{place}: a record needs '{field}', 'messages', or 'prompt' and 'completion', but has "
            f"{name_some(list(record)) or 'nothing'}. params.field names another key that holds the text."
        )


def _messages(messages: Any, place: str) -> list[dict[str, Any]]:
    if not isinstance(messages, list):
        raise UserError(f"{place}: 'messages' should be a list.")
    checked = []
    for number, message in enumerate(messages, 1):
        if isinstance(message, dict) and message.get("tool_calls") and message.get("content") is None:
            message = message | {"content": ""}
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise UserError(f"{place}: message {number} needs a 'role' and a 'content', both strings.")
        checked.append(message | {"role": message["role"].strip().lower()})
    if not any(message["role"] == "assistant" for message in checked):
        raise UserError(f"{place}: no message has the role 'assistant', so there is nothing to learn.")
    return checked

"""Reading text files and JSON Lines as a stream of records."""

import glob
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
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
_ROLES = ("system", "user", "assistant")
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
                for place, value in _json_values(_lines(stream, file, -1), file):
                    yield from _records_in(value, field, place)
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


def _json_values(lines: Iterator[tuple[int, str]], file: Path) -> Iterator[tuple[str, Any]]:
    """With their places: one for each line or, if the whole file is a list, its items."""
    for count, (number, line) in enumerate((number, line) for number, line in lines if line.strip()):
        if count == 0 and line.lstrip().startswith("["):
            items = _parse(line + "".join(rest for _, rest in lines), file, number)
            yield from ((f"{file}, record {place}", item) for place, item in enumerate(items, 1))
        else:  # files that were joined keep their marks
            yield f"{file}:{number}", _parse(line.removeprefix("\ufeff").rstrip(), file, number)


def _parse(text: str, file: Path, first_line: int) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}:{first_line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            "Each line must be one whole object, or the file one list of them."
        ) from None
    except RecursionError:
        raise UserError(f"{file}:{first_line}: the JSON is nested too deeply.") from None
    if "\\ud" in text.lower() and _UNDECODED.search(json.dumps(value, ensure_ascii=False)):
        raise UserError(f"{file}:{first_line}: an escape such as \\ud83d lacks its other half, so it is no character.")
    return value


def _records_in(record: Any, field: str, place: str) -> Iterator[Record]:
    if not isinstance(record, dict):
        raise UserError(f"{place}: a record must be one JSON object, but this is a {type(record).__name__}.")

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
        role = message["role"].strip().lower()
        if role not in _ROLES and (close := get_close_matches(role, _ROLES, n=1, cutoff=0.85)):
            # A template would print it as it is, and a misspelt assistant's reply would not be learned.
            raise UserError(f"{place}: message {number} has the role '{role}'. Did you mean '{close[0]}'?")
        checked.append(message | {"role": role})
    if not any(message["role"] == "assistant" for message in checked):
        raise UserError(f"{place}: no message has the role 'assistant', so there is nothing to learn.")
    return checked

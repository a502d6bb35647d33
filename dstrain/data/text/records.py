"""Reading text files and JSON Lines as a stream of records."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice
from lzma import LZMAError
from pathlib import Path
from typing import Any, TextIO

import fsspec

from dstrain.data.text.files import COMPRESSIONS, JSON, kind_of
from dstrain.data.text.messages import Chat, from_sharegpt, is_learned, read_chat
from dstrain.errors import UserError, name_some

BLOCK_CHARACTERS = 2**16
_SNIFFED_LINES = 4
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
    is_learned: bool = True


Record = Text | Completion | Chat


def read_records(file: Path, document: str, field: str) -> Iterator[Record]:
    compression = COMPRESSIONS.get(file.suffix.lower())
    try:
        with fsspec.filesystem("file").open(
            file, "rt", compression=compression, encoding="utf-8-sig", errors="surrogateescape"
        ) as stream:
            if kind_of(file) in JSON:
                for place, value in _json_values(_lines(stream, file, -1), file):
                    yield from _records_in(value, field, place)
            else:
                first = list(islice(lines := _lines(stream, file, BLOCK_CHARACTERS), _SNIFFED_LINES))
                _refuse_records("".join(line for _, line in first), file, field)
                yield from _text_documents(chain(first, lines), document)
    except (OSError, EOFError, zlib.error, LZMAError) as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def _lines(stream: TextIO, file: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. A line longer than `limit` comes in several parts."""
    number = 1
    while line := stream.readline(limit):
        if "\0" in line or _UNDECODED.search(line):
            raise UserError(f"{file}:{number}: this is not UTF-8 text. Save the file as UTF-8.")
        yield number, line
        number += line.endswith("\n")


def _refuse_records(opening: str, file: Path, field: str) -> None:
    """Raises if a plain text file is really JSON records or a Git LFS pointer, which would be learned as text."""
    if opening.startswith("version https://git-lfs.github.com/spec/"):
        raise UserError(f"{file} is a pointer of Git LFS, not the data. Fetch that with `git lfs pull`.")
    if re.match(r'\s*(\[\s*)?\{\s*"', opening) and re.search(
        rf'"({re.escape(field)}|messages|prompt|conversations|instruction)"\s*:', opening
    ):
        raise UserError(
            f"{file} holds JSON records, but by its name it would be read as plain text. End that in .jsonl."
        )


def _text_documents(lines: Iterator[tuple[int, str]], document: str) -> Iterator[Text]:
    keys = {"file": lambda line: 0, "paragraph": lambda line: line[1].isspace(), "line": lambda line: line[0]}
    for _, group in groupby(lines, keys[document]):
        yield from blocks((line for _, line in group), keep_last_newline=document == "file")


def blocks(parts: Iterable[str], keep_last_newline: bool = True) -> Iterator[Text]:
    """Splits one document into blocks between words, where tokenizers split too. A blank document gives none."""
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
    """Yields each JSON value with its place for messages: one per line, or the items if the file is one list."""
    for count, (number, line) in enumerate((number, line) for number, line in lines if line.strip()):
        if count == 0 and line.lstrip().startswith("["):
            items = _parse(line + "".join(rest for _, rest in lines), file, number)
            yield from ((f"{file}, record {place}", item) for place, item in enumerate(items, 1))
        else:  # concatenated files keep their byte order marks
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

    given = {key for key, value in record.items() if value is not None} if field == "text" else set()
    if "messages" in given:
        yield read_chat(record, from_sharegpt(record["messages"]), place)
    elif {"prompt", "completion"} <= given and isinstance(prompt := record["prompt"], list):
        if not isinstance(record["completion"], list):
            raise UserError(f"{place}: 'prompt' is a list of messages, so 'completion' should be one too.")
        yield read_chat(record, prompt + record["completion"], place, context=len(prompt))
    elif field == "text" and {"prompt", "completion"} <= (given if field in record else record.keys()):
        yield Completion(string("prompt"), string("completion"), is_learned(record, place))
    elif field in record and not (record[field] is None and given & {"conversations", "instruction"}):
        yield from [Completion(string(field), "", False)] if record.get("weight") == 0 else blocks([string(field)])
    elif "conversations" in given:
        yield read_chat(record, from_sharegpt(record["conversations"]), place)
    elif {"instruction", "output"} <= given and not record.get("history"):
        parts = (string(key) for key in ("instruction", "input", "context") if key in given)
        question = "\n\n".join(filter(None, parts))
        yield read_chat(
            record, [{"role": "user", "content": question}, {"role": "assistant", "content": string("output")}], place
        )
    else:
        raise UserError(
            f"{place}: a record needs '{field}', 'messages', or 'prompt' and 'completion', but has "
            f"{name_some(list(record)) or 'nothing'}. params.field names another key that holds the text."
        )

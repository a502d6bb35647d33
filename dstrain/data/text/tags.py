"""Finds where a template prints each message, by rendering the chat again with numbered tags in its texts.

Nothing else about a message changes, so this works with templates that check or rewrite one turn based on another.
"""

import re
from bisect import bisect_right
from difflib import SequenceMatcher
from enum import IntEnum
from itertools import accumulate
from os.path import commonprefix
from typing import NamedTuple

from dstrain.data.text.messages import IS_JSON, REASONING, Message

# Digits pass unchanged through filters that escape text or change its case.
_PREFIX = "8305172946"
TAG = re.compile(rf"{_PREFIX}(\d{{7}})(\d)")

_MARKER = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
# Templates look for markup such as <think> at the ends of a text, so tags go inside it. The second is read backwards.
_LEADING, _TRAILING = re.compile(r"(?:\s|<[^<>\s]*>)*"), re.compile(r"(?:\s|>[^<>\s]*<|kniht(?:_?on)?/)*")


class TagKind(IntEnum):
    CONTENT_START, CONTENT_END, REASONING_START, REASONING_END, MARK_START, MARK_END = range(6)


class Tag(NamedTuple):
    position: int
    message: int
    kind: int


def tag_messages(messages: list[Message]) -> list[Message]:
    """Puts a start and an end tag into each text. An empty text gets them only if its message would have none."""
    tagged = []
    for index, message in enumerate(messages):
        thoughts = [key for key in REASONING if message.get(key, "").strip()]
        changes = {key: _tag_text(message[key], index, TagKind.REASONING_START) for key in thoughts}
        if message.get(IS_JSON):  # it stays valid with the tags in its last string
            head, quote, rest = message["content"].rpartition('"')
            changes["content"] = head + _tag_text("", index, TagKind.CONTENT_START) + quote + rest
        elif message["content"].strip() or not (thoughts or "tool_calls" in message or message["role"] == "system"):
            changes["content"] = _tag_text(message["content"], index, TagKind.CONTENT_START)
        tagged.append(message | changes)
    return tagged


def tag_markers(source: str) -> str | None:
    """Returns the template with its {% generation %} markers replaced by tags, or None if it has none.

    transformers' own positions for the markers are wrong inside a macro or a set block.
    """

    def replace(marker: re.Match[str]) -> str:
        tag = _tag(0, TagKind.MARK_END if marker[2] else TagKind.MARK_START)
        return f"{{%{marker[1]} if true %}}{tag}{{% endif {marker[3]}%}}"

    return _MARKER.sub(replace, source) if _MARKER.search(source) else None


def find_tags(tagged: str, text: str) -> list[Tag]:
    """Returns the tags of the `tagged` rendering in order, with their positions in the untagged `text`."""
    tags, removed = [], 0
    for match in TAG.finditer(tagged):
        tags.append(Tag(match.start() - removed, int(match[1]), int(match[2])))
        removed += len(match[0])
    if (untagged := TAG.sub("", tagged)) == text:
        return tags
    # The tags changed what the template prints, for example by making an empty text non-empty.
    positions = _aligned([tag.position for tag in tags], untagged, text)
    return [tag._replace(position=position) for tag, position in zip(tags, positions, strict=True)]


def _tag(index: int, kind: int) -> str:
    return f"{_PREFIX}{index:07}{kind}"


def _tag_text(text: str, index: int, start_kind: int) -> str:
    start = _length(_LEADING, text)
    stop = len(text) - _length(_TRAILING, text[start:][::-1])
    return text[:start] + _tag(index, start_kind) + text[start:stop] + _tag(index, start_kind + 1) + text[stop:]


def _length(pattern: re.Pattern[str], text: str) -> int:
    return match.end() if (match := pattern.match(text)) else 0


def _aligned(positions: list[int], source: str, target: str) -> list[int]:
    """Maps `positions` in `source` to the corresponding positions in the similar text `target`."""
    words = [re.findall(r"\w+|\W", text) for text in (source, target)]
    starts = [[0, *accumulate(map(len, each))] for each in words]
    head = len(commonprefix(words))  # noqa: RUF071
    tail = len(commonprefix([each[head:][::-1] for each in words]))  # noqa: RUF071
    first, second = (each[head : len(each) - tail] for each in words)
    middle = SequenceMatcher(None, first, second).get_matching_blocks()[:-1]
    blocks = [(0, 0, head), *((head + a, head + b, size) for a, b, size in middle)]
    blocks.append((len(words[0]) - tail, len(words[1]) - tail, tail))
    begins = [starts[0][a] for a, _, _ in blocks]
    found = (blocks[bisect_right(begins, position) - 1] for position in positions)
    pairs = zip(positions, found, strict=True)
    return [min(starts[1][b] + position - starts[0][a], starts[1][b + size]) for position, (a, b, size) in pairs]

"""Finds the characters of a rendered chat that the assistant writes."""

from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, takewhile
from os.path import commonprefix
from typing import Any

from dstrain.data.text.messages import REASONING, Message, function_of
from dstrain.data.text.tags import TAG, Tag, TagKind, find_tags, tag_markers, tag_messages
from dstrain.data.text.template import FAILURES, Template

Span = tuple[int, int]


@dataclass
class Reply:
    spans: list[Span]
    """The reply's characters, including its stop token. Empty if a template with generation markers marks none."""
    has_stop_token: bool
    unprinted: list[str]
    """Which of the reply's "reasoning", "content" and "tool call" the template did not print."""
    is_empty: bool
    """Whether the template printed none of them."""


class Rendering:
    """A chat as its template prints it, with the place of each reply."""

    def __init__(self, template: Template, messages: list[Message], **given: Any) -> None:
        self._template, self._messages, self._given = template, messages, given
        self._tagged = tag_messages(messages)
        self.text = template.render(messages, **given)
        marked = tag_markers(template.source)
        self.is_marked = marked is not None
        tags = find_tags(template.render(self._tagged, source=marked, **given), self.text)
        in_texts = [tag for tag in tags if tag.kind < TagKind.MARK_START]
        self._kinds: dict[int, set[int]] = defaultdict(set)
        for tag in in_texts:
            self._kinds[tag.message].add(tag.kind)
        # Some templates gather all system messages at the top, where they say nothing about the places of turns.
        top = len(list(takewhile(lambda tag: messages[tag.message]["role"] in ("system", "developer"), in_texts)))
        first_reply = next(filter(self._is_reply, range(len(messages))))
        self._tags = [tag for tag in in_texts[:top] if tag.message < first_reply] + in_texts[top:]
        self._prompt_tails: dict[tuple[str, str], str] = {}
        # The messages are read in order. These many tags and characters belong to those that are done.
        self._passed = self._position = 0

        self.replies: dict[int, Reply] = {}
        self.unprinted: list[int] = []
        """The indices of the other messages that the template did not print."""
        for index, message in enumerate(messages):
            if self._is_reply(index):
                self.replies[index] = self._find_reply(index)
            elif not self._kinds[index] and message["content"].strip():
                self.unprinted.append(index)
        if self.is_marked:
            marks = (tag for tag in tags if tag.kind >= TagKind.MARK_START)
            self._follow([(first.position, last.position) for first, last in pairwise(marks) if first.kind < last.kind])

    def _is_reply(self, index: int) -> bool:
        return bool(self._messages[index]["role"] == "assistant")

    def _find_reply(self, index: int) -> Reply:
        for tag in self._take_tags(index, of_replies=False):
            self._position = max(self._position, tag.position)
        own, position = self._take_tags(index, of_replies=True), self._position
        limit = self._tags[self._passed].position if self._passed < len(self._tags) else len(self.text)
        region, names, stops = self._blanked(position, limit, own), self._calls(index), self._template.stop_pattern

        start = self._prompt_length(index, region[: own[0].position - position if own else None])
        if own and not names and self._is_unprompted(index, own[0]):
            # The template may print no header here, or one that was taken for the end of a question.
            gap = region[: own[0].position - position]
            start = max(start, len(gap) - len(commonprefix([gap[::-1], self._template.opening[::-1]])))  # noqa: RUF071
        written, found = start, 0
        first_stop = stop.start() if (stop := stops.search(region, start)) else len(region)
        while found < len(names) and (place := region.find(names[found], written, first_stop)) >= 0:
            written, found = place + len(names[found]), found + 1
        written = max(written, own[-1].position - position if own else 0)
        stop = stops.search(region, written)
        if stop and not names and any(name in region[written : stop.start()] for name in self._calls(index + 1)):
            stop = None  # it belongs to the next message, which the template prints in the same turn

        self._position += stop.end() if stop else written
        unprinted = self._unprinted_texts(index) + ["tool call"] * (found < len(names))
        spans = [(position + start, self._position if stop else limit)]
        return Reply(spans, bool(stop), unprinted, is_empty=not (self._kinds[index] or found))

    def _is_unprompted(self, index: int, first: Tag) -> bool:
        """Whether this is a reply without reasoning that opens the chat or follows another."""
        is_plain = first.kind == TagKind.CONTENT_START and "</think>" not in self._messages[index]["content"]
        return is_plain and (not index or self._is_reply(index - 1))

    def _take_tags(self, index: int, *, of_replies: bool) -> list[Tag]:
        """Consumes the next tags of messages up to `index`, either those of replies or those of other messages.

        Templates may move a text to a later turn, such as the system message into the last question.
        """
        first = self._passed
        while self._passed < len(self._tags) and (message := self._tags[self._passed].message) <= index:
            if self._is_reply(message) != of_replies:
                break
            self._passed += 1
        return self._tags[first : self._passed]

    def _blanked(self, start: int, stop: int, own: list[Tag]) -> str:
        """Returns a part of the text with the reply's own words masked, as they may mention a tool or a stop token."""
        region = self.text[start:stop]
        for first, second in pairwise(own):
            if first.kind in (TagKind.CONTENT_START, TagKind.REASONING_START) and second.kind == first.kind + 1:
                left, right = max(first.position - start, 0), max(second.position - start, 0)
                region = region[:left] + "\0" * (right - left) + region[right:]
        return region

    def _calls(self, index: int) -> list[str]:
        calls = self._messages[index].get("tool_calls", []) if index < len(self._messages) else []
        return [function_of(call)["name"] for call in calls]

    def _unprinted_texts(self, index: int) -> list[str]:
        message, kinds = self._messages[index], self._kinds[index]
        content = message["content"].strip()
        # Reasoning within the content holds the content's first tag.
        first_part = "reasoning" if "</think>" in content else "content"
        expected = [(first_part, TagKind.CONTENT_START), ("content", TagKind.CONTENT_END)] if content else []
        if any(message.get(key, "").strip() for key in REASONING):
            expected.append(("reasoning", TagKind.REASONING_END))
        return list(dict.fromkeys(part for part, kind in expected if kind not in kinds))

    def _prompt_length(self, index: int, gap: str) -> int:
        """Returns how much of `gap`, the text between the previous message and the reply, belongs to the prompt.

        Templates print past turns slightly differently from a prompt, so parts of the prompt that are absent are
        skipped.
        """
        if gap.startswith(tail := self._prompt_tail(index)):
            return len(tail)
        for name in self._calls(index)[:1]:
            gap = gap if name in tail else gap.partition(name)[0]
        units, in_step = self._template.units(gap), True
        matched = _header_place(units, self._template.units(tail)) if tail == self._template.header else 0
        for unit in self._template.units(tail):
            if unit.isspace():
                matched += in_step and units[matched : matched + 1] == [unit]
            elif in_step := unit in units[matched:]:
                matched = units.index(unit, matched) + 1
        return sum(map(len, units[:matched]))

    def _prompt_tail(self, index: int) -> str:
        """Returns what the template prints after the previous message's text when it prompts for this reply."""
        if not index or self._is_reply(index - 1) or not self._kinds[index - 1]:
            return self._template.header
        # Rendering the prompt of each turn anew would take time in the square of their number.
        key = self._tagged[index - 1]["role"], TAG.split(self._tagged[index - 1]["content"])[-1]
        if key not in self._prompt_tails or not self.text.startswith(self._prompt_tails[key], self._position):
            self._prompt_tails[key] = self._template.header
            with suppress(*FAILURES):  # a template may take only whole chats
                parts = TAG.split(self._template.prompt(self._tagged[:index], **self._given))
                tails = [tail for n, tail in zip(parts[1::3], parts[3::3], strict=True) if not self._is_reply(int(n))]
                self._prompt_tails[key] = tails[-1]
        return self._prompt_tails[key]

    def _follow(self, marks: list[Span]) -> None:
        """Replaces the replies' spans with those of the template's generation markers, extended to the stop token."""
        replies = list(self.replies.values())
        found = [reply.spans.pop() for reply in replies]
        starts = [start for start, _ in found]
        for start, stop in marks:
            # A mark belongs to the last reply that begins before it ends.
            replies[max(bisect_left(starts, max(stop, start + 1)) - 1, 0)].spans.append((start, stop))
        for reply, (_, end) in zip(replies, found, strict=True):
            if reply.has_stop_token and (reached := [stop for start, stop in reply.spans if start < end]):
                reply.spans += [(reached[-1], end)] if reached[-1] < end else []


def _header_place(units: list[str], header: list[str]) -> int:
    """Returns the first position in `units` at which the longest prefix of `header` occurs.

    The template's own text may come earlier and share words with the header, as in "You are an assistant".
    """
    starts = [place for place, unit in enumerate(units) if [unit] == header[:1] and not unit.isspace()]
    lengths = {start: len(commonprefix([units[start : start + len(header)], header])) for start in starts}  # noqa: RUF071
    return max(lengths, key=lengths.__getitem__, default=0)

"""A chat template, and how it opens and ends the assistant's turn, which is found by rendering small chats."""

import json
import re
from datetime import datetime
from os.path import commonprefix
from typing import Any, NamedTuple

from dstrain.data.text.messages import IS_JSON, Message, function_of, with_arguments
from dstrain.errors import needing_extra

with needing_extra("lm"):
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

FAILURES = (TemplateError, TypeError, ValueError, LookupError, AttributeError)
"""What a template raises on a chat that it cannot print."""

# Some templates print today's date, with which the data would change between a run and its resumption.
_TODAY, _DATE = re.compile(r"""strftime_now\(\s*(['"][^'"]*['"])\s*\)"""), datetime(2025, 1, 1)

_QUESTION, _THOUGHT, _FIRST, _LAST, _NEXT = (f"Sample{number}" for number in range(5))
_ANSWER = {"role": "assistant", "content": _LAST}
_RESULT = {"role": "tool", "name": "route", "tool_call_id": "call00000"}
_PROPERTIES = {name: {"type": "string", "description": "A place."} for name in "ab"}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["a", "b"]}
_TOOLS = [{"type": "function", "function": {"name": "route", "description": "Finds it.", "parameters": _PARAMETERS}}]


class Ending(NamedTuple):
    """How a template ends one kind of reply: a plain answer or a tool call."""

    stops: list[str]
    """The tokens that end such a reply."""
    closing: str = ""
    """What the template prints after the reply if it is the last message."""
    missing: str = ""
    """What to append to `closing` to reach a stop token, if only the next turn's first token ends a reply."""


class Template:
    def __init__(self, tokenizer: Any, source: str, variables: dict[str, Any]) -> None:
        self.source = _TODAY.sub(lambda call: _DATE.strftime(call[1]), source)
        self._variables = tokenizer.special_tokens_map | variables
        self._added = any_of(list(filter(str.strip, tokenizer.get_added_vocab())))
        self._units = re.compile(rf"{self._added.pattern}|<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
        self._choose_forms()
        self._prompt = self._sample(prompt=True)
        self.header = self._prompt[self._shared_length(self._sample(), self._prompt) :]
        """What opens the assistant's turn."""
        self._missing_header = ""
        if not self.header:  # the template ignores add_generation_prompt
            self.header = self._missing_header = self._written(self._sample(_ANSWER)).rstrip(" ")
        self.opening = self._written(self._sample(_ANSWER))
        """What stands between the prompt and the words of a plain reply."""

        thinking = self._sample(_ANSWER | {"reasoning_content": _THOUGHT})
        self.prints_reasoning = _THOUGHT in thinking
        self.stops = [tokenizer.eos_token] if tokenizer.eos_token else []
        """The tokens that end a reply. None of them stands within one."""
        within = self._added.findall(self._written(thinking))
        self.answer_ending = self._ending(_ANSWER, {"role": "user"}, within)
        self.stops += self.answer_ending.stops
        within += self._added.findall(self._written(self._sample(_calling(_FIRST, _LAST))))
        within += self._added.findall(self._written(self._sample(_calling(_LAST))))
        self.call_ending = self._ending(
            _calling(_LAST), _RESULT, [token for token in within if token not in self.stops]
        )
        self.stops = list(dict.fromkeys(self.stops + self.call_ending.stops))
        self.stop_pattern = any_of(self.stops)

    def render(self, messages: list[Message], *, prompt: bool = False, source: str | None = None, **given: Any) -> str:
        """Renders a chat. With `prompt`, the assistant's header is appended. `given` holds `tools` and `documents`."""
        messages = list(map(self._in_form, messages))
        settings = self._variables | given | {"chat_template": source or self.source, "add_generation_prompt": prompt}
        rendered: Any = render_jinja_template([messages], **settings)
        return str(rendered[0][0])

    def prompt(self, messages: list[Message], **given: Any) -> str:
        return self.render(messages, prompt=True, **given) + self._missing_header

    def units(self, text: str) -> list[str]:
        """Splits a text into markers, words and single characters, which are the units for comparing renderings."""
        return self._units.findall(text)

    def _choose_forms(self) -> None:
        """Finds out in which form the template needs contents, tool arguments and tool results.

        Some templates would print an object with Python's `repr`, and so must be given JSON text.
        """
        self._content_as_parts = self._arguments_as_text = self._results_as_objects = False
        if _LAST not in self._sample(_ANSWER):  # as with templates for images and text
            self._content_as_parts = True
            self._content_as_parts = _LAST in self._sample(_ANSWER)
        called = self._sample(_calling(_LAST))
        self._arguments_as_text = not called or f"'{_LAST}'}}" in called
        answered = self._sample(_calling(_LAST), _RESULT | {"content": {"way": _NEXT}})
        self._results_as_objects = _NEXT in answered and f"'{_NEXT}'}}" not in answered

    def _in_form(self, given: Message) -> Message:
        message = dict(given)
        if message.pop(IS_JSON, False) and self._results_as_objects:
            message["content"] = json.loads(message["content"])
        elif self._content_as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self._arguments_as_text and (calls := message.get("tool_calls")):
            texts = [json.dumps(function_of(call)["arguments"], ensure_ascii=False) for call in calls]
            message["tool_calls"] = list(map(with_arguments, calls, texts))
        return message

    def _sample(self, *messages: Message, prompt: bool = False) -> str:
        """Renders a sample question and `messages`. Returns the text after the question, or nothing on failure."""
        tools = _TOOLS if any("tool_calls" in message for message in messages) else None
        for system in ([], [{"role": "system", "content": "Help."}]):
            try:
                text = self.render(
                    [*system, {"role": "user", "content": _QUESTION}, *messages], prompt=prompt, tools=tools
                )
            except FAILURES:
                continue
            return text.rpartition(_QUESTION)[2]
        return ""

    def _written(self, sample: str) -> str:
        """Returns the part of a rendered sample between the prompt and the last word of its reply."""
        return sample[self._shared_length(self._prompt, sample) : max(sample.find(_LAST), 0)]

    def _shared_length(self, first: str, second: str) -> int:
        return sum(map(len, commonprefix([self.units(first), self.units(second)])))  # noqa: RUF071

    def _ending(self, reply: Message, follower: Message, within: list[str]) -> Ending:
        """Finds how a reply ends, by comparing what follows it at the end of a chat and in the middle."""
        closing = self._sample(reply).partition(_LAST)[2]
        continued = self._sample(reply, follower | {"content": _NEXT}, {"role": "assistant", "content": "Done."})
        between = continued.partition(_LAST)[2].partition(_NEXT)[0] if _NEXT in continued else closing
        shared = self._shared_length(closing, between)

        def tokens(text: str) -> list[str]:
            return [token for token in self._added.findall(text) if token not in within]

        if always := tokens(closing[:shared]):
            # Of several, one that also ends the user's turn is the end of a turn. Those before it close the content.
            general = [token for token in always if token in self.stops or token in self._prompt]
            return Ending(general[:1] or always[-1:], closing)
        at_end, rest = tokens(closing[shared:])[:1], between[shared:]
        amid = [token for token in tokens(rest)[:1] if rest.lstrip().startswith(token)]
        missing = rest[: rest.index(amid[0])] + amid[0] if amid and shared == len(closing) else ""
        return Ending(at_end + amid, closing, missing)


def any_of(words: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


def _calling(*places: str) -> Message:
    functions = [{"name": "route", "arguments": {"a": "Here", "b": place}} for place in places]
    calls = [{"id": f"call{n:05}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}

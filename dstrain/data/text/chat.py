"""Turns a chat into training documents, in which each learned reply is complete and ends in a stop token."""

import json
from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

from dstrain.data.text.messages import Chat, Message, other_parts
from dstrain.data.text.replies import Rendering, Span
from dstrain.data.text.template import FAILURES, Template
from dstrain.errors import UserError


class Document(NamedTuple):
    """A rendered text, and the spans of its characters that the loss covers."""

    text: str
    learned: list[Span]


class ChatFormat:
    """Renders chats with a tokenizer's chat template."""

    def __init__(self, tokenizer: Any, add_eos: bool = True, drop_unprinted: bool = False) -> None:
        self._tokenizer, self._add_eos, self._drop_unprinted = tokenizer, add_eos, drop_unprinted
        self._template = lru_cache(64)(lambda source, variables: Template(tokenizer, source, json.loads(variables)))
        self.stops: dict[str, None] = {}
        """The stop tokens that have ended a learned reply so far, in order."""
        self.tally = Counter[str]()

    def template(self, tools: Any = None, variables: dict[str, Any] | None = None) -> Template:
        return self._template(self._tokenizer.get_chat_template(tools=tools), json.dumps(variables or {}))

    def usual_stops(self) -> list[str]:
        """Returns the tokens that end a reply in any of the tokenizer's templates."""
        sources = self._tokenizer.chat_template or {}
        sources = sources.values() if isinstance(sources, dict) else [sources]
        return [stop for source in sources for stop in self._template(source, "{}").stops]

    def documents(self, chat: Chat) -> list[Document]:
        """Returns the chat's documents, shortest first. Usually there is one.

        Some templates print a reply in full only if it is the last message. Such a reply gets an extra document that
        ends with it.
        """
        if not self._tokenizer.chat_template:
            raise UserError(
                f"{chat.place}: this is a chat, but the tokenizer has no template. Give task.params.chat_template, "
                "such as chatml."
            )
        try:
            template = self.template(chat.tools, chat.variables)
            messages = [self._without_markers(message, template) for message in chat.messages]
            whole, waiting = self._document(chat, template, messages, chat.replies)
            documents = [whole] if whole.learned or not waiting else []
            while waiting:
                document, waiting = self._document(chat, template, messages[: waiting[-1] + 1], waiting)
                documents.append(document)
        except FAILURES as error:
            raise UserError(f"{chat.place}: the chat template fails on this record: {error}") from None
        ends = (template.stop_pattern.findall(text, *span)[-1:] for text, spans in documents for span in spans)
        self.stops |= dict.fromkeys(stop for found in ends for stop in found)
        return documents[::-1]

    def _without_markers(self, message: Message, template: Template) -> Message:
        """Strips start and stop tokens that a data set put into a message, since the template prints them too."""
        content, start = message["content"], self._tokenizer.bos_token
        if start and content.lstrip().startswith(start):
            content = content.lstrip().removeprefix(start)
        while stop := next((stop for stop in template.stops if content.rstrip().endswith(stop)), None):
            content = content.rstrip().removesuffix(stop)
        return message | {"content": content}

    def _document(
        self, chat: Chat, template: Template, messages: list[Message], wanted: list[int]
    ) -> tuple[Document, list[int]]:
        """Renders `messages`, and returns the document and those `wanted` replies that it does not print in full."""
        rendering = Rendering(template, messages, tools=chat.tools, documents=chat.documents)
        text, learned, waiting = rendering.text, [], []
        for index in rendering.unprinted:
            if wanted and index < wanted[-1]:
                self._note_unprinted(chat, index, f"text, whose role is '{messages[index]['role']}'")
        for index in wanted:
            reply, is_last = rendering.replies[index], index == len(messages) - 1
            if not (spans := reply.spans):
                continue
            if keys := other_parts(messages[index]):
                bare = {key: value for key, value in messages[index].items() if key not in keys}
                without = [*messages[:index], bare, *messages[index + 1 :]]
                if template.render(without, tools=chat.tools, documents=chat.documents) == text:
                    self._note_empty(chat, index, keys[0])
                    continue
            # A template with markers is made for training, so it may hide the reasoning of earlier turns.
            may_hide = rendering.is_marked and template.prints_reasoning and not is_last
            hidden = may_hide and reply.unprinted == ["reasoning"]
            needs_stop = self._add_eos and not reply.has_stop_token
            if not is_last and (needs_stop or (reply.unprinted and (reply.is_empty or not hidden))):
                waiting.append(index)
                continue
            if hidden:
                self.tally["unprinted"] += 1
            elif reply.unprinted:
                self._note_unprinted(chat, index, " and ".join(reply.unprinted))
                if reply.is_empty or "tool call" in reply.unprinted:
                    continue
            if needs_stop:
                text = self._ended(chat, template, text[: spans[-1][1]], messages[index], rendering.is_marked)
                spans[-1] = (min(spans[-1][0], len(text)), len(text))
            learned += spans
        return Document(text, learned), waiting

    def _ended(self, chat: Chat, template: Template, text: str, reply: Message, is_marked: bool) -> str:
        """Appends a stop token to a text that ends with a reply, for templates that print none there."""
        ending = template.call_ending if "tool_calls" in reply else template.answer_ending
        if ending.missing:
            return text + ending.missing
        if not (end := self._tokenizer.eos_token):
            raise UserError(
                f"{chat.place}: the chat template ends a reply with no special token, and the tokenizer has no "
                "eos_token, so the model could not learn to stop."
            )
        return (text if is_marked else text.removesuffix(template.answer_ending.closing)) + str(end)

    def _note_empty(self, chat: Chat, index: int, key: str) -> None:
        if not self._drop_unprinted:
            raise UserError(
                f"{chat.place}: message {index + 1} would be learned as an empty reply, as the chat template does not "
                f"print its '{key}'. Put that under 'content' or 'tool_calls', or set params.drop_unprinted to true to "
                "leave such replies out."
            )
        self.tally["unprinted"] += 1

    def _note_unprinted(self, chat: Chat, index: int, part: str) -> None:
        if not self._drop_unprinted:
            raise UserError(
                f"{chat.place}: the chat template does not print message {index + 1}'s {part}. Give "
                "task.params.chat_template one that does, such as chatml, or set params.drop_unprinted to true to "
                "train without it."
            )
        self.tally["unprinted"] += 1

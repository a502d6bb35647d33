"""Which characters of a rendered chat are the assistant's."""

import re
from datetime import datetime
from os.path import commonprefix
from typing import Any

from dstrain.data.text.records import Chat
from dstrain.errors import UserError

_MARK = "\U000f0000"
# Some templates print today's date, with which the data would change between a run and its resumption.
_TODAY, _DATE = re.compile(r"""strftime_now\(\s*(['"][^'"]*['"])\s*\)"""), datetime(2025, 1, 1)


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*(?:{'|'.join(map(re.escape, added))})?")

    def render(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the span of each reply with the token that ends it."""
        from jinja2 import TemplateError
        from transformers.utils.chat_template_utils import render_jinja_template

        if not self.tokenizer.chat_template:
            raise UserError(
                f"{chat.place}: this is a chat, but the tokenizer has no template. Give task.params.chat_template."
            )
        template = _TODAY.sub(lambda call: _DATE.strftime(call[1]), self.tokenizer.get_chat_template(tools=chat.tools))
        settings = {"tools": chat.tools, "chat_template": template} | self.tokenizer.special_tokens_map

        def rendered(messages: list[dict[str, Any]], **options: Any) -> tuple[str, Any]:
            result: Any = render_jinja_template([messages], **settings, **options)
            return result[0][0], result[1]

        try:
            if re.search(r"\{%-?\s*generation\s*-?%\}", template):
                text, spans = rendered(chat.messages, return_assistant_tokens_mask=True)
                return text, spans[0]
            text = rendered(chat.messages)[0]
            turns = [turn for turn, message in enumerate(chat.messages) if message["role"] == "assistant"]
            return text, [self._reply(text, chat.messages, turn, rendered) for turn in turns]
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{chat.place}: the chat template fails on this record: {error}") from None

    def _reply(self, text: str, messages: list[dict[str, Any]], turn: int, rendered: Any) -> tuple[int, int]:
        """A reply is what changes when it is replaced. That holds even where a template rewrites earlier turns."""
        replaced = [*messages[:turn], {"role": "assistant", "content": _MARK}, *messages[turn + 1 :]]
        before, found, after = rendered(replaced)[0].rpartition(_MARK)
        if not found:
            raise ValueError(f"it leaves out message {turn + 1}")
        start = _shared_length(text, before)
        stop = len(text) - _shared_length(text[start:][::-1], after[::-1])
        if turn and text.startswith(prompt := rendered(messages[:turn], add_generation_prompt=True)[0]):
            # What the template puts between its prompt and the content, such as <think>, the model must write too.
            has_prompt = prompt != rendered(messages[:turn])[0]
            start = min(start, len(prompt)) if has_prompt else start
        ending = self._end_of_turn.match(text, stop)
        return start, ending.end() if ending else stop


def _shared_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071

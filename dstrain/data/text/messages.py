"""Parses chat records into the messages that templates expect, and decides which replies are learned."""

import json
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from dstrain.errors import UserError

REASONING = ("reasoning_content", "thinking", "reasoning")
IS_JSON = "content is JSON"
"""A message key that marks a tool result whose content was an object with strings, and is now its JSON text."""
_ROLES = ("system", "user", "assistant")
# The keys by which data sets say that a reply is only context, each with the value that says so.
_SWITCHES = dict.fromkeys(["weight", "train", "training", "loss", "loss_mask"], False) | {"masked": True}
_SPEAKERS = {"human": "user"} | dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "bot", "ai"], "assistant")
_TEXT_PARTS = ("text", "input_text", "output_text")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
# These keys of a reply hold nothing that the assistant writes.
_ABOUT_A_REPLY = ("role", "name", "id", "from", "label", *_SWITCHES)
_RESERVED = ("messages", "conversations", "chat_template", "add_generation_prompt", "continue_final_message")

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    replies: list[int]
    """The indices of the messages that are learned."""
    place: str
    tools: Any = None
    documents: Any = None
    variables: dict[str, Any] = field(default_factory=dict)
    """The record's `chat_template_kwargs`."""


def read_chat(record: dict[str, Any], messages: Any, place: str, context: int = 0) -> Chat:
    """Checks and normalises a chat. The first `context` messages are not learned, whatever their role."""
    if not isinstance(messages, list):
        raise UserError(f"{place}: 'messages' should be a list.")
    places = [f"{place}: message {number}" for number in range(1, len(messages) + 1)]
    messages = list(map(_read_message, messages, places))
    if not (replies := [n for n in range(context, len(messages)) if messages[n]["role"] == "assistant"]):
        raise UserError(f"{place}: no message has the role 'assistant', so there is nothing to learn.")
    replies = [n for n in replies if _is_reply_learned(messages[n], places[n])] if is_learned(record, place) else []
    system = record.get("system") or record.get("system_prompt")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages, replies = [{"role": "system", "content": system}, *messages], [n + 1 for n in replies]
    variables = dict(_decoded(record.get("chat_template_kwargs") or {}, dict, f"{place}: 'chat_template_kwargs'"))
    for name in variables.keys() & _RESERVED:
        raise UserError(f"{place}: 'chat_template_kwargs' cannot set '{name}'.")
    given = {key: variables.pop(key, None) or record.get(key) or None for key in ("tools", "documents")}
    if functions := record.get("functions"):
        functions = _decoded(functions, list, f"{place}: 'functions'")
        given["tools"] = given["tools"] or [{"type": "function", "function": each} for each in functions]
    tools = [_read_tool(tool, place) for tool in _decoded(given["tools"] or [], list, f"{place}: 'tools'")]
    documents = given["documents"] if isinstance(given["documents"], list) else None
    return Chat(messages, replies, place, tools or None, documents, variables)


def from_sharegpt(turns: Any) -> Any:
    """Converts ShareGPT turns, which have `from` and `value`, to messages. Other values pass unchanged."""

    def message(turn: Any) -> Any:
        if not (isinstance(turn, dict) and isinstance(turn.get("from"), str)) or turn.get("role"):
            return turn
        if (speaker := turn["from"].strip().lower()) == "function_call":
            return turn | {"role": "assistant", "function_call": turn.get("value")}
        return turn | {"role": "tool" if speaker == "observation" else speaker, "content": turn.get("value")}

    return list(map(message, turns)) if isinstance(turns, list) else turns


def is_learned(record: dict[str, Any], place: str) -> bool:
    """Whether a record or a reply is trained on. Preference data marks bad examples, and a weight may be 0."""
    for key in ("label", "kto_tag"):
        if record.get(key) is False or str(record.get(key)).lower() == "false":
            return False
        if record.get(key) in (0, "0"):
            raise UserError(f"{place}: '{key}' is 0. Write false if this is a bad example, or else rename the key.")
    return _is_switched_on({"weight": record.get("weight")}, place)


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a tool call that has its `name` and `arguments`."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    function = function_of(call) | {"arguments": arguments}
    return function if function_of(call) is call else call | {"function": function}


def other_parts(reply: Message) -> list[str]:
    """Returns the unknown keys that may hold a reply's text, if it has no content, reasoning or tool call."""
    if reply["content"].strip() or any(reply.get(key) for key in ("tool_calls", *REASONING)):
        return []
    keys = [key for key in reply if key not in (*_ABOUT_A_REPLY, "content", "value")]
    return [key for key in keys if reply[key] and isinstance(reply[key], str | list | dict)]


def _is_reply_learned(message: Message, place: str) -> bool:
    if message.get("train_detail"):
        raise UserError(f"{place} has 'train_detail', but a reply is learned whole or not at all.")
    return _is_switched_on(message, place) and is_learned(message, place)


def _is_switched_on(message: Message, place: str) -> bool:
    given = {key: message[key] for key in _SWITCHES if message.get(key) is not None}
    for key, value in given.items():
        if value not in (0, 1):
            raise UserError(f"{place} has '{key}': {json.dumps(value)[:40]}, but only 0, 1, false and true are known.")
    return all(value != _SWITCHES[key] for key, value in given.items())


def _read_message(given: Any, place: str) -> Message:
    # Tables fill every absent key with null, but templates ask whether a key is there.
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    if old_call := message.pop("function_call", None):
        function = _decoded(old_call, dict, f"{place}: 'function_call'")
        message["tool_calls"] = message.get("tool_calls") or [{"type": "function", "function": function}]
    if calls := _decoded(message.pop("tool_calls", None) or [], list, f"{place}: 'tool_calls'"):
        message["tool_calls"] = [_read_call(call, place) for call in calls]
    if not message.get("content") and isinstance(message.get("refusal"), str):
        message["content"] = message.pop("refusal")
    if calls or any(message.get(key) for key in REASONING):
        message.setdefault("content", "")
    content = message.get("content", "")
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        message["content"] = "".join(part["text"] for part in content)
    elif message.get("role") == "tool" and not isinstance(content, str):
        message |= {"content": (text := json.dumps(content, ensure_ascii=False)), IS_JSON: '"' in text}
    elif isinstance(content, list):
        raise UserError(f"{place} has a part that is not text, or none.")
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise UserError(f"{place} needs a 'role' and a 'content', both strings.")
    for key in REASONING:
        if not isinstance(message.get(key, ""), str):
            raise UserError(f"{place}: '{key}' should be a string.")
    role = message["role"].strip().lower()
    if role not in _ROLES and (close := get_close_matches(role, _ROLES, n=1, cutoff=0.85)):
        # A template would print it as it is, and a misspelt assistant's reply would not be learned.
        raise UserError(f"{place} has the role '{role}'. Did you mean '{close[0]}'?")
    return message | {"role": _SPEAKERS.get(role, role)}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and part.get("type", "text") in _TEXT_PARTS


def _read_tool(given: Any, place: str) -> dict[str, Any]:
    tool: dict[str, Any] = _decoded(given, dict, f"{place}: an item of 'tools'")
    if isinstance(schema := function_of(tool).get("parameters"), str) and schema.lstrip().startswith("{"):
        function_of(tool)["parameters"] = _decoded(schema, dict, f"{place}: a tool's 'parameters'")
    return tool


def _read_call(call: Any, place: str) -> dict[str, Any]:
    if not (isinstance(call, dict) and isinstance(name := function_of(call).get("name"), str) and name):
        raise UserError(f"{place} has a tool call without a 'name'.")
    arguments: Any = next(filter(None, map(function_of(call).get, _ARGUMENTS)), {})
    return with_arguments(call, _decoded(arguments, dict, f"{place}: the 'arguments' of {name}"))


def _decoded(value: Any, kind: type, what: str) -> Any:
    """Decodes a value that may be stored as a JSON string, as chat services and tables do, and checks its type."""
    try:
        while isinstance(value, str):
            value = json.loads(value)
    except ValueError as error:
        raise UserError(f"{what} is a string that is not valid JSON ({error}).") from None
    if not isinstance(value, kind):
        raise UserError(f"{what} should be {'an object' if kind is dict else 'a list'}.")
    return value

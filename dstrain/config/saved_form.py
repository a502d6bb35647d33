"""A config as a run keeps it: without credentials, and with references in place of values from the environment."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import PrivateAttr

from dstrain.config.environment import REFERENCE, KeyPath
from dstrain.config.schema import Config
from dstrain.config.secret_names import is_secret
from dstrain.config.secrets import HIDDEN, has_hidden, hide_secrets, leaves

_ABSENT = object()


class LoadedConfig(Config):
    """A config that knows which of its values came from the environment."""

    _references: dict[KeyPath, tuple[str, Any]] = PrivateAttr(default_factory=dict)

    def note_references(self, references: dict[KeyPath, str]) -> None:
        tree = self.model_dump(mode="json")
        self._references = {path: (text, _at(tree, path)) for path, text in references.items()}


def saved_tree(config: Config) -> dict[str, Any]:
    """Returns the content of `configs/config.yaml`."""
    tree = config.model_dump(mode="json")
    references = dict(_unchanged_references(config, tree))
    return dict(_hidden_around(tree, references, lambda path: _hide_around_names(references[path])))


def identifying_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that a checkpoint stores, by dotted key, so that a resume can detect changes."""
    tree = config.model_dump(mode="json", exclude={"deepspeed"})
    references = dict(_unchanged_references(config, tree))

    def stand_in(path: KeyPath) -> Any:
        value, text = _at(tree, path), references[path]
        if has_hidden(hide_secrets(value)) or any(is_secret(name, value) for name in (*path, *REFERENCE.findall(text))):
            return HIDDEN
        if not isinstance(value, str):
            return value
        if "params" in path and ("/" in value or os.path.exists(value)):
            return HIDDEN  # a path may differ between machines
        # Sixteen bits show a change, and give nothing away if the value is a credential after all.
        return f"{text} (digest {hashlib.sha256(value.encode()).hexdigest()[:4]})"

    return dict(leaves(_hidden_around(tree, references, stand_in, within_secrets=False)))


def comparable_settings(then: dict[str, Any], now: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Drops from both dicts the settings that differ only in hidden parts. Earlier versions hid other parts."""
    then = {key: _hidden_at(key, value) for key, value in then.items()}
    hidden = tuple(f"{key}." for side in (then, now) for key, value in side.items() if value == HIDDEN)

    def is_comparable(key: str) -> bool:
        first, second = str(then.get(key)), str(now.get(key))
        return not (f"{key}.".startswith(hidden) or _could_be(first, second) or _could_be(second, first))

    return {k: v for k, v in then.items() if is_comparable(k)}, {k: v for k, v in now.items() if is_comparable(k)}


def _hidden_at(key: str, value: Any) -> Any:
    return HIDDEN if any(is_secret(name, value) for name in key.split(".")) else hide_secrets(value)


def _could_be(hidden: str, other: str) -> bool:
    """Whether `hidden` is `other` with some parts hidden."""
    pattern = ".*".join(map(re.escape, hidden.split(HIDDEN)))
    return HIDDEN in hidden and bool(re.fullmatch(pattern, other, re.DOTALL))


def _unchanged_references(config: Config, tree: dict[str, Any]) -> Iterator[tuple[KeyPath, str]]:
    """Yields the path and text of each `${env:NAME}` reference whose setting has not changed since loading."""
    for path, (text, value) in config._references.items() if isinstance(config, LoadedConfig) else []:
        if value is not _ABSENT and _at(tree, path) == value:
            yield path, text


def _hidden_around(
    tree: Any, references: dict[KeyPath, str], stand_in: Callable[[KeyPath], Any], within_secrets: bool = True
) -> Any:
    """Like `hide_secrets`, but puts `stand_in(path)` at each reference. A hidden mapping with one keeps its keys."""

    def merge(plain: Any, hidden: Any, path: KeyPath) -> Any:
        if path in references:
            return stand_in(path)
        if not any(other[: len(path)] == path for other in references) or (hidden == HIDDEN and not within_secrets):
            return hidden
        keys = list(plain) if isinstance(plain, dict) else list(range(len(plain)))
        below = [HIDDEN] * len(keys) if hidden == HIDDEN else hidden.values() if isinstance(hidden, dict) else hidden
        merged = {key: merge(plain[key], item, (*path, key)) for key, item in zip(keys, below, strict=True)}
        return merged if isinstance(plain, dict) else list(merged.values())

    return merge(tree, hide_secrets(tree), ())


def _hide_around_names(text: str) -> str:
    """Hides credentials in the literal parts of a text that also has `${env:NAME}` references."""
    text = re.sub(r"(?<=\}:)[^/@\s$]+(?=@)", HIDDEN, text)
    return "".join(part if REFERENCE.fullmatch(part) else hide_secrets(part) for part in re.split(r"(\$\{.*?\})", text))


def _at(tree: Any, path: KeyPath) -> Any:
    try:
        for key in path:
            tree = tree[key]
    except (LookupError, TypeError):
        return _ABSENT
    return tree

"""Pydantic's validation errors as lines that name the key and the cause."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from dstrain.config.secret_names import is_secret
from dstrain.config.secrets import hide_secrets
from dstrain.errors import suggest


def describe(error: ValidationError, annotation: Any, value: Any, prefix: str = "") -> str:
    """Formats `error` as one line for each key of `value` that does not fit `annotation`."""
    causes: dict[str, list[str]] = {}
    found: dict[str, str] = {}
    for problem in error.errors():
        path = [hide_secrets(name) for name in _key_path(problem["loc"], value)]
        if problem["type"] == "missing":
            path.append(str(problem["loc"][-1]))
        key = ".".join(filter(None, [prefix, *path])) or "the config"
        if problem["type"] == "extra_forbidden":
            cause = f"unknown key. {_suggest_key(path, annotation)}".strip()
        elif problem["type"] == "missing":
            cause = "is required."
        else:
            cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            cause = "should be a mapping" if problem["type"] == "model_type" else cause
            wrong = problem["input"]
            shown = not (isinstance(wrong, dict) or any(is_secret(name, wrong) for name in key.split(".")))
            found[key] = f" (found {hide_secrets(wrong)!r:.80})." if shown else "."
        causes.setdefault(key, []).append(cause)
    return "\n".join(f"{key}: {', or '.join(dict.fromkeys(why))}{found.get(key, '')}" for key, why in causes.items())


def _key_path(location: Sequence[str | int], value: Any) -> list[str]:
    """The keys of a location, without the names of union members that pydantic mixes in."""
    path = []
    for part in location:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and part in range(len(value))):
            value = value[part]  # type: ignore[index]
            path.append(str(part))
    return path


def _suggest_key(path: list[str], annotation: Any) -> str:
    *parents, word = path
    known = list(_all_keys(annotation))
    here = [part for part in parents if not part.isdigit()]
    siblings = {key[-1] for key in known if key[:-1] == here}
    elsewhere = [key for key in known if key[-1] == word and "parts" not in key]
    if len(elsewhere) == 1:
        return f"Did you mean '{'.'.join(elsewhere[0])}'?"
    if "params" in siblings and not get_close_matches(word, siblings):
        return f"Did you mean '{'.'.join([*parents, 'params', word])}'?"
    return suggest(word, siblings or {key[-1] for key in known})


def _all_keys(annotation: Any) -> Iterator[list[str]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield [name]
            yield from ([name, *rest] for rest in _all_keys(field.annotation))
    for argument in get_args(annotation):
        yield from _all_keys(argument)

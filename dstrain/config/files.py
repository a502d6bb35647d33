"""The files that make up one config: finding them, reading them, and `!include`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

import yaml

from dstrain.config.bundled import find_recipe, recipes
from dstrain.config.remote import Fetched, beside, fetch, fetched, is_url
from dstrain.config.secrets import hide_in_text
from dstrain.config.yaml_text import Composition, compose, construct, part_of, place_of
from dstrain.errors import UserError

MAX_BYTES = 4 * 2**20
MAX_FILES = 64
_WITH_PART = re.compile(r"(.*?\.(?:ya?ml|json))//(.*)", re.IGNORECASE)


def locate(name: str, parent: str | None = None) -> str:
    """Resolves `name` to a path or URL, relative to the file `parent` or else to the working directory."""
    if isinstance(name, Fetched):
        return str(recipes().get(name) or beside(name.url, name))
    if is_url(name):
        return name
    path = os.path.join(os.path.dirname(parent or ""), os.path.expanduser(name))
    if not os.path.isfile(path) and (recipe := find_recipe(name)):
        return str(recipe)
    if not os.path.exists(path) and not os.path.splitext(name)[1]:
        close = get_close_matches(name, [short for full in recipes() for short in (full, full.rpartition("/")[2])], n=1)
        hint = f"Did you mean '{close[0]}'?" if close else "`dstrain recipes` lists them."
        raise UserError(f"{path} is neither a file nor a bundled recipe. {hint}")
    return path


def read_text(origin: str) -> str:
    shown = hide_in_text(origin)
    if origin.partition("?")[0].lower().endswith(".py"):
        raise UserError(f"{shown}: a config is YAML, and is never run. Start from one of `dstrain recipes`.")
    try:
        if is_url(origin):
            content = fetch(origin, MAX_BYTES)
        else:
            with open(origin, "rb") as file:
                content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UserError(f"{shown} is larger than the {MAX_BYTES >> 20} MiB that a config file may have.")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {shown}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{shown} is not UTF-8 text. Save it as UTF-8.") from None


class ConfigFiles:
    """Reads the files of one config, resolves `!include`, and enforces the limits on cycles and file count."""

    def __init__(self) -> None:
        self._composition = Composition(self._include)
        self._included: dict[str, yaml.Node | None] = {}
        self._open: list[str] = []
        self._count = 0

    @contextmanager
    def opened(self, origin: str, relation: str) -> Iterator[Any]:
        """Yields a file's content. Opening the same file again inside the block is reported as a cycle."""
        text = self._enter(origin, relation)
        yield construct(compose(text, origin, self._composition), origin)
        self._open.pop()

    def _enter(self, origin: str, relation: str) -> str:
        if _identity(origin) in map(_identity, self._open):
            raise UserError(hide_in_text(f"the files {relation} each other: {' -> '.join([*self._open, origin])}."))
        self._open.append(origin)
        self._count += 1
        if self._count > MAX_FILES:
            raise UserError(f"{hide_in_text(self._open[0])} is made of more than {MAX_FILES} files.")
        return read_text(origin)

    def _include(self, tag: yaml.ScalarNode) -> yaml.Node:
        """Resolves `!include other.yaml` to that file's content, and `!include other.yaml//a.b.0` to a part of it."""
        parent, place = tag.start_mark.name, place_of(tag.start_mark)
        name, key = found.groups() if (found := _WITH_PART.fullmatch(tag.value)) else (tag.value, "")
        try:
            origin = locate(fetched(name, parent) if is_url(parent) else name, parent)
            text = None if origin in self._included else self._enter(origin, "include")
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        if text is not None:
            self._included[origin] = compose(text, origin, self._composition)
            self._open.pop()
        if (node := part_of(self._included[origin], key)) is None:
            raise UserError(f"{place}: {hide_in_text(origin)} {f'has no {key}' if key else 'is empty'}.")
        return node


def _identity(origin: str) -> str:
    return origin if is_url(origin) else os.path.realpath(origin)

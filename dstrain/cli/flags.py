"""Parses command-line flags and config overrides, which may come in any order."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from dstrain.errors import UserError, suggest


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, usage: str | None = None) -> None:
        super().__init__(f"dstrain {command}", usage, description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    @property
    def flag_names(self) -> list[str]:
        return list(self._option_string_actions)

    def add_config_flags(self) -> None:
        self.add_argument(
            "--config_file", metavar="FILE", help="a YAML file, its URL, or a name from `dstrain recipes`"
        )
        self.add_argument("--trust_config", action="store_true", help="let a config at a URL name any target")

    def parse_with_overrides(
        self, arguments: Sequence[str], is_operand: Callable[[str], bool]
    ) -> tuple[argparse.Namespace, list[tuple[str, Any]]]:
        """Parses flags, and overrides in the form `dotted.key value` or `dotted.key=value`.

        Words for which `is_operand` is true, such as a config's path, are collected in `flags.operands`.
        """
        flags, rest = self.parse_known_args(arguments)
        flags.operands, overrides, words = [], [], iter(rest)
        for word in words:
            key, has_value, text = word.partition("=")
            if key.startswith("-"):
                hint = f"Write it as {key.lstrip('-')}." if "." in key else suggest(key, self.flag_names)
                raise UserError(f"there is no flag {key}. {hint}")
            if is_operand(word):
                flags.operands.append(word)
            elif not has_value and (text := next(words, None)) is None:  # type: ignore[assignment]
                raise UserError(f"the override {key} has no value.")
            else:
                overrides.append((key, parse_value(key, text)))
        return flags, overrides


def parse_value(key: str, text: str) -> Any:
    """Parses an override's value. Only lists, mappings and quoted strings are full YAML: a path may hold :, # or *."""
    from dstrain.config.yaml_text import parse_plain, parse_yaml

    return parse_yaml(text, key) if text.startswith(("[", "{", "'", '"')) else parse_plain(text)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"should be a positive whole number, not '{text}'")
    return int(text)


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"should be a whole number from 0 on, not '{text}'")
    return int(text)


def add_cwd_to_path() -> None:
    """Makes the working directory importable. Call it after dstrain's own imports, which its files must not shadow."""
    sys.path.insert(0, os.getcwd())

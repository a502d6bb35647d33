"""From a file, its bases and the command line's overrides to a checked config."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hjson
from pydantic import ValidationError

from dstrain.config.bundled import deepspeed_configs
from dstrain.config.environment import KeyPath, expand
from dstrain.config.files import ConfigFiles, locate, read_text
from dstrain.config.problems import describe
from dstrain.config.remote import Fetched, refuse, require_harmless, unmarked
from dstrain.config.saved_form import LoadedConfig
from dstrain.config.schema import Config
from dstrain.config.secrets import has_hidden, hide_in_text, leaves, remember_secrets
from dstrain.errors import UserError, suggest

_LENGTHS = {"max_epochs": "max_iterations", "max_iterations": "max_epochs"}

Overrides = Sequence[tuple[str, Any]]


def load_config(source: Path | str, overrides: Overrides = (), *, trusted: bool = False) -> Config:
    """Reads and checks a config.

    Args:
        source: A file, a URL or the name of a bundled recipe.
        overrides: Pairs of a dotted key and its new value.
        trusted: Whether a config from a URL may name code to import and read the environment.
    """
    origin = locate(str(source))
    return finish_config(read_tree(origin), overrides, origin, trusted=trusted)


def read_tree(origin: str) -> dict[str, Any]:
    """Returns a file's content merged with its bases, unchecked."""
    return _read_with_bases(origin, ConfigFiles())


def with_bases(own: dict[str, Any]) -> dict[str, Any]:
    """Merges a config that was given as a dict with its bases, which are found from the working directory."""
    return _inherit(dict(own), None, ConfigFiles())


def finish_config(tree: dict[str, Any], overrides: Overrides, origin: str, *, trusted: bool = False) -> Config:
    """Applies the overrides, substitutes environment variables, and validates the result."""
    origin = hide_in_text(origin)
    if not trusted and isinstance(layout := tree.get("deepspeed"), Fetched) and not _is_layout_name(layout):
        refuse(layout, "deepspeed names a local file")
    for key, value in overrides:
        if key.startswith("deepspeed.") and isinstance(layout := tree.get("deepspeed", "auto"), str):
            layout = str(expand(layout, {}, trusted=trusted, path=("deepspeed",)))
            tree["deepspeed"] = {} if layout == "auto" else read_deepspeed_json(layout)
        _override(tree, key, value)
    if not trusted:
        require_harmless(tree)
    references: dict[KeyPath, str] = {}
    tree = unmarked(expand(tree, references, trusted=trusted))
    remember_secrets(tree)
    if hidden := [key for key, value in leaves(tree) if has_hidden(value) and key != "load_path"]:
        raise UserError(
            f"{origin} was saved without its credentials. Give {', '.join(hidden)} on the command line (for predict, "
            f"as --{hidden[0]} VALUE), or write ${{env:NAME}} in that file to take a value from the environment."
        )
    try:
        config = LoadedConfig.model_validate(tree)
    except ValidationError as error:
        where = f"{origin} or its overrides" if overrides else origin
        raise UserError(f"In {where}:\n{describe(error, Config, tree)}") from None
    config.note_references(references)
    return config


def read_deepspeed_json(name_or_path: str) -> dict[str, Any]:
    bundled = deepspeed_configs()
    in_checkout = {f"ds_configs/{path.name}": path for path in bundled.values() if not os.path.exists(name_or_path)}
    path = (bundled | in_checkout).get(name_or_path, Path(name_or_path).expanduser())
    if not path.is_file():
        hint = suggest(name_or_path, [*bundled, "auto"])
        raise UserError(f"deepspeed: '{name_or_path}' is neither a bundled config nor a file. {hint}")

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise ValueError(f"the key '{key}' stands twice")
            mapping[key] = value
        return mapping

    if not (text := read_text(str(path))).strip():
        raise UserError(f"{path} is empty.")
    try:
        # DeepSpeed reads its files as Hjson, so users' files have comments and trailing commas.
        tree = hjson.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error}.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return tree


def _is_layout_name(text: str) -> bool:
    return text == "auto" or text in deepspeed_configs()


def _read_with_bases(origin: str, files: ConfigFiles) -> dict[str, Any]:
    with files.opened(origin, "inherit from") as own:
        if not isinstance(own, dict):
            problem = "should hold a mapping with keys such as model, dataloader and solver"
            raise UserError(f"{hide_in_text(origin)} {problem}.")
        return _inherit(own, origin, files)


def _inherit(own: dict[str, Any], origin: str | None, files: ConfigFiles) -> dict[str, Any]:
    if isinstance(layout := own.get("deepspeed"), str) and not _is_layout_name(layout):
        if isinstance(layout, Fetched):
            with files.opened(locate(layout), "include") as content:
                own["deepspeed"] = content
        elif origin and os.path.isfile(beside := os.path.join(os.path.dirname(origin), layout)):
            own["deepspeed"] = beside
    bases = own.pop("base", None) or []
    tree: dict[str, Any] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str):
            raise UserError(f"{hide_in_text(origin or 'The config')}: base should name a file, or list several.")
        tree = _merge(tree, _read_with_bases(locate(base, origin), files))
    return _merge(tree, own)


def _merge(base: Any, own: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(own, dict)):
        return own
    inherited = dict(base)
    if "params" in own and own.get("target", base.get("target")) != base.get("target"):
        inherited.pop("params", None)  # they belong to the base's target
    for key, other_key in _LENGTHS.items():
        if own.get(key) is not None:
            inherited.pop(other_key, None)
    merged = inherited | {key: _merge(inherited.get(key), value) for key, value in own.items()}
    own_keys = {key: key for key in own}  # an equal key may be `Fetched` in only one of the two
    return {own_keys.get(key, key): value for key, value in merged.items()}


def _override(tree: dict[str, Any], key: str, value: Any) -> None:
    node: Any = tree
    parts = key.split(".")
    for depth, part in enumerate(parts):
        here = ".".join(parts[:depth])
        slot: Any = part
        if isinstance(node, list):
            if not part.isdecimal() or int(part) > len(node):
                raise UserError(f"{key}: {here} is a list of {len(node)} items, so '{part}' is not an index into it.")
            slot = int(part)
            node.extend([None] * (slot + 1 - len(node)))
        elif not isinstance(node, dict):
            raise UserError(f"{key}: {here} is a single value, with no keys below it.")
        if depth == len(parts) - 1:
            node[slot] = value
            break
        child = node[slot] if isinstance(node, list) else node.get(slot)
        if child is None:
            child = [] if parts[depth + 1].isdecimal() else {}
        elif isinstance(child, str) and parts[depth + 1] in ("target", "params"):
            child = {"target": child}
        # A copy, because a YAML alias may share this node with another key.
        node[slot] = copy.copy(child)
        node = node[slot]
    if parts[:-1] == ["solver"] and parts[-1] in _LENGTHS and value is not None:
        node.pop(_LENGTHS[parts[-1]], None)

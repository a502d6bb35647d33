"""From a file, its bases and the command line's overrides to a checked config."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hjson
from pydantic import ValidationError

from dstrain.config.problems import describe
from dstrain.config.schema import Config
from dstrain.config.secrets import HIDDEN, leaves
from dstrain.config.yaml_text import parse_yaml, read_text
from dstrain.errors import UserError, suggest

DS_CONFIGS = Path(__file__).resolve().parents[2] / "ds_configs"
MAX_FILES = 64
_LENGTHS = {"max_epochs": "max_iterations", "max_iterations": "max_epochs"}

Overrides = Sequence[tuple[str, Any]]


def load_config(path: Path, overrides: Overrides = ()) -> Config:
    return finish_config(_read_with_bases(path, (), []), overrides, str(path))


def finish_config(tree: dict[str, Any], overrides: Overrides, origin: str) -> Config:
    for key, value in overrides:
        if key.startswith("deepspeed.") and isinstance(layout := tree.get("deepspeed", "auto"), str):
            tree["deepspeed"] = {} if layout == "auto" else read_deepspeed_json(layout)
        _override(tree, key, value)
    if hidden := [key for key, value in leaves(tree) if HIDDEN in str(value) and key != "load_path"]:
        raise UserError(f"{origin} was saved without its credentials. Give {', '.join(hidden)} on the command line.")
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        where = f"{origin} or its overrides" if overrides else origin
        raise UserError(f"In {where}:\n{describe(error, Config, tree)}") from None


def read_deepspeed_json(name_or_path: str) -> dict[str, Any]:
    bundled = {path.stem: path for path in DS_CONFIGS.glob("*.json")}
    path = bundled.get(name_or_path, Path(name_or_path).expanduser())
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

    if not (text := read_text(path)).strip():
        raise UserError(f"{path} is empty.")
    try:
        # DeepSpeed reads its files as Hjson, so users' files have comments and trailing commas.
        tree = hjson.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error}.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return tree


def _read_with_bases(path: Path, children: tuple[Path, ...], seen: list[Path]) -> dict[str, Any]:
    if path.resolve() in [child.resolve() for child in children]:
        raise UserError(f"base: the files inherit from each other: {' -> '.join(map(str, [*children, path]))}.")
    seen.append(path)
    if len(seen) > MAX_FILES:
        raise UserError(f"base: {seen[0]} inherits from more than {MAX_FILES} files.")
    own = parse_yaml(read_text(path), str(path))
    if not isinstance(own, dict):
        raise UserError(f"{path} should hold a mapping with keys such as model, dataloader and solver.")
    if isinstance(own.get("deepspeed"), str) and (path.parent / own["deepspeed"]).is_file():
        own["deepspeed"] = str(path.parent / own["deepspeed"])
    bases = own.pop("base", None) or []
    tree: dict[str, Any] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        tree = _merge(tree, _read_with_bases(path.parent / str(base), (*children, path), seen))
    return _merge(tree, own)


def _merge(base: Any, own: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(own, dict)):
        return own
    inherited = dict(base)
    if "params" in own and own.get("target", base.get("target")) != base.get("target"):
        inherited.pop("params", None)  # they were another target's
    for key, rival in _LENGTHS.items():
        if own.get(key) is not None:
            inherited.pop(rival, None)
    return inherited | {key: _merge(inherited.get(key), value) for key, value in own.items()}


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

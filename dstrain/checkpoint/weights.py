"""Opening whatever `--load_path` names as tensors that can be read by name and range."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from dstrain.checkpoint import deepspeed_folder
from dstrain.checkpoint.export import INDEX, exported_step, model_tensors
from dstrain.checkpoint.location import Location
from dstrain.checkpoint.manifest import MANIFEST, DamagedError
from dstrain.checkpoint.pickles import load_pickle
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.store import checkpoints_at
from dstrain.errors import UserError

_WRAPPER_KEYS = ("model", "module", "state_dict", "model_state_dict", "model_state", "net")


@dataclass(frozen=True)
class Weights:
    """Stored tensors that can be read by name and range."""

    origin: Location
    shapes: dict[str, tuple[int, ...]]
    read_into: Callable[[str, int, torch.Tensor], None]
    """`read_into(name, start, out)` fills the flat tensor `out` with the elements of `name` from `start` on."""


def open_weights(path: Location) -> Weights:
    """Opens a run's folder, a checkpoint, a safetensors or pickle file, or a folder that DeepSpeed saved."""
    if path.is_file() and path.name != MANIFEST:
        return _from_file(path)
    if (index := path.parent / (path.name + INDEX)).is_file():
        return _from_file(index)
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    # A run that was extended and then stopped has checkpoints newer than its model.safetensors.
    if checkpoints := checkpoints_at(path):
        return _from_checkpoint(checkpoints)
    if tag := deepspeed_folder.find_tag(path):
        return _from_fragments(tag, deepspeed_folder.read_fragments(tag))
    for name in ("model.safetensors", "model.safetensors" + INDEX, "pytorch_model.bin"):
        if (path / name).is_file():
            return _from_file(path / name)
    raise UserError(f"{path} holds neither a checkpoint nor model.safetensors.")


def _from_checkpoint(newest_first: list[Location]) -> Weights:
    folder, *older = newest_first
    try:
        checkpoint = Checkpoint(folder)
        checkpoint.check_shards()
    except DamagedError as error:
        exported = folder.parent.parent / "model.safetensors"
        if folder.name == f"step_{exported_step(exported)}":
            return open_weights(exported)
        remedy = f" For earlier weights, give --load_path {older[0]}" if older else ""
        raise UserError(f"{folder} is damaged: {error}.{remedy}") from None
    stored = model_tensors(checkpoint)
    shapes = {name: checkpoint.shapes[source] for name, source in stored.items()}

    def read_into(name: str, start: int, out: torch.Tensor) -> None:
        try:
            checkpoint.read_into(stored[name], start, out)
        except DamagedError as error:
            raise UserError(f"{folder} is damaged: {error}.") from None

    return Weights(folder, shapes, read_into)


def _from_file(file: Location) -> Weights:
    if file.name.endswith(INDEX):
        try:
            parts = [file.parent / name for name in sorted(set(json.loads(file.read())["weight_map"].values()))]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{file} is not an index with a weight_map.") from None
    else:
        parts = [file]
    tensors = {name: tensor for part in parts for name, tensor in _tensors_of(part).items()}
    return _from_fragments(file, {name: (tuple(t.shape), [t.detach().reshape(-1)]) for name, t in tensors.items()})


def _tensors_of(file: Location) -> dict[str, torch.Tensor]:
    """Memory-maps the tensors of a safetensors or pickle file, so that a rank reads only what it needs."""
    if not file.is_file():
        raise UserError(f"{file} does not exist.")
    if not file.name.lower().endswith(".safetensors"):
        return _state_dict_in(load_pickle(file), file)
    try:
        with file.on_disk() as path, safe_open(path, "pt") as handle:
            return {name: handle.get_tensor(name) for name in handle.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(f"{file} is not a whole safetensors file: {error}") from None


def _state_dict_in(content: Any, file: Location) -> dict[str, torch.Tensor]:
    if isinstance(content, Mapping):
        for key in _WRAPPER_KEYS:
            if isinstance(content.get(key), Mapping):
                return _state_dict_in(content[key], file)
        if tensors := {str(name): value for name, value in content.items() if isinstance(value, torch.Tensor)}:
            return tensors
    raise UserError(f"{file} holds no state dict, neither by itself nor under one of {', '.join(_WRAPPER_KEYS)}.")


def _from_fragments(origin: Location, tensors: deepspeed_folder.Fragments) -> Weights:
    def read_into(name: str, start: int, out: torch.Tensor) -> None:
        for fragment in tensors[name][1]:
            wanted = fragment[start : start + len(out)]
            out[: len(wanted)].copy_(wanted)
            start, out = max(start - len(fragment), 0), out[len(wanted) :]

    return Weights(origin, {name: shape for name, (shape, _) in tensors.items()}, read_into)

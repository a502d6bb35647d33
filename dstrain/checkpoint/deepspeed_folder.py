"""Reads the weights in a folder written by DeepSpeed's own `save_checkpoint`."""

import math
import re
from collections import defaultdict
from typing import Any

import torch

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.pickles import load_pickle
from dstrain.errors import UserError

# For each name, its shape and the flat fragments that make it up in order. The last may end in padding.
Fragments = dict[str, tuple[tuple[int, ...], list[torch.Tensor]]]


def find_tag(folder: Location) -> Location | None:
    """Returns the folder that has the checkpoint's files, given that folder or its parent."""
    if (folder / "latest").is_file():
        folder = folder / (folder / "latest").read().decode().strip()
    elif len(tags := [child for child in folder.children() if _files(child, "model")]) == 1:
        folder = tags[0]
    return folder if _files(folder, "model") else None


def read_fragments(folder: Location) -> Fragments:
    """Reads all tensors. Trained weights come from the fp32 master copies if there are any."""
    if any(not re.search(r"mp_rank_00_", file.name) for file in _files(folder, "model")):
        raise UserError(f"{folder} holds a model that is split by tensor or pipeline parallelism.")
    models = [load_pickle(file) for file in _files(folder, "model")]
    optimizers = [load_pickle(file)["optimizer_state_dict"] for file in _files(folder, "optim")]
    first = models[0]
    sharded = _files(folder, "model")[0].name.startswith("zero_pp_rank")
    expected = first["dp_world_size"]
    if (optimizers or sharded) and (len(optimizers) != expected or (sharded and len(models) != expected)):
        raise UserError(f"{folder} was written by {expected} ranks, but the files of some are missing.")
    module = {name: value for name, value in (first["module"] or {}).items() if isinstance(value, torch.Tensor)}
    tensors: Fragments = {name: (tuple(value.shape), [value.reshape(-1)]) for name, value in module.items()}
    if sharded:
        tensors |= _stage_three(models, optimizers)
    elif optimizers:
        tensors |= _flat_partitions(tensors, optimizers)
    return tensors | {alias: tensors[name] for alias, name in (first.get("shared_params") or {}).items()}


def _files(folder: Location, kind: str) -> list[Location]:
    files = [file for file in folder.children() if file.name.endswith(f"_{kind}_states.pt")]
    return sorted(files, key=lambda file: [int(number) for number in re.findall(r"\d+", file.name)])


def _flat_partitions(module: Fragments, optimizers: list[dict[str, Any]]) -> Fragments:
    """Collects the fragments of ZeRO stages 1 and 2, which give each rank one slice of each flat parameter group."""
    found: dict[str, list[torch.Tensor]] = defaultdict(list)
    for state in optimizers:
        for flat, places in zip(state["single_partition_of_fp32_groups"], state["param_slice_mappings"], strict=True):
            for name, place in places.items():
                found[name].append(flat.detach().narrow(0, place.attributes["start"], place.attributes["numel"]))
    return {name: (module[name][0], fragments) for name, fragments in found.items()}


def _stage_three(models: list[dict[str, Any]], optimizers: list[dict[str, Any]]) -> Fragments:
    """Collects the fragments of ZeRO stage 3, which gives each rank an equal, padded share of each parameter."""
    tensors: Fragments = {}
    flats = [state["fp32_flat_groups"] for state in optimizers]
    group = offset = 0
    for name, shape in (item for shapes in models[0]["param_shapes"] for item in shapes.items()):
        share = math.ceil(math.prod(shape) / len(flats))
        if share and offset == len(flats[0][group]):
            group, offset = group + 1, 0
        tensors[name] = (tuple(shape), [own[group].detach().narrow(0, offset, share) for own in flats])
        offset += share
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        tensors[name] = (tuple(shape), [model["frozen_param_fragments"][name].reshape(-1) for model in models])
    return tensors

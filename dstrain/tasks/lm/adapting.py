"""Converts weights between models with and without LoRA, so that the model's outputs stay the same."""

import json
from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.manifest import MANIFEST
from dstrain.checkpoint.saved_config import CONFIG, saved_settings
from dstrain.checkpoint.weights import Weights
from dstrain.errors import UserError
from dstrain.tasks.lm.lora import ADAPTER_CONFIG, BASE, DOWN, UP, Adapters, Lora, is_transposed
from dstrain.tasks.lm.pretrained import Readable, Readers, read_whole, reader, readers_for


def adapted(given: Weights, model: Any, base_names: Collection[str], adapters: Adapters | None) -> Readers:
    """Converts the `given` weights for `model`.

    An adapter that `model` has in the same shape is continued, and any other is merged into its layer. Adapters that
    `given` lacks are initialised anew, which changes no output.
    """
    stored, continued = _under_plain_names(given, model, base_names), Readers()
    layers = [name.removesuffix(DOWN) for name in stored if name.endswith(DOWN)]
    scale = _trained_scale(given.origin) if layers else None
    for layer in layers:
        if (name := f"{layer}.weight") not in base_names or not {name, layer + UP} <= stored.keys():
            continue  # it belongs to another model, which is reported when the weights are matched
        down, up = stored.pop(layer + DOWN), stored.pop(layer + UP)
        if adapters and adapters.shapes.get(layer + DOWN) == down[0]:
            factor = scale / adapters.scale if scale else 1.0
            continued |= {layer + DOWN: down, layer + UP: (up[0], partial(_read_scaled, up, factor))}
        elif scale:
            transposed = is_transposed(model.get_submodule(layer))
            stored[name] = stored[name][0], partial(_read_merged, stored[name], down, up, scale, transposed)
        else:
            raise UserError(
                f"{given.origin} holds adapters that must be merged, but no run's {CONFIG} lies beside it to give "
                "their lora_alpha. Give the run's folder, or the same task.params.lora."
            )
    return adapters.around(stored) | continued if adapters else stored


def _under_plain_names(given: Weights, model: Any, base_names: Collection[str]) -> Readers:
    prefix = _wrapper_prefix(given, base_names)
    stored = {name.removeprefix(prefix).replace(BASE, "."): reader(given, name) for name in given.shapes}
    if stored.keys() <= set(base_names) or any(name.endswith(DOWN) for name in stored):
        return stored
    # Published files may name or split tensors otherwise than the model does in memory.
    published = readers_for(model, dict.fromkeys(base_names, True), given)
    return published if len(published) > len(stored.keys() & base_names) else stored


def _read_scaled(weight: Readable, factor: float, start: int, out: Tensor) -> None:
    out.copy_(read_whole(weight).view(-1)[start : start + len(out)] * factor)


def _read_merged(
    weight: Readable, down: Readable, up: Readable, scale: float, transposed: bool, start: int, out: Tensor
) -> None:
    """Reads a weight with its adapter merged in. Only the rows that `out` covers are computed."""
    (_, width), read = weight
    left, right = (read_whole(down).T, read_whole(up).T) if transposed else (read_whole(up), read_whole(down))
    change = left[start // width : (start + len(out)) // width + 1] @ right
    read(start, values := torch.empty(len(out), device="cpu"))
    out.copy_(values + scale * change.view(-1)[start % width :][: len(out)])


def _wrapper_prefix(given: Weights, base_names: Collection[str]) -> str:
    """Returns the prefix that another trainer has put before every name, such as `module.`"""
    longest = sorted(base_names, key=len)[-8:]
    names = [name.replace(BASE, ".") for name in given.shapes]
    found = Counter(name.removesuffix(own) for name in names for own in longest if f".{name}".endswith(f".{own}"))
    return found.most_common(1)[0][0] if found else ""


def _trained_scale(weights: Location) -> float | None:
    """Returns the LoRA scale of the run that holds these weights, or None if it is not recorded."""
    run = weights.parent.parent if (weights / MANIFEST).exists() else weights.parent
    try:
        if (run / CONFIG).exists():
            settings = saved_settings(run)["task"]["params"]["lora"]
        else:
            settings = json.loads((run / ADAPTER_CONFIG).read())
        return Lora(**{key: settings[key] for key in ("r", "lora_alpha", "use_rslora") if key in settings}).scale
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None

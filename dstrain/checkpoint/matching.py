"""Which tensors of a weights file fit a model."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from dstrain.checkpoint.manifest import DamagedError
from dstrain.checkpoint.weights import Weights
from dstrain.errors import UserError, name_some
from dstrain.ops.tensors import named_tensors, put_values

LEAST_SHARE = 0.25
_WRAPPER_PREFIXES = ("", "module.", "model.", "_orig_mod.", "model._orig_mod.", "module.model.", "backbone.")

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Match:
    sources: dict[str, str]
    """The file's name for each tensor of the model that is loaded."""
    reshaped: list[str]
    missing: list[str]
    unused: list[str]

    def problems(self) -> list[str]:
        kinds = {"of another shape, so made anew": self.reshaped, "not in the file, so made anew": self.missing}
        return [f"{len(names)} {kind}: {name_some(names)}" for kind, names in kinds.items() if names]

    def require_whole(self, weights: Weights) -> None:
        if unfit := [name for name in self.reshaped + self.missing if "num_batches_tracked" not in name]:
            raise UserError(
                f"{weights.origin} does not fit the model: it has no {name_some(unfit)} of the right shape."
            )

    def describe(self, weights: Weights) -> str:
        unused = [f"{len(self.unused)} of the file skipped: {name_some(self.unused)}"] if self.unused else []
        return "\n  ".join([f"Loaded {len(self.sources)} tensors from {weights.origin}", *self.problems(), *unused])


def match_weights(weights: Weights, shapes: Shapes, parameters: Collection[str], aliases: Mapping[str, str]) -> Match:
    """Enough of `parameters` must match. `aliases` gives the further names of tied weights, of which a file may hold
    any."""
    candidates = ({name.removeprefix(prefix): name for name in weights.shapes} for prefix in _WRAPPER_PREFIXES)
    offered = max(candidates, key=lambda names: len(names.keys() & shapes.keys()))
    for alias, name in aliases.items():
        if alias in offered:
            offered.setdefault(name, offered.pop(alias))
    sources = {name: offered[name] for name in shapes if weights.shapes.get(offered.get(name, "")) == shapes[name]}
    match = Match(
        sources,
        reshaped=[name for name in shapes if name in offered and name not in sources],
        missing=[name for name in shapes if name not in offered],
        unused=[name for name in offered if name not in shapes],
    )
    sizes = {name: math.prod(shapes[name]) for name in parameters}
    loaded = [size for name, size in sizes.items() if name in sources]
    if len(loaded) < LEAST_SHARE * len(sizes) and sum(loaded) < LEAST_SHARE * sum(sizes.values()):
        raise UserError(
            f"{weights.origin} matches only {len(loaded)} of the model's {len(sizes)} parameters by name and shape.\n"
            f"The file has {name_some(list(weights.shapes))}.\nThe model has {name_some(list(shapes))}."
        )
    return match


def fill_module(module: nn.Module, weights: Weights) -> None:
    """Read all weights of a plain module that is on no engine. They may be on meta."""
    tensors, aliases = named_tensors(module)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    match = match_weights(weights, shapes, dict(module.named_parameters()), aliases)
    match.require_whole(weights)
    for name, source in match.sources.items():
        tensor, values = tensors[name], torch.empty(shapes[name], dtype=tensors[name].dtype)
        try:
            weights.read_into(source, 0, values.view(-1))
        except DamagedError as error:
            raise UserError(f"{weights.origin} is damaged: {error}.") from None
        put_values(tensor, values)

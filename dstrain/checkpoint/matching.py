"""Which tensors of a weights file fit a model."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from dstrain.checkpoint.heads import Shapes
from dstrain.checkpoint.weights import Weights
from dstrain.errors import UserError, name_some
from dstrain.tensors import named_tensors, put_values

LEAST_SHARE = 0.25
_COMPARED_VALUES = 2**16
_WRAPPER_PREFIXES = ("", "module.", "model.", "_orig_mod.", "model._orig_mod.", "module.model.", "backbone.")


@dataclass(frozen=True)
class Match:
    """How the tensors of a weights file correspond to those of a model."""

    sources: dict[str, str]
    """The file's name for each tensor of the model that is loaded."""
    reshaped: dict[str, str]
    """The file's name for each tensor of the model that it has in another shape."""
    missing: list[str]
    unused: list[str]

    @property
    def unfit(self) -> list[str]:
        return [name for name in [*self.reshaped, *self.missing] if "num_batches_tracked" not in name]

    def problems(self) -> list[str]:
        kinds = {"of another shape, so made anew": [*self.reshaped], "not in the file, so made anew": self.missing}
        return [f"{len(names)} {kind}: {name_some(names)}" for kind, names in kinds.items() if names]

    def require_whole(self, weights: Weights, model: nn.Module, may_be_deeper: bool = False) -> None:
        if self.unfit:
            raise UserError(
                f"{weights.origin} does not fit the model: it has no {name_some(self.unfit)} of the right shape."
                + self.hint(model)
            )
        kinds = {_without_numbers(name) for name in self.sources}
        deeper = [name for name in self.unused if _without_numbers(name) in kinds]
        if deeper and not may_be_deeper:
            raise UserError(f"{weights.origin} is of a model with more layers: this one has no {name_some(deeper)}.")

    def hint(self, model: nn.Module) -> str:
        """Returns the model's own advice, if any, on which params would make the file's unused tensors fit."""
        advise = getattr(model, "advice_on_weights", None)
        return f" {advice}" if advise and (advice := advise(self.unused)) else ""

    def describe(self, weights: Weights) -> str:
        unused = [f"{len(self.unused)} of the file skipped: {name_some(self.unused)}"] if self.unused else []
        return "\n  ".join([f"Loaded {len(self.sources)} tensors from {weights.origin}", *self.problems(), *unused])


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<![^.])\d+\.", "N.", name)


def match_weights(weights: Weights, shapes: Shapes, parameters: Collection[str], aliases: Mapping[str, str]) -> Match:
    """Matches the file's tensors to the model's `shapes`, and raises if too few of `parameters` are found.

    `aliases` maps the additional names of tied weights to their first names. A file may use any of them.
    """
    candidates = ({name.removeprefix(prefix): name for name in weights.shapes} for prefix in _WRAPPER_PREFIXES)
    offered = max(candidates, key=lambda names: len(names.keys() & shapes.keys()))
    for alias, name in aliases.items():
        if alias not in offered:
            continue
        if not _are_alike(weights, source := offered.pop(alias), offered.setdefault(name, source)):
            raise UserError(
                f"{weights.origin} has different values for {name} and {alias}, which are one tensor in the model, so "
                "one of them would be lost. Untie them, as tie_word_embeddings: false in model.params does for hf:."
            )
    sources = {name: offered[name] for name in shapes if weights.shapes.get(offered.get(name, "")) == shapes[name]}
    match = Match(
        sources,
        reshaped={name: offered[name] for name in shapes if name in offered and name not in sources},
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


def _are_alike(weights: Weights, first: str, second: str) -> bool:
    """Whether two tensors of the file are equal. Their first values suffice, as untied ones differ throughout."""
    if first == second or weights.shapes[first] != weights.shapes[second]:
        return first == second
    values = torch.empty(2, min(math.prod(weights.shapes[first]), _COMPARED_VALUES), device="cpu")
    weights.read_into(first, 0, values[0])
    weights.read_into(second, 0, values[1])
    return torch.allclose(values[0], values[1], rtol=2**-7, atol=1e-7, equal_nan=True)  # one may be stored in half


def fill_module(module: nn.Module, weights: Weights, *, may_be_deeper: bool = False) -> None:
    """Loads all weights of an unsharded module, which may be on meta. If `may_be_deeper`, extra layers are ignored."""
    tensors, aliases = named_tensors(module)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    match = match_weights(weights, shapes, dict(module.named_parameters()), aliases)
    match.require_whole(weights, module, may_be_deeper)
    for name, source in match.sources.items():
        tensor, values = tensors[name], torch.empty(shapes[name], dtype=tensors[name].dtype)
        weights.read_into(source, 0, values.view(-1))
        put_values(tensor, values)

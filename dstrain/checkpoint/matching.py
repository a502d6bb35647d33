"""Which tensors of a weights file fit a model."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dstrain.checkpoint.weights import Weights
from dstrain.errors import UserError, name_some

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

    def describe(self, weights: Weights) -> str:
        unused = [f"{len(self.unused)} of the file skipped: {name_some(self.unused)}"] if self.unused else []
        return "\n  ".join([f"Loaded {len(self.sources)} tensors from {weights.origin}", *self.problems(), *unused])


def match_weights(weights: Weights, shapes: Shapes, parameters: Collection[str], aliases: Mapping[str, str]) -> Match:
    """`aliases` gives the further names of tied weights, of which a file may hold any."""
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

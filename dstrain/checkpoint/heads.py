"""Which tensors belong to a model's head, the only part that may start fresh when weights are loaded."""

from collections.abc import Mapping
from typing import Any

from torch import nn

_USUAL_NAMES = ("head", "heads", "fc", "classifier", "linear_probe")
_OUTPUT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)

Shapes = Mapping[str, tuple[int, ...]]


def head_tensors(model: nn.Module, shapes: Shapes, stored: Shapes) -> set[str]:
    """Returns the names in `shapes` that belong to the head. `stored` has the file's shapes by the same names."""
    modules = dict(model.named_modules())
    layers = [name for name, module in modules.items() if isinstance(module, _OUTPUT_LAYERS)]
    heads = _declared(model, modules)
    if not heads:
        heads = [name for name in _USUAL_NAMES if name in modules]
        # If no layer's input width has changed, a layer with another number of outputs feeds no other: it is a head.
        weights = {name: key for name in layers if (key := f"{name}.weight") in shapes and key in stored}
        if all(shapes[key][1:] == stored[key][1:] for key in weights.values()):
            heads += [name for name, key in weights.items() if shapes[key] != stored[key]]
    if not heads:
        last = [name for name, module in modules.items() if list(module.parameters(recurse=False))][-1:]
        heads = [name for name in last if isinstance(modules[name], nn.Linear)]
    return {name for name in shapes if any(name.startswith(f"{head}.") for head in heads)}


def _declared(model: Any, modules: dict[str, nn.Module]) -> list[str]:
    """Returns the head modules that a model declares through `pretrained_cfg` or `get_classifier`, as in timm."""
    names = (getattr(model, "pretrained_cfg", None) or {}).get("classifier") or []
    names = [names] if isinstance(names, str) else list(names)
    found = model.get_classifier() if hasattr(model, "get_classifier") else ()
    names += [name for name, module in modules.items() if module in (found if isinstance(found, tuple) else [found])]
    return [name for name in [*names, "linear_probe"] if name in modules]

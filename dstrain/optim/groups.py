"""Per-name rules for rate and decay, layer-wise rate decay, and frozen parts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from dstrain.config.schema import Optimizer, Rule
from dstrain.errors import UserError, suggest
from dstrain.models.blocks import repeated_blocks


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether `name` matches a shell-style pattern. A pattern that names a module matches everything in it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def freeze(key: str, module: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Freezes the matching parameters, and returns the norm layers whose running statistics must be frozen too."""
    _require_matches(key, module, patterns)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if matches(name, patterns):
            parameter.requires_grad_(False)
    norms = ((name, norm) for name, norm in module.named_modules() if isinstance(norm, _NormBase))
    return [norm for name, norm in norms if matches(f"{name}.running_mean", patterns)]


def parameter_groups(
    key: str, module: nn.Module, config: Optimizer, defaults: dict[str, Any], default_rules: Sequence[Rule]
) -> list[dict[str, Any]]:
    """Groups the trained parameters by their settings. No group is empty, as DeepSpeed would drop it."""
    for number, rule in enumerate(config.rules):
        _require_matches(f"{key}.rules.{number}.match", module, rule.match)
    layers = layer_ids(module) if config.layer_decay else {}
    top = max(layers.values(), default=0)
    groups = defaultdict(list)
    for name, parameter in module.named_parameters():
        if not (parameter.requires_grad and parameter.numel()):
            continue
        settings: dict[str, Any] = {}
        for rule in [*config.rules, *default_rules]:
            if matches(name, rule.match) and (rule.max_ndim is None or parameter.ndim <= rule.max_ndim):
                settings = rule.model_dump(exclude={"match", "max_ndim"}, exclude_none=True) | settings
        depth_scale = (config.layer_decay or 1) ** (top - layers.get(name, top))
        settings["lr"] = defaults["lr"] * settings.pop("lr_scale", 1) * depth_scale
        groups[frozenset(settings.items())].append(parameter)
    if not groups:
        raise UserError(f"{key}: every parameter is frozen, so there is nothing to train.")
    return [dict(settings) | {"params": parameters} for settings, parameters in groups.items()]


def layer_ids(model: Any) -> dict[str, int]:
    """Returns each parameter's depth: from the model's `layer_ids`, timm's `group_matcher`, or its repeated blocks."""
    if hasattr(model, "layer_ids"):
        return dict(model.layer_ids())
    if hasattr(model, "group_matcher"):
        from timm.models import group_parameters

        return dict(group_parameters(model, model.group_matcher(coarse=False), reverse=True))
    layers = repeated_blocks(model) or [m for m in model.modules() if list(m.parameters(recurse=False))]
    owners = {parameter: layer for layer in layers for parameter in layer.parameters()}
    ids: dict[str, int] = {}
    depth, previous = -1, model
    for name, parameter in model.named_parameters():
        depth += owners.get(parameter) is not previous
        ids[name], previous = depth, owners.get(parameter)
    return ids


def _require_matches(key: str, module: nn.Module, patterns: Sequence[str]) -> None:
    names = [name for name, _ in module.named_parameters(remove_duplicate=False)]
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            tops = {name.partition(".")[0] for name in names}
            hint = suggest(pattern, tops) or suggest(pattern, names)
            raise UserError(f"{key}: '{pattern}' matches no parameter. {hint}")

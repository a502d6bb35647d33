"""Applying `model.params` to a configuration of transformers, so that each one reaches the model or is refused.

transformers itself silently ignores a setting when the stored configuration has it under another name, in a
nested mapping, or in a list that was derived from it.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from dstrain.config.secrets import leaves
from dstrain.errors import UserError, suggest

Settings = dict[str, Any]

ROPE, TEXT = "rope_parameters", "text_config"
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")
_ROPE_NAMES = (ROPE, "rope_scaling", *_ROPE_BASICS)
_SCALING_KEYS = set(RopeParameters.__annotations__) - {*_ROPE_BASICS, "rope_type", "mrope_section"}
_OLD_NAMES = {"torch_dtype": "dtype"}
_MARKER = 1234.5


def changed_config(kind: Any, stored: Settings, changes: Settings, key: str = "params") -> Any:
    """Returns the configuration that `stored` describes, with `changes` applied and nothing else changed."""
    base = _build(kind, stored)
    changes = _by_own_names(base, _routed_to_text(base, changes), key)
    rope = {name: changes.pop(name) for name in _ROPE_NAMES if name in changes and getattr(base, ROPE, None)}
    settings = {name: value for name, value in stored.items() if _own_name(base, name) not in changes}
    for name, value in changes.items():
        settings[name] = _merged(getattr(base, name, None), stored.get(name), value, f"{key}.{name}")
    settings = _with_lists_derived_anew(kind, stored, settings, key)
    if rope:
        settings = _with_lists_derived_anew(kind, stored, _with_rope(kind, settings, rope, key), key)
    config = _build(kind, settings)
    for name, value in changes.items():
        if _is_overruled(value, found := getattr(config, name, None), getattr(base, name, None)):
            raise UserError(
                f"{key}.{name}: {config.model_type} sets this to {found} from its other settings, so {value} would "
                "have no effect."
            )
    return config


def differences_from_plain_merge(config: Any, stored: Settings, changes: Settings) -> dict[str, tuple[Any, Any]]:
    """Returns the settings to which transformers alone would give another value, each with both values.

    Earlier versions of dstrain merged params that way, so their runs are checked against this.
    """
    try:
        plain = dict(leaves(_build(type(config), stored | changes).to_dict()))
    except Exception:  # its checks raise many types. No run was ever trained with such a model
        return {}
    own = dict(leaves(config.to_dict()))
    names = [name for name in own if plain.get(name) != own[name] and not name.endswith(".type")]
    return {name: (plain.get(name), own[name]) for name in names}


def _build(kind: Any, settings: Settings) -> Any:
    return kind.from_dict(deepcopy(settings))  # it writes into the nested mappings that it is given


def _own_name(config: Any, name: str) -> str:
    return str(config.attribute_map.get(name) or _OLD_NAMES.get(name, name))


def _names(config: Any) -> set[str]:
    return {*config.to_dict(), *config.attribute_map, *_OLD_NAMES, *(_ROPE_NAMES if hasattr(config, ROPE) else ())}


def _routed_to_text(config: Any, changes: Settings) -> Settings:
    """Moves the language model's settings into `text_config`, where a model for text and images reads them."""
    if not isinstance(text := getattr(config, TEXT, None), PreTrainedConfig):
        return changes
    inner = {name: value for name, value in changes.items() if name in _names(text) - {"model_type"}}
    outer = {name: value for name, value in changes.items() if name not in inner or name in _names(config)}
    given = changes.get(TEXT) or {}
    return outer | {TEXT: {**inner, **given}} if inner and isinstance(given, Mapping) else changes


def _by_own_names(config: Any, changes: Settings, key: str) -> Settings:
    """Checks the changes, and renames each to the name under which the configuration stores it."""
    known = _names(config)
    renamed: Settings = {}
    for name, value in changes.items():
        if name not in known:
            hint = suggest(name, known | {"pretrained", "revision"})
            raise UserError(f"{key}.{name} is not a setting of {config.model_type}. {hint}")
        if renamed.setdefault(own := _own_name(config, name), value) != value:
            raise UserError(f"{key}.{name}: {own} is given twice, under two names, as {renamed[own]} and {value}.")
    if renamed.get("dtype") not in (None, "float32"):
        raise UserError(f"{key}.dtype: a model is always built in float32. Set solver.precision instead.")
    if renamed.get("model_type", config.model_type) != config.model_type:
        raise UserError(f"{key}.model_type: the architecture follows from the target, and is {config.model_type}.")
    return renamed


def _merged(present: Any, stored: Any, value: Any, key: str) -> Any:
    """Returns a setting's new value. A nested mapping keeps the entries that `value` does not name."""
    if isinstance(present, PreTrainedConfig) and isinstance(value, Mapping):
        if value.get("model_type", present.model_type) != present.model_type:
            return value
        if not stored:  # the parent may have defaults of its own for it
            usual = type(present)().to_dict()
            stored = {name: own for name, own in present.to_dict().items() if own != usual.get(name)}
        return changed_config(type(present), dict(stored), dict(value), key).to_dict()
    if isinstance(stored, Mapping) and isinstance(value, Mapping) and not key.endswith(("id2label", "label2id")):
        return {**stored, **value}
    return value


def _with_lists_derived_anew(kind: Any, stored: Settings, settings: Settings, key: str) -> Settings:
    """Drops stored lists such as `layer_types` whose source settings changed, so that they are derived again."""

    def derived(name: str, source: Settings) -> Any:
        try:
            return getattr(_build(kind, {other: source[other] for other in source.keys() - {name, *lists}}), name, None)
        except Exception:  # the list is required, or the changes are wrong, which is reported later
            return None

    lists = [name for name, value in stored.items() if isinstance(value, list) and settings.get(name) is value]
    lists = [name for name in lists if "layer" in name]
    renewed = dict(settings)
    for name in lists:
        before, after = derived(name, stored), derived(name, settings)
        if None in (before, after) or before == after:
            continue
        if before != stored[name]:
            raise UserError(f"{key}: the stored {name} would overrule these settings. Give {key}.{name} too.")
        del renewed[name]
    return renewed


def _with_rope(kind: Any, settings: Settings, changes: Settings, key: str) -> Settings:
    """Writes the rotary settings into `rope_parameters`, which takes precedence over their older names."""
    config = _build(kind, settings)
    rope = config.rope_parameters
    by_layer_type = {name: one for name, one in rope.items() if isinstance(one, Mapping)}
    rest = {name: value for name, value in settings.items() if name not in _ROPE_NAMES}
    given: dict[tuple[str, str], Any] = {}
    for name, value in changes.items():
        update = {name: value} if name in _ROPE_BASICS else value or {"rope_type": "default"}
        if not isinstance(update, Mapping):
            raise UserError(f"{key}.{name}: should be a mapping, such as {{rope_type: yarn, factor: 4.0}}.")
        if not by_layer_type:
            updates = {"": update}
        elif update.keys() <= by_layer_type.keys() and all(isinstance(one, Mapping) for one in update.values()):
            updates = dict(update)
        elif name == ROPE or not (updates := dict.fromkeys(_layer_types_reached(kind, rest, name), update)):
            raise UserError(f"{key}.{name}: give {ROPE} for each layer type by name: {', '.join(by_layer_type)}.")
        for layer_type, one in updates.items():
            for setting, wanted in one.items():
                setting = "rope_type" if setting == "type" else setting
                if given.setdefault((layer_type, setting), wanted) != wanted:
                    raise UserError(f"{key}.{name}: {setting} is given twice, with different values.")
    for layer_type, present in (by_layer_type or {"": rope}).items():
        _update_rope(present, {name: value for (own, name), value in given.items() if own == layer_type}, key)
    # Some architectures keep one of these beside `rope_parameters`, and read that one.
    twins = {name: value for (own, name), value in given.items() if not own and name in vars(config)}
    kept = {
        name: value for name, value in (settings | changes).items() if name in _ROPE_BASICS and name in vars(config)
    }
    return rest | kept | twins | {ROPE: rope}


def _layer_types_reached(kind: Any, settings: Settings, name: str) -> list[str]:
    """Returns the layer types that an older rotary name applies to. Gemma 3 leaves out its sliding windows."""
    probe = {"rope_type": "linear", "factor": _MARKER} if name == "rope_scaling" else _MARKER
    rope = _build(kind, settings | {name: probe}).rope_parameters
    return [layer_type for layer_type, one in rope.items() if isinstance(one, Mapping) and _MARKER in one.values()]


def _update_rope(rope: Any, update: Settings, key: str) -> None:
    known = {*RopeParameters.__annotations__, *rope}
    for name in sorted(update.keys() - known):
        raise UserError(f"{key}: {name} is not a rotary setting. {suggest(name, known)}")
    if (rope_type := update.get("rope_type", rope["rope_type"])) != rope["rope_type"]:
        if rope_type not in (types := {"default", *ROPE_INIT_FUNCTIONS}):
            raise UserError(f"{key}: there is no rope_type '{rope_type}'. {suggest(str(rope_type), types)}")
        for name in (*_SCALING_KEYS, "type"):
            rope.pop(name, None)
    if rope_type == "default" and (idle := sorted(update.keys() & _SCALING_KEYS)):
        raise UserError(f"{key}: the rotary setting {idle[0]} has no effect without a rope_type, such as yarn.")
    rope.update(update)


def _is_overruled(value: Any, found: Any, before: Any) -> bool:
    """Whether the configuration ignored a number. Other values are not checked, as architectures may convert them."""
    return isinstance(value, int | float) and found != value and found in (before, None)

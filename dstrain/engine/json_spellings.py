"""Normalises a DeepSpeed JSON, in which many settings have several spellings."""

from typing import Any

from dstrain.config.yaml_text import parse_plain
from dstrain.errors import UserError

_SECTIONS = ("optimizer", "scheduler", "zero_optimization", "torch_autocast", "data_types", "fp16", "bf16")
_DTYPES = {"bfloat16": "bf16", "bfp16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
_TEXT_KEYS = ("path", "name", "dir")


def normalised(content: dict[str, Any], origin: str) -> dict[str, Any]:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    content = _plain(content, "")
    _rename(content, "bfloat16", "bf16", origin)
    if isinstance(stage := content.get("zero_optimization"), bool):
        content["zero_optimization"] = {"stage": int(stage)}
    for name in _SECTIONS:
        if content.get(name) == "auto":
            del content[name]
        section = content.get(name, {})
        if not isinstance(section, dict):
            raise UserError(f"{origin}: {name} should be a JSON object.")
        if section.get("params") == "auto":
            del section["params"]
        if not isinstance(section.get("params", {}), dict):
            raise UserError(f"{origin}: {name}.params should be a JSON object.")
        if section.get("enabled", False) not in (True, False, "auto"):
            raise UserError(f'{origin}: {name}.enabled should be true, false or "auto".')
    for name, field in DeepSpeedZeroConfig.model_fields.items():
        if field.alias:  # such as stage3_max_live_parameters for max_live_parameters
            _rename(content.get("zero_optimization", {}), name, field.alias, origin)
    return content


def _plain(value: Any, key: str) -> Any:
    """Returns a copy without nulls, with quoted numbers and booleans parsed, and with short dtype names."""
    if isinstance(value, dict):
        return {name: _plain(item, str(name)) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item, key) for item in value]
    if isinstance(value, str) and key.endswith(("dtype", "data_type")):
        name = value.lower().removeprefix("torch.")
        return _DTYPES.get(name, name)
    if isinstance(value, str) and not key.endswith(_TEXT_KEYS) and (parsed := parse_plain(value)) is not None:
        value = parsed
    return int(value) if isinstance(value, float) and value.is_integer() and key != "betas" else value


def _rename(section: dict[str, Any], old: str, new: str, origin: str) -> None:
    if old in section and section.setdefault(new, value := section.pop(old)) != value:
        raise UserError(f"{origin}: {old} and {new} are one setting, but differ. Remove one of them.")

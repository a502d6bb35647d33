"""Checks a user's DeepSpeed JSON, and picks out the parts of it that go to DeepSpeed."""

import logging
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from dstrain.config.problems import describe
from dstrain.engine.user_json import UserJson, given
from dstrain.errors import UserError

log = logging.getLogger(__name__)

# dstrain does these jobs itself, so that they work alike on every stage.
_TAKEN_OVER = ("optimizer", "scheduler", "torch_autocast", "fp16", "bf16", "bfloat16", "steps_per_print")
SET_HERE = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
# With these, the weights would no longer be plain fp32 shards that can be stored by name.
_UNSUPPORTED = (
    "tensor_parallel",
    "expert_parallel",
    "sequence_parallel_size",
    "zero_optimization.zenflow",
    "zero_optimization.zero_quantized_nontrainable_weights",
    "zero_optimization.offload_optimizer.super_offload",
    "fp16.fp16_master_weights_and_grads",
    "bf16.bf16_master_weights_and_grads",
    "bf16.bf16_optimizer_states",
    "data_types.buffer_dtype",
    "amp.enabled",
    "compile.deepcompile",
)


def check_keys(user_json: UserJson) -> None:
    for key in _UNSUPPORTED:
        value: Any = user_json.content
        for part in key.split("."):
            value = given(value, part) if isinstance(value, dict) else None
        if value and (key, value) != ("sequence_parallel_size", 1):
            raise UserError(f"{user_json.origin}: dstrain does not support {key}.")
    # DeepSpeed ignores a misspelt key at the top level.
    known = [*_TAKEN_OVER, *SET_HERE, "zero_optimization"]
    for key in user_json.content.keys() - known:
        if close := get_close_matches(key, known, n=1, cutoff=0.85):
            raise UserError(f"{user_json.origin}: unknown key '{key}'. Did you mean '{close[0]}'?")


def passed_on(user_json: UserJson) -> dict[str, Any]:
    """The settings that reach DeepSpeed as the user wrote them."""
    return _without_auto({key: value for key, value in user_json.content.items() if key not in _TAKEN_OVER})


def requested_stage(user_json: UserJson) -> int:
    return int(_parsed_zero(user_json)[1].stage)


def zero_section(user_json: UserJson, stage: int) -> dict[str, Any]:
    """The `zero_optimization` section for a run on `stage`, which may be above the one that the JSON asks for."""
    zero, parsed = _parsed_zero(user_json)
    kept = {key: value for key, value in zero.items() if not key.startswith(("offload_", "cpu_offload"))}
    for key, least in {"offload_optimizer": 1, "offload_param": 3}.items():
        section = getattr(parsed, key)
        if section is None or section.device == "none":
            continue
        if getattr(section, "ratio", 1) != 1:
            raise UserError(f"{user_json.origin}: dstrain does not support a partial zero_optimization.{key}.ratio.")
        if stage < least:
            log.warning(f"zero_optimization.{key} has no effect below ZeRO-{least}.")
        else:
            kept[key] = (zero.get(key) or {}) | {"device": "nvme" if section.device == "nvme" and stage == 3 else "cpu"}
    # The gradient norm is the guard against non-finite updates. Stage 1 reduces once, at the end of an update.
    return kept | {"stage": stage, "compute_grad_norm": True} | ({"overlap_comm": False} if stage < 2 else {})


def _parsed_zero(user_json: UserJson) -> tuple[dict[str, Any], Any]:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    zero = _without_auto(user_json.content.get("zero_optimization", {}))
    try:
        return zero, DeepSpeedZeroConfig(**zero)
    except ValidationError as error:
        problems = describe(error, DeepSpeedZeroConfig, zero, "zero_optimization")
        raise UserError(f"In {user_json.origin}:\n{problems}") from None


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in section.items() if v != "auto"}

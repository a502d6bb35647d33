"""Checks a user's DeepSpeed JSON, and picks out the parts of it that go to DeepSpeed."""

import logging
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from dstrain.config.problems import describe
from dstrain.config.secrets import leaves
from dstrain.engine.user_json import UserJson, explicit_value
from dstrain.errors import UserError, first_line

log = logging.getLogger(__name__)

# dstrain does these jobs itself, so that they work alike on every stage.
_TAKEN_OVER = ("optimizer", "scheduler", "torch_autocast", "fp16", "bf16", "bfloat16", "steps_per_print")
SET_HERE = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
# Sections that would change what is learned, or how the weights are stored, with the name of their feature.
_UNSUPPORTED = {
    "tensor_parallel": "tensor parallelism",
    "expert_parallel": "expert parallelism",
    "sequence_parallel_size": "sequence parallelism",
    "amp": "Apex",
    "hybrid_engine": "the hybrid engine",
    "autotuning": "autotuning",
    "elasticity": "elastic batch sizes",
    "compression_training": "compression",
    "sparse_attention": "sparse attention",
    "progressive_layer_drop": "layer dropping",
    **dict.fromkeys(("curriculum_learning", "data_efficiency"), "DeepSpeed's data sampling"),
    **dict.fromkeys(("nebula", "datastates"), "another checkpoint engine"),
    **dict.fromkeys(
        ("quantization", "weight_quantization", "quantize_training", "eigenvalue", "hifloat8"),
        "DeepSpeed's quantization",
    ),
    "compile.deepcompile": "DeepCompile",
    "fp16.fp16_master_weights_and_grads": "half-precision master weights",
    "bf16.bf16_master_weights_and_grads": "half-precision master weights",
    "bf16.bf16_optimizer_states": "half-precision optimizer state",
    "data_types.buffer_dtype": "half-precision buffers",
    "zero_optimization.legacy_stage1": "the old stage 1",
    "zero_optimization.zenflow": "ZenFlow",
    "zero_optimization.reflow": "Reflow",
    "zero_optimization.offload_optimizer.super_offload": "SuperOffload",
    **{f"zero_optimization.{key}": "MiCS" for key in ("mics_shard_size", "mics_hierarchical_params_gather")},
    **{
        f"zero_optimization.zero_quantized_{what}": "the quantization of ZeRO++"
        for what in ("weights", "gradients", "nontrainable_weights")
    },
}
# Sections that change nothing that is learned, with what does their job here.
_REPLACED = {
    "tensorboard": "--tensorboard",
    "wandb": "--wandb",
    "comet": "--wandb or --mlflow",
    "csv_monitor": "logs/metrics.jsonl",
    "flops_profiler": "--profile",
    "wall_clock_breakdown": "--profile",
    "activation_checkpointing": "solver.activation_checkpointing",
    "deterministic_mode": "solver.deterministic",
    "graph_harvesting": "solver.compile",
    # DeepSpeed would take the root that dstrain puts around a model for one of the small modules.
    "zero_optimization.stage3_module_granularity_threshold": "zero_optimization.leaf_module",
    "data_types.param_dtype": "solver.precision",
}
# The gradients are dense and averaged by dstrain's own scale, and it writes the weights itself.
_WITHOUT_EFFECT = (
    *("sparse_gradients", "prescale_gradients", "gradient_predivide_factor"),
    *(f"zero_optimization.stage3_gather_{width}_weights_on_model_save" for width in ("16bit", "fp16")),
)


def check_keys(user_json: UserJson) -> None:
    """Refuse features that dstrain lacks, and settings that DeepSpeed would refuse later with a traceback."""
    from deepspeed.runtime.config import DeepSpeedConfig

    origin, content = user_json.origin, user_json.content
    for key, feature in _UNSUPPORTED.items():
        if _is_on(key, _at(content, key)):
            raise UserError(f"{origin}: dstrain does not support {feature}, which {key} asks for. Remove that key.")
    # DeepSpeed ignores a misspelt key at the top level.
    known = [*_TAKEN_OVER, *SET_HERE, "zero_optimization"]
    for key in content.keys() - known:
        if close := get_close_matches(str(key), known, n=1, cutoff=0.85):
            raise UserError(f"{origin}: unknown key '{key}'. Did you mean '{close[0]}'?")
    if explicit_value(content.get("data_types"), "grad_accum_dtype") not in (None, "fp32", "bf16", "fp16"):
        raise UserError(f"{origin}: data_types.grad_accum_dtype should be fp32, bf16 or fp16.")
    for key, value in passed_on(user_json).items():
        try:
            if key not in known:
                DeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, key: value})
        except Exception as error:  # its parsers raise errors of every kind
            cause = describe(error, None, value, key) if isinstance(error, ValidationError) else first_line(error)
            hint = "\nTo compile the model, remove that section and set solver.compile: true." * (key == "compile")
            raise UserError(f"{origin}: DeepSpeed does not accept {key}:\n{cause}{hint}") from None
    for key, instead in _REPLACED.items():
        if _is_on(key, _at(content, key)):
            log.warning(f"{origin}: {key} has no effect here. {instead} does that job.")


def passed_on(user_json: UserJson) -> dict[str, Any]:
    """Returns the settings that go to DeepSpeed as the user wrote them."""
    return _without(user_json.content, {*_TAKEN_OVER, *_UNSUPPORTED, *_REPLACED, *_WITHOUT_EFFECT})


def zero_section(user_json: UserJson) -> dict[str, Any]:
    """Returns the `zero_optimization` section to give DeepSpeed: the user's, checked and adjusted to its stage."""
    zero, parsed = _parsed_zero(user_json)
    stage = int(parsed.stage)
    kept = {key: value for key, value in zero.items() if not key.startswith(("offload_", "cpu_offload"))}
    if kept.get("allgather_bucket_size", 0) % 2:  # DeepSpeed insists on an even number
        kept["allgather_bucket_size"] += 1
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
    if stage in (1, 2):  # compiled CUDA kernels assume that weights start at multiples of 16 bytes
        kept["parameter_alignment"] = True
    # The gradient norm is the guard against non-finite updates. Stage 1 reduces once, at the end of an update.
    return kept | {"stage": stage, "compute_grad_norm": True} | ({"overlap_comm": False} if stage < 2 else {})


def _parsed_zero(user_json: UserJson) -> tuple[dict[str, Any], Any]:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    zero = passed_on(user_json).get("zero_optimization", {})
    try:
        return zero, DeepSpeedZeroConfig(**zero)
    except ValidationError as error:
        problems = describe(error, DeepSpeedZeroConfig, zero, "zero_optimization")
        raise UserError(f"In {user_json.origin}:\n{problems}") from None
    except AssertionError as error:  # for an old key beside the one that replaced it
        raise UserError(f"{user_json.origin}: zero_optimization: {first_line(error)}.") from None


def _at(content: dict[str, Any], key: str) -> Any:
    value: Any = content
    for part in key.split("."):
        value = explicit_value(value, part) if isinstance(value, dict) else None
    return value


def _is_on(key: str, value: Any) -> bool:
    """Whether a feature is switched on. Files often include a feature's section with the feature off."""
    if isinstance(value, dict):
        if "enabled" in value:
            return bool(explicit_value(value, "enabled"))
        if key == "tensor_parallel":
            return any(_is_on(name, size) for name, size in leaves(value) if name.endswith("tp_size"))
        return any(_is_on(name, item) for name, item in value.items())
    if key.endswith("_size") and isinstance(value, int):
        return value > (0 if "mics" in key else 1)
    return bool(value) and value != "auto"


def _without(section: dict[str, Any], keys: set[str], above: str = "") -> dict[str, Any]:
    """Returns a copy without the dotted `keys`, and without values that are "auto"."""
    return {
        name: _without(value, keys, f"{above}{name}.") if isinstance(value, dict) else value
        for name, value in section.items()
        if value != "auto" and f"{above}{name}" not in keys
    }

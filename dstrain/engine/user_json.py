"""Bringing the YAML and a DeepSpeed JSON to one view: either may give a setting, and if both do they must agree."""

import math
from typing import Any

from pydantic import BaseModel, ValidationError

from dstrain.config.problems import describe
from dstrain.config.schema import Component, Config, Optimizer, Scheduler
from dstrain.errors import UserError

_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "sgd": "sgd", "lamb": "lamb"}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_HALF_SECTIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16"}
_AUTOCAST_TYPES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}
# These choose an implementation and change nothing that is learned.
_IGNORED_PARAMS = ("torch_adam", "adam_w_mode", "fp32_optimizer_states", "fused")


def given(section: dict[str, Any] | None, key: str) -> Any:
    """A JSON value, or None where it is absent or "auto"."""
    value = (section or {}).get(key)
    return None if value == "auto" else value


class UserJson:
    def __init__(self, content: dict[str, Any], origin: str) -> None:
        self.content, self.origin = content, origin
        self.derived_micro_batch = False
        for name in ("optimizer", "scheduler", "zero_optimization", "torch_autocast", "data_types", *_HALF_SECTIONS):
            if not isinstance(content.get(name, {}), dict):
                raise UserError(f"{origin}: {name} should be a JSON object.")
            if content.get(name, {}).get("enabled", False) not in (True, False, "auto"):
                raise UserError(f'{origin}: {name}.enabled should be true, false or "auto".')

    def merge_into(self, config: Config, world_size: int) -> None:
        """Fill in what the YAML leaves open, except for the schedule, which needs the length of the run."""
        self._merge_batch(config, world_size)
        if (clipping := given(self.content, "gradient_clipping")) is not None:
            if "clip_grad_norm" in config.solver.model_fields_set:
                self.agree("gradient_clipping", clipping, "solver.clip_grad_norm", config.solver.clip_grad_norm or 0)
            self._adopt(config.solver, "clip_grad_norm", clipping, "gradient_clipping")
        for key, name in self._precisions().items():
            if config.solver.precision != "auto":
                self.agree(key, name, "solver.precision", config.solver.precision)
            self._adopt(config.solver, "precision", name, key)
        if "optimizer" in self.content:
            self._merge_optimizer(config)

    def wants_half_weights(self, precision: str, chosen_by_user: bool) -> bool:
        """As in other trainers, "enabled": "auto" follows a precision that the user asked for."""
        switches = [
            self.content.get(key, {}).get("enabled") for key, name in _HALF_SECTIONS.items() if name == precision
        ]
        return True in switches or (chosen_by_user and "auto" in switches)

    def merge_schedule(self, config: Config, total_steps: int, rate: float) -> None:
        if not (section := self.content.get("scheduler")):
            return
        if (kind := section.get("type")) not in _SCHEDULES:
            raise UserError(f"{self.origin}: scheduler.type '{kind}' is not one of {', '.join(_SCHEDULES)}.")
        found = {key: value for key, value in section.get("params", {}).items() if value != "auto"}
        self.agree("scheduler.params.total_num_steps", found.get("total_num_steps"), "the run's length", total_steps)
        self.agree("scheduler.params.warmup_max_lr", found.get("warmup_max_lr"), "solver.optimizer.params.lr", rate)
        params = {"warmup_iterations": found.get("warmup_num_steps"), "warmup_shape": found.get("warmup_type")}
        if floor := found.get("warmup_min_lr"):
            params |= {"warmup_start_factor": floor / rate} | ({"min_lr": floor} if kind == "WarmupDecayLR" else {})
        if kind == "WarmupCosineLR":
            params["warmup_start_factor"] = found.get("warmup_min_ratio")
            params["min_lr"] = found["cos_min_ratio"] * rate if "cos_min_ratio" in found else None
        if "scheduler" not in config.solver.model_fields_set:
            shape = {"warmup_shape": found.get("warmup_type", "log")}
            config.solver.scheduler = Scheduler(target=_SCHEDULES[kind], params=shape)
        self.agree("scheduler.type", _SCHEDULES[kind], "solver.scheduler.target", config.solver.scheduler.target)
        self._merge_params("scheduler", params, config.solver.scheduler)

    def agree(self, json_key: str, json_value: Any, yaml_key: str, yaml_value: Any) -> None:
        numbers = isinstance(json_value, int | float) and isinstance(yaml_value, int | float)
        if json_value is not None and not (
            math.isclose(json_value, yaml_value) if numbers else json_value == yaml_value
        ):
            raise UserError(
                f"{json_key} in {self.origin} says {json_value}, but {yaml_key} says {yaml_value}. "
                'Make them agree, or write "auto" in the JSON.'
            )

    def _precisions(self) -> dict[str, str]:
        sections = _HALF_SECTIONS.items()
        asked = {f"{key}.enabled": name for key, name in sections if given(self.content.get(key), "enabled")}
        if given(autocast := self.content.get("torch_autocast"), "enabled"):
            dtype = str(given(autocast, "dtype") or "bfloat16").removeprefix("torch.")
            asked["torch_autocast.dtype"] = _AUTOCAST_TYPES.get(dtype, dtype)
        if len(set(asked.values())) > 1:
            raise UserError(f"{self.origin}: {' and '.join(asked)} ask for different precisions.")
        return asked

    def _merge_batch(self, config: Config, world_size: int) -> None:
        loader = config.dataloader
        if (micro := given(self.content, "train_micro_batch_size_per_gpu")) is not None:
            if loader.micro_batch_size != "auto":
                self.agree(
                    "train_micro_batch_size_per_gpu", micro, "dataloader.micro_batch_size", loader.micro_batch_size
                )
            self._adopt(loader, "micro_batch_size", micro, "train_micro_batch_size_per_gpu")
        if (total := given(self.content, "train_batch_size")) is not None:
            self.agree("train_batch_size", total, "dataloader.global_batch_size", loader.global_batch_size or total)
            self._adopt(loader, "global_batch_size", total, "train_batch_size")
        passes = given(self.content, "gradient_accumulation_steps")
        if passes is not None and not (isinstance(passes, int) and passes > 0):
            raise UserError(f"{self.origin}: gradient_accumulation_steps should be a positive whole number.")
        if not loader.global_batch_size:
            if micro is not None or (passes and loader.micro_batch_size != "auto"):
                loader.global_batch_size = int(loader.micro_batch_size) * (passes or 1) * world_size
        elif passes:
            if loader.micro_batch_size == "auto":
                loader.micro_batch_size = max(loader.global_batch_size // (passes * world_size), 1)
                self.derived_micro_batch = True
            implied = loader.global_batch_size / (loader.micro_batch_size * world_size)
            source = (
                f"dataloader.global_batch_size over micro-batches of {loader.micro_batch_size} on {world_size} ranks"
            )
            self.agree("gradient_accumulation_steps", passes, source, int(implied) if implied.is_integer() else implied)

    def _merge_optimizer(self, config: Config) -> None:
        section = self.content["optimizer"]
        kind, params = str(section.get("type")).lower(), section.get("params", {})
        if kind not in _OPTIMIZERS:
            raise UserError(f"{self.origin}: optimizer.type '{section.get('type')}' is not Adam, AdamW, SGD or Lamb.")
        # DeepSpeed's Adam decouples its decay unless adam_w_mode is off. Without decay the two are the same.
        target = "adam" if kind == "adam" and params.get("adam_w_mode") is False else _OPTIMIZERS[kind]
        if (peak := given(self.content.get("scheduler", {}).get("params"), "warmup_max_lr")) is not None:
            params = params | {"lr": peak}  # DeepSpeed's schedule overrides the optimizer's rate
        if "optimizer" not in config.solver.model_fields_set:
            defaults = {"weight_decay": 0.0} if given(params, "weight_decay") is None else {}
            config.solver.optimizer = Optimizer(target=target, params=defaults)
        own = config.solver.optimizer
        if not (kind == own.target == "adam" and not given(params, "weight_decay")):
            self.agree("optimizer.type", target, "solver.optimizer.target", own.target)
        self._merge_params("optimizer", {key: given(params, key) for key in params if key not in _IGNORED_PARAMS}, own)

    def _merge_params(self, name: str, params: dict[str, Any], component: Component) -> None:
        for key, value in params.items():
            if value is not None:
                own = component.params.setdefault(key, value)
                self.agree(f"{name}.params ({key})", value, f"solver.{name}.params.{key}", own)

    def _adopt(self, section: BaseModel, field: str, value: Any, json_key: str) -> None:
        try:
            section.__pydantic_validator__.validate_assignment(section, field, value)
        except ValidationError as error:
            raise UserError(f"{self.origin}: {describe(error, None, value, json_key)}") from None

"""Merges a user's DeepSpeed JSON into the config. Either may give a setting, and if both do they must agree."""

import math
from typing import Annotated, Any, Literal, TypeVar

import torch
from pydantic import BaseModel, Field, ValidationError

from dstrain.config.problems import describe
from dstrain.config.schema import (
    Component,
    Config,
    Count,
    Dataloader,
    Fraction,
    Natural,
    NonNegative,
    Optimizer,
    Positive,
    Scheduler,
    Section,
    Solver,
)
from dstrain.engine.json_spellings import normalised
from dstrain.errors import UserError
from dstrain.optim.optimizers import base_rate, optimizer_target

_OPTIMIZERS = {
    **{name.lower(): f"torch.optim.{name}" for name in torch.optim.__all__ if name[0].isupper()},
    **{name: name for name in ("adam", "adamw", "sgd", "lamb")},
}
_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# These choose an implementation and change nothing that is learned.
_IGNORED_PARAMS = ("torch_adam", "adam_w_mode", "fp32_optimizer_states", "fused", "set_grad_none")
# dstrain's optimizers have no such settings, and act as DeepSpeed's do with these values.
_FIXED_PARAMS = {"bias_correction": True, "eps_inside_sqrt": False, "max_grad_norm": 0}


class _ScheduleParams(Section):
    """The params of DeepSpeed's three warm-up schedules."""

    total_num_steps: Count | None = None
    warmup_num_steps: Natural | None = None
    warmup_type: Literal["log", "linear"] | None = None
    warmup_min_lr: NonNegative | None = None
    warmup_max_lr: Positive | None = None
    warmup_min_ratio: Fraction | None = None
    cos_min_ratio: Fraction | None = None
    last_batch_iteration: Literal[-1] = -1


class _LossScaling(BaseModel):
    """What dstrain reads of the `fp16` section."""

    loss_scale: NonNegative = 0
    initial_scale_power: Annotated[Natural, Field(le=64)] = 16
    loss_scale_window: Count = 1000
    min_loss_scale: NonNegative = 1


Model = TypeVar("Model", bound=BaseModel)
AnySection = TypeVar("AnySection", bound=Section)
AnyComponent = TypeVar("AnyComponent", bound=Component)


def explicit_value(section: dict[str, Any] | None, key: str) -> Any:
    """Returns a section's value for `key`, or None if it is absent or "auto"."""
    value = (section or {}).get(key)
    return None if value == "auto" else value


class UserJson:
    """A user's DeepSpeed JSON, normalised and checked. `origin` names it in messages."""

    def __init__(self, content: dict[str, Any], origin: str) -> None:
        self.content, self.origin = normalised(content, origin), origin
        self.derived_micro_batch = False
        self.fp16 = self._checked(_LossScaling, "fp16", self.content.get("fp16", {}))
        scheduler = self.content.get("scheduler", {})
        if str(kind := explicit_value(scheduler, "type")) not in (*_SCHEDULES, "None"):
            raise UserError(
                f"{origin}: dstrain does not support the scheduler.type {kind}, only {', '.join(_SCHEDULES)}. "
                "Remove the section, and set solver.scheduler."
            )
        self._schedule = self._checked(_ScheduleParams, "scheduler.params", scheduler.get("params", {}))

    def merged_into(self, config: Config, data_size: int) -> Config:
        """Returns the config with the JSON's values for the settings that it leaves open."""
        loader, solver = self._merged_batch(config.dataloader, data_size), config.solver
        if (clipping := explicit_value(self.content, "gradient_clipping")) is not None:
            if "clip_grad_norm" in solver.model_fields_set:
                self.agree("gradient_clipping", clipping, "solver.clip_grad_norm", solver.clip_grad_norm or 0)
            solver = self._adopt(solver, "clip_grad_norm", clipping, "gradient_clipping")
        for key, name in self._precisions(solver.precision).items():
            if solver.precision == "auto":
                solver = self._adopt(solver, "precision", name, key)
            self.agree(key, name, "solver.precision", "bf16" if solver.precision == "fp8" else solver.precision)
        group = explicit_value(self.content.get("zero_optimization"), "zero_hpz_partition_size")
        if isinstance(group, int) and group > 1 and (data_size % group or solver.parts):
            raise UserError(
                f"{self.origin}: zero_optimization.zero_hpz_partition_size is {group}. It must divide the {data_size} "
                "ranks, and works only for a task with one optimizer. Remove that key."
            )
        optimizer = self._merged_optimizer(solver) if "optimizer" in self.content else solver.optimizer
        optimizer = self._with_param(optimizer, "lr", "scheduler.params.warmup_max_lr", self._schedule.warmup_max_lr)
        solver = solver.changed({"optimizer": optimizer})
        if self.content.get("scheduler"):
            solver = solver.changed({"scheduler": self._merged_scheduler(solver)})
        return config.changed({"dataloader": loader, "solver": solver})

    def require_run_length(self, total_steps: int) -> None:
        self.agree("scheduler.params.total_num_steps", self._schedule.total_num_steps, "the run's length", total_steps)

    def wants_half_weights(self, precision: str, chosen_by_user: bool) -> bool:
        """Whether the JSON enables `precision`. As in other trainers, "auto" enables one that the user has chosen."""
        switch = self.content.get(precision, {}).get("enabled")
        return bool(chosen_by_user if switch == "auto" else switch)

    def _merged_scheduler(self, solver: Solver) -> Scheduler:
        section, found, own = self.content["scheduler"], self._schedule, solver.scheduler
        kind, rate = explicit_value(section, "type"), base_rate(optimizer_target("solver.optimizer", solver.optimizer))
        if kind and "scheduler" not in solver.model_fields_set:
            defaults: dict[str, Any] = {"warmup_shape": found.warmup_type or "log"}
            if "warmup_num_steps" not in section.get("params", {}):
                defaults["warmup_iterations"] = 1000  # as in DeepSpeed
            own = Scheduler(target=_SCHEDULES[kind], params=defaults)
        self.agree("scheduler.type", _SCHEDULES.get(kind), "solver.scheduler.target", own.target)
        floor = found.warmup_min_lr or None
        for json_key, key, value in [
            ("warmup_num_steps", "warmup_iterations", found.warmup_num_steps),
            ("warmup_type", "warmup_shape", found.warmup_type),
            ("warmup_min_lr", "warmup_start_factor", floor / rate if floor and rate else None),
            ("warmup_min_lr", "min_lr", floor if kind == "WarmupDecayLR" else None),
            ("warmup_min_ratio", "warmup_start_factor", found.warmup_min_ratio),
            ("cos_min_ratio", "min_lr", found.cos_min_ratio and found.cos_min_ratio * rate),
        ]:
            own = self._with_param(own, key, f"scheduler.params.{json_key}", value)
        return own

    def agree(self, json_key: str, json_value: Any, yaml_key: str, yaml_value: Any) -> None:
        """Raises an error if the JSON has a value that differs from the config's."""
        numbers = isinstance(json_value, int | float) and isinstance(yaml_value, int | float)
        same = math.isclose(json_value, yaml_value) if numbers else json_value == yaml_value
        if json_value is not None and not same:
            raise UserError(
                f"{json_key} in {self.origin} says {json_value}, but {yaml_key} says {yaml_value}. "
                'Make them agree, or write "auto" in the JSON.'
            )

    def _precisions(self, in_yaml: str) -> dict[str, str]:
        asked = {
            f"{name}.enabled": name for name in ("bf16", "fp16") if explicit_value(self.content.get(name), "enabled")
        }
        if explicit_value(autocast := self.content.get("torch_autocast"), "enabled"):
            if dtype := explicit_value(autocast, "dtype"):
                asked["torch_autocast.dtype"] = str(dtype)
            elif not asked:
                asked["torch_autocast.enabled"] = "fp16" if in_yaml == "fp16" else "bf16"
        if len(set(asked.values())) > 1:
            raise UserError(f"{self.origin}: {' and '.join(asked)} ask for different precisions.")
        return asked

    def _merged_batch(self, loader: Dataloader, data_size: int) -> Dataloader:
        if (micro := explicit_value(self.content, _MICRO_BATCH)) is not None:
            if loader.micro_batch_size != "auto":
                self.agree(_MICRO_BATCH, micro, "dataloader.micro_batch_size", loader.micro_batch_size)
            loader = self._adopt(loader, "micro_batch_size", micro, _MICRO_BATCH)
        if (total := explicit_value(self.content, "train_batch_size")) is not None:
            self.agree("train_batch_size", total, "dataloader.global_batch_size", loader.global_batch_size or total)
            loader = self._adopt(loader, "global_batch_size", total, "train_batch_size")
        passes = explicit_value(self.content, "gradient_accumulation_steps")
        if passes is not None and not (isinstance(passes, int) and passes > 0):
            raise UserError(f"{self.origin}: gradient_accumulation_steps should be a positive whole number.")
        if not loader.global_batch_size:
            if micro is not None or (passes and loader.micro_batch_size != "auto"):
                loader = loader.changed({"global_batch_size": int(loader.micro_batch_size) * (passes or 1) * data_size})
        elif passes:
            total = loader.global_batch_size
            if loader.micro_batch_size == "auto":
                loader = loader.changed({"micro_batch_size": max(total // (passes * data_size), 1)})
                self.derived_micro_batch = True
            implied = total / (int(loader.micro_batch_size) * data_size)
            source = (
                f"dataloader.global_batch_size over micro-batches of {loader.micro_batch_size} on {data_size} ranks"
            )
            self.agree("gradient_accumulation_steps", passes, source, int(implied) if implied.is_integer() else implied)
        return loader

    def _merged_optimizer(self, solver: Solver) -> Optimizer:
        section, own = self.content["optimizer"], solver.optimizer
        kind, params = str(explicit_value(section, "type") or "").lower(), section.get("params", {})
        if kind and kind not in _OPTIMIZERS:
            raise UserError(
                f"{self.origin}: dstrain does not support the optimizer.type {section['type']}, only Lamb and those of "
                "torch.optim. Remove the section, and set solver.optimizer."
            )
        # DeepSpeed's Adam decouples its decay unless adam_w_mode is off. Without decay the two are the same.
        target = "adamw" if kind == "adam" and params.get("adam_w_mode", True) else _OPTIMIZERS.get(kind)
        if target and "optimizer" not in solver.model_fields_set:
            no_decay = target == "adamw" and explicit_value(params, "weight_decay") is None
            own = Optimizer(target=target, params={"weight_decay": 0.0} if no_decay else {})
        own_target = _OPTIMIZERS.get(own.target.removeprefix("torch.optim.").lower(), own.target)
        if not (kind == own_target == "adam" and not explicit_value(params, "weight_decay")):
            self.agree("optimizer.type", target, "solver.optimizer.target", own_target)
        for key in params:
            if key in _FIXED_PARAMS and explicit_value(params, key) not in (None, _FIXED_PARAMS[key]):
                raise UserError(f"{self.origin}: dstrain does not support optimizer.params.{key}: {params[key]}.")
            overridden = key == "lr" and self._schedule.warmup_max_lr  # as DeepSpeed's schedule does
            if not (key in _IGNORED_PARAMS or key in _FIXED_PARAMS or overridden):
                own = self._with_param(own, key, f"optimizer.params.{key}", explicit_value(params, key))
        return own

    def _with_param(self, component: AnyComponent, key: str, json_key: str, value: Any) -> AnyComponent:
        """Sets a param of the optimizer or scheduler to the JSON's `value`, which must agree with the config's."""
        if value is None:
            return component
        params = component.params | {key: component.params.get(key, value)}
        self.agree(json_key, value, f"solver.{type(component).__name__.lower()}.params.{key}", params[key])
        return component.changed({"params": params})

    def _checked(self, model: type[Model], name: str, section: dict[str, Any]) -> Model:
        section = {key: value for key, value in section.items() if value != "auto"}
        try:
            return model.model_validate(section)
        except ValidationError as error:
            raise UserError(f"In {self.origin}:\n{describe(error, model, section, name)}") from None

    def _adopt(self, section: AnySection, field: str, value: Any, json_key: str) -> AnySection:
        """Validates the JSON's `value`, and returns the config section with it."""
        try:
            return section.changed({field: getattr(section.model_validate({field: value}), field)})
        except ValidationError as error:
            raise UserError(f"{self.origin}: {describe(error, None, value, json_key)}") from None

"""Resolves a run's precision, ZeRO stage and offload, and builds the JSON that DeepSpeed gets."""

import copy
import logging
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dstrain.config.loading import read_deepspeed_json
from dstrain.config.schema import Config, Solver
from dstrain.distributed.parallel_dims import ParallelDims
from dstrain.engine.footprint import ParameterCounts, with_sizes
from dstrain.engine.precision import LossScale, Precision, best_precision, require_hardware
from dstrain.engine.user_json import UserJson, explicit_value
from dstrain.engine.zero_config import SET_HERE, check_keys, passed_on, zero_section
from dstrain.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class Layout:
    """How a run uses the hardware: its device, precision, ZeRO settings and parallel dimensions."""

    device: torch.device
    precision: Precision
    user_json: UserJson
    zero: dict[str, Any]
    dims: ParallelDims = field(default_factory=ParallelDims)
    weights: str = "auto"
    """`solver.weights`. With `auto`, the plan settles `precision.half_weights`."""
    _swap_folder: tempfile.TemporaryDirectory[str] | None = None

    @property
    def stage(self) -> int:
        return int(self.zero["stage"])

    def __str__(self) -> str:
        offloads = [f"{key} to {self.zero[key]['device']}" for key in self.zero if key.startswith("offload_")]
        count = f"{self.dims.data_size} {self.device.type.upper()} rank{'s' * (self.dims.data_size > 1)}"
        return ", ".join([count, f"ZeRO-{self.stage}", *offloads, str(self.precision)])

    @property
    def widths(self) -> tuple[int, int]:
        """The bytes of a working weight, and of a gradient as it is accumulated."""
        width = self.precision.weight_type.itemsize
        in_fp32 = explicit_value(self.user_json.content.get("data_types"), "grad_accum_dtype") in (None, "fp32")
        return width, 4 if in_fp32 or not self.stage else width

    def as_bundled(self, name: str) -> "Layout":
        """Returns this layout with the ZeRO settings of a bundled JSON, such as zero2."""
        user_json = UserJson(read_deepspeed_json(name), name)
        return replace(self, user_json=user_json, zero=zero_section(user_json))

    def with_half_weights(self, half: bool) -> "Layout":
        return replace(self, precision=replace(self.precision, half_weights=half))

    def loss_scale(self) -> LossScale:
        if self.precision.name != "fp16":
            return LossScale()
        fp16 = self.user_json.fp16
        if fp16.loss_scale:
            return LossScale(float(fp16.loss_scale))
        return LossScale(2.0**fp16.initial_scale_power, fp16.loss_scale_window, fp16.min_loss_scale or 1.0)

    def deepspeed_json(self, module: nn.Module, micro_batch: int, accumulation: int, clip: float) -> dict[str, Any]:
        """Returns the JSON for one part's engine: the user's settings, with those that dstrain controls."""
        content = passed_on(self.user_json)
        batches = [micro_batch * accumulation * self.dims.data_size, micro_batch, accumulation]
        # Stage 0 is clipped by its engine. Left out, the key would mean clipping at 1.
        content |= dict(zip(SET_HERE, [*batches, clip if self.stage else 0.0], strict=True))
        content |= {
            "zero_optimization": self._sized_zero(module),
            "managed_gradient_accumulation": False,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "gradient_allreduce_op": "mean",
            "timers": {"throughput": {"enabled": False}},
        }
        data_types = content.pop("data_types", {})
        if self.precision.half_weights and self.stage:  # on stage 0 dstrain keeps the masters
            content[self.precision.name] = {"enabled": True} | {"fp16": {"loss_scale": 1}}.get(self.precision.name, {})
            content["data_types"] = {"grad_accum_dtype": "fp32"} | data_types
            if content["data_types"]["grad_accum_dtype"] == "fp32":
                content.setdefault("communication_data_type", "fp32")
        return dict(content)

    def close(self) -> None:
        if self._swap_folder:
            self._swap_folder.cleanup()

    def _sized_zero(self, module: nn.Module) -> dict[str, Any]:
        sizes = [parameter.numel() for parameter in module.parameters()]
        zero = with_sizes(copy.deepcopy(self.zero), ParameterCounts.of(module), self.dims.data_size)
        for key, section in zero.items():
            if key.startswith("offload_") and section["device"] == "nvme":
                section["nvme_path"] = tempfile.mkdtemp(dir=self._swap_space(section.get("nvme_path")))
                if key == "offload_param":
                    section.setdefault("buffer_size", max(sizes) + 1024)
                    section.setdefault("buffer_count", min(len(sizes), 16) + 2)
        return zero

    def _swap_space(self, parent: str | None) -> str:
        """Returns a private swap folder. DeepSpeed names swap files only by rank, so two runs would share them."""
        if not self._swap_folder:
            from deepspeed.ops.op_builder import AsyncIOBuilder

            if not AsyncIOBuilder().is_compatible(verbose=False):
                raise UserError("deepspeed: NVMe offload needs a C++ compiler and libaio (Debian: libaio-dev).")
            log.info("NVMe offload compiles DeepSpeed's I/O operator on first use, which takes a few minutes.")
            try:
                Path(parent or tempfile.gettempdir()).mkdir(parents=True, exist_ok=True)
                self._swap_folder = tempfile.TemporaryDirectory(prefix="dstrain-swap-", dir=parent)
            except OSError as error:
                raise UserError(f"deepspeed: cannot write to the nvme_path {parent}: {error.strerror}.") from None
        return self._swap_folder.name


def resolve_layout(
    config: Config, device: torch.device, dims: ParallelDims, *, amp: bool = False, imagined: bool = False
) -> tuple[Config, Layout]:
    """Returns the config, completed with the settings that only its DeepSpeed JSON gives, and its layout.

    `deepspeed: auto` gives stage 0, until the planner chooses. `amp` is the flag `--amp`. With `imagined`, the layout
    is for the GPUs of another machine, and this one's are not checked.
    """
    best = "bf16" if imagined else best_precision(device)
    if amp and config.solver.precision in ("auto", "fp32"):
        config = config.changed({"solver.precision": "fp16" if best == "fp16" else "bf16"})
    if isinstance(source := "zero0" if config.deepspeed == "auto" else config.deepspeed, str):
        user_json = UserJson(read_deepspeed_json(source), source)
        if Path(source).is_file() and config.deepspeed != "auto":
            config = config.changed({"deepspeed": user_json.content})  # the saved config must stand alone
    else:
        user_json = UserJson(source, "the deepspeed section")
    check_keys(user_json)
    config = user_json.merged_into(config, dims.data_size)
    precision, weights = _precision(config.solver, user_json, best)
    if not imagined:
        require_hardware(precision, device)
    return config, Layout(device, precision, user_json, zero_section(user_json), dims, weights)


def _precision(solver: Solver, user_json: UserJson, best: str) -> tuple[Precision, str]:
    """Returns the precision, and `solver.weights` with `auto` resolved as far as the JSON decides it."""
    chosen, weights = solver.precision != "auto", solver.weights
    fp8 = solver.precision == "fp8"
    name = "bf16" if fp8 else solver.precision if chosen else "bf16" if (best, weights) == ("fp32", "half") else best
    if user_json.wants_half_weights(name, chosen):
        if weights == "fp32":
            raise UserError(f"{name}.enabled in {user_json.origin} asks for half weights, but solver.weights is fp32.")
        weights = "half"
    elif weights == "auto" and (name == "fp32" or _asks_for_autocast(user_json, name)):
        weights = "fp32"
    return Precision(name, weights == "half", fp8), weights


def _asks_for_autocast(user_json: UserJson, precision: str) -> bool:
    enabled = {key: explicit_value(user_json.content.get(key), "enabled") for key in ("torch_autocast", precision)}
    return bool(enabled["torch_autocast"]) or enabled[precision] is False

"""How a run is laid over the hardware, and the JSON that tells DeepSpeed so."""

import copy
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dstrain.config.loading import read_deepspeed_json
from dstrain.config.schema import Config
from dstrain.engine.footprint import Elements, with_sizes
from dstrain.engine.precision import LossScale, Precision, best_precision, require_hardware
from dstrain.engine.user_json import UserJson, given
from dstrain.engine.zero_config import SET_HERE, check_keys, passed_on, requested_stage, zero_section
from dstrain.errors import UserError
from dstrain.ops import ranks

log = logging.getLogger(__name__)


@dataclass
class Layout:
    device: torch.device
    precision: Precision
    user_json: UserJson
    zero: dict[str, Any]
    _swap_folder: tempfile.TemporaryDirectory[str] | None = None

    @property
    def stage(self) -> int:
        return int(self.zero["stage"])

    def __str__(self) -> str:
        offloads = [f"{key} to {self.zero[key]['device']}" for key in self.zero if key.startswith("offload_")]
        count = f"{ranks.world_size()} {self.device.type.upper()} rank{'s' * (ranks.world_size() > 1)}"
        return ", ".join([count, f"ZeRO-{self.stage}", *offloads, str(self.precision)])

    @property
    def weight_type(self) -> torch.dtype:
        return self.precision.dtype if self.precision.half_weights else torch.float32

    @property
    def widths(self) -> tuple[int, int]:
        """The bytes of a working weight, and of a gradient as it is accumulated."""
        in_fp32 = given(self.user_json.content.get("data_types"), "grad_accum_dtype") == "fp32"
        return self.weight_type.itemsize, 4 if in_fp32 else self.weight_type.itemsize

    def as_bundled(self, name: str) -> "Layout":
        user_json = UserJson(read_deepspeed_json(name), name)
        return Layout(self.device, self.precision, user_json, _zero_section(user_json, self.precision))

    def become(self, other: "Layout") -> None:
        self.user_json, self.zero = other.user_json, other.zero

    def loss_scale(self) -> LossScale:
        if self.precision.name != "fp16":
            return LossScale()
        section = self.user_json.content.get("fp16")
        if fixed := given(section, "loss_scale"):
            return LossScale(float(fixed))
        power = given(section, "initial_scale_power")
        window, minimum = given(section, "loss_scale_window") or 1000, given(section, "min_loss_scale") or 1.0
        return LossScale(2.0 ** (16 if power is None else power), window, minimum)

    def deepspeed_json(self, module: nn.Module, micro_batch: int, accumulation: int, clip: float) -> dict[str, Any]:
        content = passed_on(self.user_json)
        batches = [micro_batch * accumulation * ranks.world_size(), micro_batch, accumulation]
        # Stage 0 is clipped by the learner. Left out, the key would mean clipping at 1.
        content |= dict(zip(SET_HERE, [*batches, clip if self.stage else 0.0], strict=True))
        content |= {
            "zero_optimization": self._sized_zero(module),
            "managed_gradient_accumulation": False,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "gradient_allreduce_op": "mean",
            "timers": {"throughput": {"enabled": False}},
        }
        if self.precision.half_weights:
            content[self.precision.name] = {"enabled": True} | {"fp16": {"loss_scale": 1}}.get(self.precision.name, {})
        return dict(content)

    def close(self) -> None:
        if self._swap_folder:
            self._swap_folder.cleanup()

    def _sized_zero(self, module: nn.Module) -> dict[str, Any]:
        sizes = [parameter.numel() for parameter in module.parameters()]
        zero = with_sizes(copy.deepcopy(self.zero), Elements.of(module), ranks.world_size())
        for key, section in zero.items():
            if key.startswith("offload_") and section["device"] == "nvme":
                section["nvme_path"] = tempfile.mkdtemp(dir=self._swap_space(section.get("nvme_path")))
                if key == "offload_param":
                    section.setdefault("buffer_size", max(sizes) + 1024)
                    section.setdefault("buffer_count", min(len(sizes), 16) + 2)
        return zero

    def _swap_space(self, parent: str | None) -> str:
        """A folder of this rank's own: DeepSpeed names swap files by rank alone, so two runs would share them."""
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


def choose_layout(config: Config, device: torch.device, imagined_gpus: int | None = None) -> Layout:
    """Read `config.deepspeed`, and write into `config` the settings that only the JSON gives. `auto` is stage 0 until
    the plan is made."""
    if isinstance(source := "zero0" if config.deepspeed == "auto" else config.deepspeed, str):
        user_json = UserJson(read_deepspeed_json(source), source)
        if Path(source).is_file() and config.deepspeed != "auto":
            config.deepspeed = user_json.content  # the saved config must stand alone
    else:
        user_json = UserJson(source, "the deepspeed section")
    check_keys(user_json)
    user_json.merge_into(config, imagined_gpus or ranks.world_size())
    chosen = config.solver.precision != "auto"
    name = config.solver.precision if chosen else "bf16" if imagined_gpus else best_precision(device)
    if not imagined_gpus:
        require_hardware(name, device)
    precision = Precision(name, user_json.wants_half_weights(name, chosen))
    return Layout(device, precision, user_json, _zero_section(user_json, precision))


def _zero_section(user_json: UserJson, precision: Precision) -> dict[str, Any]:
    stage = requested_stage(user_json)
    if precision.half_weights:
        fp32_gradients = given(user_json.content.get("data_types"), "grad_accum_dtype") == "fp32"
        if stage < (least := 2 if fp32_gradients else 1):
            # Below that, DeepSpeed uses optimizer wrappers that scale fp16 gradients wrongly or hide the masters.
            log.info(f"Half-precision weights run on ZeRO-{least}, which learns the same as ZeRO-{stage} should.")
            stage = least
    return zero_section(user_json, stage)

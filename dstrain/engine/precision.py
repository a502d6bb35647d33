"""Which number format a run computes in, and the loss scale that fp16 needs."""

import logging
import os
from dataclasses import dataclass

import torch

from dstrain.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
EMULATE_FP16 = "DSTRAIN_EMULATE_FP16"
_REMEDY = 'Use auto, and in a DeepSpeed JSON write "enabled": "auto".'

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Precision:
    """The number format of a run. `name` is fp32, bf16 or fp16."""

    name: str
    half_weights: bool = False
    """Whether the model computes with half-precision copies of fp32 master weights."""
    fp8: bool = False
    """Whether the blocks' linear layers multiply in 8 bits. All else is then bf16."""

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.name]

    @property
    def weight_type(self) -> torch.dtype:
        return self.dtype if self.half_weights else torch.float32

    def autocast(self, device: torch.device, cache: bool = True) -> torch.autocast:
        enabled = self.name != "fp32"
        return torch.autocast(device.type, self.dtype if enabled else None, enabled, cache)

    def __str__(self) -> str:
        mode = "" if self.name == "fp32" else " weights" if self.half_weights else " autocast"
        return "fp8 over " * self.fp8 + self.name + mode


def best_precision(device: torch.device) -> str:
    if _has_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"


def require_hardware(precision: Precision, device: torch.device) -> None:
    name = precision.name
    if precision.fp8 and device.type != "cuda":
        log.warning("A CPU has no fp8 instructions, so fp8 is emulated and slower than bf16.")
    elif precision.fp8 and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(f"solver.precision: {torch.cuda.get_device_name(device)} has no fp8. Use bf16 or auto.")
    if name == "bf16" and not _has_bf16(device):
        if device.type == "cuda":
            raise UserError(f"solver.precision: {torch.cuda.get_device_name(device)} has no bf16. {_REMEDY}")
        log.warning("This CPU has no bf16 instructions, so bf16 is emulated and slower than fp32.")
    if name == "fp16" and device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_fp16_supported():
        if not os.environ.get(EMULATE_FP16):
            raise UserError(f"solver.precision: this CPU has no fp16. {_REMEDY}")
        from deepspeed.accelerator import get_accelerator

        get_accelerator().is_fp16_supported = lambda: True


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN's own answer is yes on every AVX-512 CPU, including those on which it emulates bf16 slowly.
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


@dataclass
class LossScale:
    """The loss scale of fp16. It halves on overflow, and doubles after `window` good updates.

    Without a window it is constant.
    """

    scale: float = 1.0
    window: int | None = None
    minimum: float = 1.0
    good_updates: int = 0

    def update(self, overflowed: bool) -> None:
        if self.window is None:
            return
        self.good_updates = 0 if overflowed else self.good_updates + 1
        if overflowed:
            self.scale = max(self.scale / 2, self.minimum)
        elif self.good_updates >= self.window:
            self.scale, self.good_updates = self.scale * 2, 0

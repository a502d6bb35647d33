"""For one layout, the memory and time of each micro-batch and amount of recomputation."""

from dataclasses import dataclass
from typing import Literal

from dstrain.engine.footprint import Elements, Footprint
from dstrain.engine.layout import Layout
from dstrain.solver.planning.hardware import Hardware
from dstrain.solver.planning.workload import Workload

Recomputation = Literal["none", "full"] | int

# What a prediction may be short by, chiefly through a fragmented heap.
MARGIN = 1.15
# Kernels, plots and the export of weights, which a CPU run has yet to load.
_LATER_LIBRARIES = 120 * 2**20
# Autograd's slack between what is stored and what the heap takes for it.
_HEAP = 1.1
_LEAST_SAVE_BUFFER = 64 * 2**20
_SECONDS_PER_CALL = 2e-5
_SECONDS_PER_HOOK = (0, 5e-5, 1e-4, 5e-4)
_PCIE, _HOST_OPTIMIZER_RATE = 2e10, 1e9
_WAITING_FOR_HOST = 1.15
_STEADY_BATCH_NORM = 16


@dataclass(frozen=True)
class Option:
    deepspeed: str
    micro_batch_size: int
    activation_checkpointing: Recomputation
    model_state: int
    activations: int
    peak: int
    host: int
    save_buffer: int
    seconds: float
    fits: bool


@dataclass(frozen=True)
class Costs:
    name: str
    layout: Layout
    state: Footprint
    parts: list[Elements]
    workload: Workload
    hardware: Hardware
    share: int
    """A rank's samples in an update."""
    has_batch_norm: bool
    saves_midway: bool

    def option(self, micro: int, asked: Recomputation | Literal["auto"], compiled: bool) -> Option:
        """With `auto`, as little is recomputed as fits."""
        if asked != "auto":
            return self._priced(micro, asked)
        if (plain := self._priced(micro, "none")).fits or not self.workload.passes:
            return plain
        if compiled:
            return self._priced(micro, "full")
        room = self.hardware.memory / MARGIN - self._training_peak(micro, 0, passes_only=True) - _LEAST_SAVE_BUFFER
        # Rounded to whole MiB, and with some slack for passes that differ from the one that was measured.
        least = 1.05 * self.workload.least(micro) if room > 0 or micro <= 2 else self.workload.stored(micro)
        return self._priced(micro, int(max(room / _HEAP // 2**20, least // 2**20 + 1)) * 2**20)

    def _priced(self, micro: int, recomputation: Recomputation) -> Option:
        hardware, stored = self.hardware, self.workload.stored(micro)
        held = {"none": stored, "full": recomputation == "full" and self.workload.least(micro)}.get(
            str(recomputation), recomputation
        )
        activations = min(int(held), stored)
        peak, host = self._training_peak(micro, activations), self.state.host
        room = hardware.host_memory - host if hardware.on_gpu else hardware.memory / MARGIN - peak
        save_buffer = int(max(min(room, hardware.host_memory / 4), _LEAST_SAVE_BUFFER))
        saving = min(save_buffer, self.state.saved)
        if hardware.on_gpu:
            host += saving
        elif self.saves_midway:
            peak += saving
        else:
            peak = max(peak, self._at_rest() + saving)
        fits = peak * MARGIN <= hardware.memory + 1 and (not hardware.on_gpu or host <= hardware.host_memory)
        seconds = self._seconds(micro, 1 - activations / stored if stored else 0, isinstance(recomputation, int))
        state = self.state.model_state
        return Option(self.name, micro, recomputation, state, activations, peak, host, save_buffer, seconds, fits)

    def _at_rest(self) -> int:
        others = 0 if self.hardware.on_gpu else self.hardware.in_use + _LATER_LIBRARIES + self.state.host
        return others + self.state.resident

    def _training_peak(self, micro: int, activations: int, passes_only: bool = False) -> int:
        """Within one backward pass, gradients grow as activations are freed."""
        state = self.state
        accumulates = micro < self.share or len(self.workload.passes) > 1
        passing = _HEAP * activations + self.workload.working(micro) + state.in_pass + state.gradients * accumulates
        stepping = state.gradients + max(state.in_step, self.workload.working(micro) + state.in_pass)
        return int(self._at_rest() + state.buffers + (passing if passes_only else max(passing, stepping)))

    def _seconds(self, micro: int, dropped: float, recorded: bool) -> float:
        """A round figure for one update, good only for ranking."""
        hardware, workload, zero, stage = self.hardware, self.workload, self.layout.zero, self.layout.stage
        forward = workload.flops * micro / workload.samples / hardware.flops(self.layout.precision.name)
        forward += workload.traffic(micro) / hardware.bandwidth
        tensors = sum(part.tensors for part in self.parts)
        overhead = workload.calls * _SECONDS_PER_CALL * (3 + 4 * recorded) + tensors * _SECONDS_PER_HOOK[stage]
        count, trained = self.share // micro, sum(part.trained for part in self.parts)
        width = 2 if self.layout.precision.half_weights else 4
        gradients, weights = width * trained, width * sum(part.total for part in self.parts)
        sent = (2 * gradients, 2 * gradients, (count + 1) * gradients, count * (gradients + 2 * weights))[stage]
        seconds = count * (forward * (3 + dropped**2) + overhead) + sent * (1 - 1 / hardware.ranks) / hardware.link
        if "offload_optimizer" in zero:
            moved = count * (gradients + 2 * weights * ("offload_param" in zero)) + gradients
            seconds += (moved / _PCIE + trained / _HOST_OPTIMIZER_RATE) / hardware.ranks
            seconds *= _WAITING_FOR_HOST
        # Fewer samples change BatchNorm's statistics and so the result, which recomputation never does.
        noisy = self.has_batch_norm and micro < self.share
        return seconds * (1 if not noisy else 1.15 if micro >= _STEADY_BATCH_NORM else 2)

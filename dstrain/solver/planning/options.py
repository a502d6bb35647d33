"""For one layout, the memory that each micro-batch and amount of recomputation needs."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from dstrain.engine.footprint import Footprint
from dstrain.engine.layout import Layout
from dstrain.engine.prepare import Compilation
from dstrain.solver.planning.hardware import Hardware
from dstrain.solver.planning.workload import Workload

Checkpointing = Literal["none", "full"] | int

# What a prediction may be short by, chiefly through a fragmented heap.
MARGIN = 1.15
# Kernels, plots and the export of weights, which a CPU run has yet to load.
_LATER_LIBRARIES = 120 * 2**20
# The share of the activations that a kept heap loses to fragmentation.
_HOLES = 0.15
_LEAST_SAVE_BUFFER = 64 * 2**20
_SECONDS_PER_CALL = 2e-5
# A forward pass with fewer operations leaves a GPU partly idle.
_BUSY_FLOPS = 1e12
# A CUDA graph needs the model compiled whole, which takes too long for one with more operators.
_MOST_REPLAYED_CALLS = 1500


@dataclass(frozen=True)
class Option:
    deepspeed: str
    micro_batch_size: int
    activation_checkpointing: Checkpointing
    lean_heap: bool
    model_state: int
    activations: int
    peak: int
    host: int
    save_buffer: int
    seconds: float
    """A rough time for one update."""
    fits: bool
    half_weights: bool = False
    compilation: Compilation = "none"
    recomputed_tenths: int = 0
    """How much of the activations `auto` has chosen to recompute."""
    small_micro_batch: bool = False
    """Whether the micro-batch is cut so far that it changes BatchNorm's statistics, or leaves a GPU idle."""

    @property
    def preference(self) -> tuple[float, ...]:
        """Lower is better. Options that tie keep their order: the lower stage first, then the larger micro-batch."""
        if not self.fits:
            return 1, self.peak
        shortfall = 1 / self.micro_batch_size if self.small_micro_batch else 0
        return 0, self.deepspeed.endswith("offload"), shortfall, self.recomputed_tenths


@dataclass(frozen=True)
class Costs:
    name: str
    layout: Layout
    state: Footprint
    workload: Workload
    hardware: Hardware
    share: int
    """A rank's samples in an update."""
    has_batch_norm: bool
    saves_midway: bool
    limited: bool
    compiled: bool
    may_replay: bool
    """Whether every update launches the same kernels, as a CUDA graph needs."""

    def option(self, micro: int, asked: Checkpointing | Literal["auto"]) -> Option:
        """With `auto`, as little is recomputed as fits."""
        if asked != "auto":
            return self._with_recomputation(micro, asked)
        if (plain := self._with_recomputation(micro, "none")).fits or not self.workload.passes:
            return plain
        room = self.hardware.memory / MARGIN - self._at_rest() - self._in_pass(micro) - _LEAST_SAVE_BUFFER
        activations = self.workload.activations(micro)
        least = activations.least if room > 0 or micro <= 2 else activations.peak()  # which is quicker to find
        budget = int(max(room // 2**20, least // 2**20 + 1)) * 2**20
        if budget >= activations.peak():
            return plain
        tenths = math.ceil(10 - 10 * budget / activations.peak())
        return replace(self._with_recomputation(micro, budget), recomputed_tenths=tenths)

    def _with_recomputation(self, micro: int, recomputation: Checkpointing) -> Option:
        """A CPU is faster if its heap keeps what is freed, but it takes more memory."""
        frugal = self.hardware.on_gpu or self.limited or self.layout.stage == 3
        if not frugal and (ample := self._with_heap(micro, recomputation, lean=False)).fits:
            return ample
        return self._with_heap(micro, recomputation, lean=True)

    def _with_heap(self, micro: int, recomputation: Checkpointing, lean: bool) -> Option:
        hardware, state, found = self.hardware, self.state, self.workload.activations(micro)
        activations = stored = (found.as_compiled() if self.compiled else found).peak()
        if recomputation != "none":
            activations = min(found.peak(found.blocks) if recomputation == "full" else recomputation, stored)
        # Within one backward pass, gradients grow as activations are freed. A kept heap seldom has holes that fit them.
        passing, stepping = activations + self._in_pass(micro), state.buffers + state.gradients + state.in_step
        unshared = int(_HOLES * activations) + state.in_step + state.gradients * (not self._accumulates(micro))
        peak = self._at_rest() + (max(passing, stepping) if lean else passing + unshared)
        room = hardware.host_memory - state.host if hardware.on_gpu else hardware.memory / MARGIN - peak
        save_buffer = int(max(min(room, hardware.host_memory / 4), _LEAST_SAVE_BUFFER))
        saving = min(save_buffer, state.saved)
        if not hardware.on_gpu:
            peak = peak + saving if self.saves_midway else max(peak, self._at_rest() + saving)
        host = state.host + saving if hardware.on_gpu else 0
        replays = recomputation == "none" and 2 * peak < hardware.memory and self._is_bound_by_launches(micro)
        is_idle = hardware.on_gpu and self.workload.flops * micro / self.workload.samples < _BUSY_FLOPS
        return Option(
            deepspeed=self.name,
            micro_batch_size=micro,
            activation_checkpointing=recomputation,
            lean_heap=lean and not hardware.on_gpu,
            model_state=state.model_state,
            activations=activations,
            peak=peak,
            host=host,
            save_buffer=save_buffer,
            seconds=3 * self.share / micro * max(self._forward_seconds(micro), self._launch_seconds),
            fits=peak * MARGIN <= hardware.memory + 1 and host <= hardware.host_memory,
            half_weights=self.layout.precision.half_weights,
            compilation="cuda graph" if replays else "blocks" if self.compiled else "none",
            small_micro_batch=micro < self.share and (self.has_batch_norm or is_idle),
        )

    def _is_bound_by_launches(self, micro: int) -> bool:
        """Whether one GPU would wait for the host to launch its kernels, and a CUDA graph can do that in its place."""
        suits = self.may_replay and self.layout.stage == 0 and not self._accumulates(micro)
        is_short = len(self.workload.operators) <= _MOST_REPLAYED_CALLS
        return suits and is_short and self._launch_seconds > self._forward_seconds(micro)

    def _accumulates(self, micro: int) -> bool:
        return micro < self.share or self.workload.passes > 1

    def _in_pass(self, micro: int) -> int:
        """What a pass needs besides its activations."""
        state, working = self.state, self.workload.working(micro, self.hardware.on_gpu)
        return state.buffers + state.in_pass + working + state.gradients * self._accumulates(micro)

    def _at_rest(self) -> int:
        others = 0 if self.hardware.on_gpu else _LATER_LIBRARIES + self.state.host
        return self.hardware.in_use + others + self.state.resident

    def _forward_seconds(self, micro: int) -> float:
        hardware, workload = self.hardware, self.workload
        arithmetic = workload.flops * micro / workload.samples / hardware.flops(self.layout.precision.name)
        return arithmetic + sum(workload.activations(micro).sizes) / hardware.bandwidth

    @property
    def _launch_seconds(self) -> float:
        return len(self.workload.operators) * _SECONDS_PER_CALL

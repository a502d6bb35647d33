"""`--profile`: a trace of a few updates, and a table of where their time goes."""

import logging
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from dstrain.distributed import ranks
from dstrain.solver.callbacks import Callback
from dstrain.solver.trainer import Trainer

TRACE = "logs/trace.json"
WARMUP_UPDATES, PROFILED_UPDATES = 2, 3
PHASES = ("data", "forward", "backward", "optimizer")
_TOP_OPERATORS = 8

log = logging.getLogger(__name__)


class Profiling(Callback):
    def on_train_start(self, trainer: Trainer) -> None:
        self._on_gpu = trainer.engine.layout.device.type == "cuda"
        updates = trainer.loaders.total_steps - trainer.state.step
        warmup = min(WARMUP_UPDATES, max(updates - 1, 0))
        self._first, self._count = trainer.state.step + warmup, min(PROFILED_UPDATES, updates - warmup)
        activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * self._on_gpu
        self._profiler = torch.profiler.profile(activities=activities)
        self.on_update_end(trainer)

    def on_update_end(self, trainer: Trainer) -> None:
        if ranks.rank() or not self._count:
            return
        if trainer.state.step == self._first:
            self._seconds = -trainer.state.seconds
            self._profiler.start()
        elif trainer.state.step == self._first + self._count:
            self._seconds += trainer.state.seconds
            self._profiler.stop()
            self._profiler.export_chrome_trace(str(trainer.folder.local_file(TRACE)))
            log.info(self._table(self._profiler.key_averages()))

    def _table(self, events: Any) -> str:
        def row(name: str, microseconds: float) -> str:
            return (
                f"  {name[:44]:44} {microseconds / 1e3 / self._count:9.1f} ms {microseconds / 1e6 / self._seconds:5.0%}"
            )

        def own_time(event: Any) -> float:
            return float(event.self_device_time_total if self._on_gpu else event.self_cpu_time_total)

        phases = {phase: sum(event.cpu_time_total for event in events if event.key == phase) for phase in PHASES}
        phases["other"] = max(self._seconds * 1e6 - sum(phases.values()), 0)
        operators = sorted((event for event in events if event.key not in PHASES), key=own_time, reverse=True)
        return "\n".join(
            [
                f"Time per update, over {self._count} (trace: {TRACE}):",
                *(row(phase, time) for phase, time in phases.items()),
                f"Largest operators on the {'GPU' if self._on_gpu else 'CPU'}:",
                *(row(event.key, own_time(event)) for event in operators[:_TOP_OPERATORS]),
            ]
        )

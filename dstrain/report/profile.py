"""`--profile`: a trace of a few updates, and a table of where their time goes."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

WARMUP_UPDATES, PROFILED_UPDATES = 2, 3
PHASES = ("data", "forward", "backward", "optimizer")
_TOP_OPERATORS = 8

log = logging.getLogger(__name__)


class Profile:
    def __init__(self, trace: Path, device: torch.device, updates: int) -> None:
        self._trace, self._on_gpu = trace, device.type == "cuda"
        self._warmup = min(WARMUP_UPDATES, updates - 1)
        self._count = min(PROFILED_UPDATES, updates - self._warmup)
        self._seen, self._seconds = 0, 0.0
        self._profiler = torch.profiler.profile(
            activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * self._on_gpu
        )
        if not self._warmup:
            self._profiler.start()

    def updated(self, seconds: float) -> None:
        self._seen += 1
        self._seconds += seconds if self._seen > self._warmup else 0
        if self._seen == self._warmup:
            self._profiler.start()
        elif self._seen == self._warmup + self._count:
            self._profiler.stop()
            self._profiler.export_chrome_trace(str(self._trace))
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
                f"Time per update, over {self._count} (trace: logs/{self._trace.name}):",
                *(row(phase, time) for phase, time in phases.items()),
                f"Largest operators on the {'GPU' if self._on_gpu else 'CPU'}:",
                *(row(event.key, own_time(event)) for event in operators[:_TOP_OPERATORS]),
            ]
        )

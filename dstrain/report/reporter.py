"""Measuring a run as it goes, and telling the screen, metrics.jsonl, TensorBoard and the trackers."""

import logging
import resource
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from dstrain.checkpoint.location import Location
from dstrain.ops import ranks
from dstrain.report.console import training_bar
from dstrain.report.flops import peak_flops, training_flops
from dstrain.report.folder import RunFolder
from dstrain.report.pictures import draw_curves, save_grid
from dstrain.report.profile import Profile
from dstrain.report.trackers import Trackers

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReportOptions:
    log_frequency: int = 10
    tensorboard: bool = False
    profile: bool = False
    trackers: tuple[str, ...] = ()


@dataclass
class _Window:
    """What has happened since the last logged point."""

    updates: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    flops: float = 0.0


class Reporter:
    def __init__(
        self, folder: RunFolder, options: ReportOptions, device: torch.device, precision: str, batch: int
    ) -> None:
        self.frequency = options.log_frequency
        self._folder, self._options, self._device, self._batch = folder, options, device, batch
        self._speaks = ranks.rank() == 0
        self._peak_flops = peak_flops(device, precision)
        self._window, self._began, self._rate = _Window(), 0.0, 0.0
        self._losses: dict[str, float] = {}
        self._flops_per_sample: float | None = None
        self._counted_at_size: int | None = -1
        self._board: Any = None
        self._trackers: Trackers | None = None
        self._profile: Profile | None = None
        self._bar = training_bar()

    def start(self, step: int, total_steps: int, steps_per_epoch: int, image_size: Callable[[int], int] | None) -> None:
        self._total_steps, self._steps_per_epoch, self._image_size = total_steps, steps_per_epoch, image_size
        self._task = self._bar.add_task("", total=total_steps, completed=step)
        if not self._speaks:
            return
        if self._options.trackers:
            self._trackers = Trackers(self._options.trackers, self._folder)
        self._bar.start()
        if self._options.tensorboard:
            from tensorboardX import SummaryWriter

            self._board = SummaryWriter(str(self._folder.local / "logs"), purge_step=step + 1, flush_secs=10)
        if self._options.profile and step < total_steps:
            self._profile = Profile(self._folder.local_file("logs/trace.json"), self._device, total_steps - step)

    def timed(self, updates: Iterable[T]) -> Iterator[T]:
        iterator = iter(updates)
        while True:
            self._began = time.perf_counter()
            with record_function("data"):
                update = next(iterator, None)
            if update is None:
                return
            self._window.waited += time.perf_counter() - self._began
            yield update

    def needs_flops(self, step: int) -> bool:
        size, self._counted_at_size = self._counted_at_size, self._image_size(step) if self._image_size else None
        return size != self._counted_at_size

    def count_flops(self, model: nn.Module, probe: Callable[[], int]) -> None:
        self._flops_per_sample = training_flops(model, probe)

    def updated(self, step: int, losses: dict[str, float] | None, rate: float) -> float:
        """Returns the seconds that the update took. Without `losses`, the bar goes on showing the latest ones."""
        self._losses = losses or self._losses
        seconds, window, self._rate = time.perf_counter() - self._began, self._window, rate
        window.updates += 1
        window.seconds += seconds
        window.flops += (self._flops_per_sample or 0) * self._batch
        if self._bar.live.is_started:
            self._bar.update(self._task, completed=step, description=self._line(step, self._losses | self._figures()))
        if self._profile:
            self._profile.updated(seconds)
        return seconds

    def log_training(self, step: int, means: dict[str, float]) -> None:
        figures = {"loss": float("nan")} | means | self._figures()
        extras = [f"{figures['flops_per_second'] / 1e9:,.1f} GFLOP/s"] if "flops_per_second" in figures else []
        extras += [f"MFU {figures['mfu']:.0%}"] if "mfu" in figures else []
        line = "  ".join([f"step {step}/{self._total_steps}", self._line(step, figures), *extras])
        log.info(line, extra={"shown_by_bar": self._bar.live.is_started})
        self._record(step, "train", figures | {"epoch": step / self._steps_per_epoch})
        self._window = _Window()

    def log_evaluation(self, step: int, metrics: dict[str, float], best: bool) -> None:
        log.info(f"step {step}/{self._total_steps}  val  {_listed(metrics)}{'  (best)' * best}")
        self._record(step, "val", metrics)

    def show(self, step: int, previews: dict[str, Tensor]) -> None:
        for name, images in previews.items() if self._speaks else []:
            pixels = save_grid(images, self._folder.local_file(f"images/{name}_step_{step}.png"))
            if self._board:
                self._board.add_image(name, pixels, step, dataformats="HWC")

    def finish(self, summary: dict[str, Any]) -> None:
        peak = max(ranks.gather_objects(self._peak_memory()))
        if self._speaks:
            self._folder.write_summary(summary | {"peak_memory_bytes": peak})
        self.close(summary["status"])
        if not self._speaks:
            return
        if summary["status"] == "finished":
            draw_curves(self._folder.read_metrics(), self._folder.local_file("curves.png"))
            log.info(f"Finished {summary['step']:,} updates. The weights are in {self._folder.location}")
        else:
            log.info(f"Stopped by a signal, and saved at step {summary['step']}. Continue with --auto_resume.")

    def finish_evaluation(
        self, metrics: dict[str, float], weights: Location, entries: dict[str, Any], other_data: Any
    ) -> None:
        """`entries` are the task's. `other_data` describes the validation set if that is not the run's own."""
        peak = max(ranks.gather_objects(self._peak_memory()))
        if not self._speaks:
            return
        log.info(f"val  {_listed(metrics)}")
        summary = self._folder.read_summary()
        if not self._folder.holds_a_run:
            if self._options.trackers:
                self._trackers = Trackers(self._options.trackers, self._folder)
            self._record(0, "val", metrics)
            self.close("finished")
            summary |= {"status": "finished", "samples_per_second": None, "peak_memory_bytes": peak}
        if other_data:
            subject = {"val": other_data, "weights": str(weights)}
            earlier = [one for one in summary.get("other_data", []) if one | subject != one]
            summary["other_data"] = [*earlier, entries | subject | {"metrics": metrics}]
        elif not self._folder.holds_a_run or str(weights).startswith(f"{self._folder.location}/"):
            summary = entries | summary | {"metrics": metrics, "evaluated_weights": str(weights)}
        else:
            summary.setdefault("other_weights", {})[str(weights)] = metrics
        self._folder.write_summary(summary | {"last_evaluate": metrics})

    def close(self, status: str = "failed") -> None:
        if self._bar.live.is_started:
            with suppress(OSError):
                self._bar.stop()
        if self._board:
            self._board.close()
        if trackers := self._trackers:
            self._trackers = None
            trackers.close(status)

    def _figures(self) -> dict[str, float]:
        window = self._window
        figures = {
            "lr": self._rate,
            "samples_per_second": window.updates * self._batch / window.seconds,
            "data_wait": window.waited / window.seconds,
            "memory_bytes": self._peak_memory(),
        }
        if window.flops:
            figures["flops_per_second"] = window.flops / window.seconds
        if window.flops and self._peak_flops:
            figures["mfu"] = figures["flops_per_second"] / (self._peak_flops * ranks.world_size())
        return figures

    def _line(self, step: int, figures: dict[str, float]) -> str:
        speed = figures["samples_per_second"]
        left = timedelta(seconds=round((self._total_steps - step) * self._batch / speed))
        return (
            f"loss {figures.get('loss', float('nan')):.4g}  lr {figures['lr']:.2g}  {speed:,.1f} samples/s  "
            f"data {figures['data_wait']:.0%}  {figures['memory_bytes'] / 2**30:.1f} GiB  {left} left"
        )

    def _record(self, step: int, split: str, values: dict[str, float]) -> None:
        if self._speaks:
            self._folder.append_metrics({"step": step, "split": split} | values)
        named = {f"{split}/{name}": value for name, value in values.items()}
        for name, value in named.items() if self._board else []:
            self._board.add_scalar(name, value, step)
        if self._trackers:
            self._trackers.record(step, named)

    def _peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _listed(metrics: dict[str, float]) -> str:
    return "  ".join(
        f"{name} {value:.4f}" if isinstance(value, float) else f"{name} {value}" for name, value in metrics.items()
    )

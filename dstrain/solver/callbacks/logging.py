"""Reports a run as it goes: the progress bar, the logged points, the previews and the summary."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from dstrain.distributed import ranks
from dstrain.report.console import training_bar
from dstrain.report.flops import peak_flops, training_flops
from dstrain.report.pictures import draw_curves
from dstrain.report.writer import MetricWriter, format_metrics, peak_memory
from dstrain.solver.callbacks import Callback
from dstrain.solver.trainer import Trainer
from dstrain.tasks.base import MAIN

log = logging.getLogger(__name__)


class Logging(Callback):
    def __init__(self, writer: MetricWriter, frequency: int) -> None:
        """A point is logged every `frequency` updates."""
        self._writer, self._frequency, self._bar = writer, frequency, training_bar()
        self._flops = 0.0
        self._loss: float | None = None
        self._flops_per_sample: dict[int | None, float] = {}
        """For each size of the training images."""

    def on_train_start(self, trainer: Trainer) -> None:
        self._start_window(trainer)
        self._bar_row = self._bar.add_task("", total=trainer.loaders.total_steps, completed=trainer.state.step)
        if ranks.rank() == 0:
            self._bar.start()

    def on_update_start(self, trainer: Trainer, micro_batches: Sequence[Any]) -> None:
        engine, loaders, step = trainer.engine, trainer.loaders, trainer.state.step
        if engine.writes.expected and not step:
            return  # such a model may set its weights from the first batch that it sees
        if (size := loaders.image_size and loaders.image_size(step)) not in self._flops_per_sample:
            with engine.evaluating():
                probe = partial(engine.infer, partial(trainer.task.probe, micro_batches[0]))
                self._flops_per_sample[size] = training_flops(trainer.task, probe) or 0
        self._flops += self._flops_per_sample[size] * loaders.batches.global_batch_size

    def on_update_end(self, trainer: Trainer) -> None:
        if trainer.every(self._frequency):
            trainer.read_results()
            means = {"loss": float("nan")} | trainer.state.since_log.take()
            epoch = trainer.state.step / trainer.loaders.steps_per_epoch
            trainer.notify("on_metrics", "train", means | self._speeds(trainer) | {"epoch": epoch})
            self._start_window(trainer)
            return
        if self._loss is None:  # or the bar would have no loss until the first log step
            trainer.read_results()
            self._loss = trainer.state.since_log.mean("loss")
        if self._bar.live.is_started:
            self._show(trainer, self._speeds(trainer))

    def on_metrics(self, trainer: Trainer, split: str, metrics: dict[str, float]) -> None:
        state = trainer.state
        position = f"step {state.step}/{trainer.loaders.total_steps}"
        if split == "train":
            self._loss = metrics["loss"]
            words = [position, self._show(trainer, metrics)]
            words += [f"{metrics['flops_per_second'] / 1e9:,.1f} GFLOP/s"] if "flops_per_second" in metrics else []
            words += [f"MFU {metrics['mfu']:.0%}"] if "mfu" in metrics else []
            log.info("  ".join(words), extra={"shown_by_bar": self._bar.live.is_started})
        else:
            log.info(f"{position}  {split}  {format_metrics(metrics)}{'  (best)' * (state.best_step == state.step)}")
        self._writer.write(state.step, split, metrics)

    def on_train_end(self, trainer: Trainer) -> None:
        state, folder, status = trainer.state, trainer.folder, "stopped" if trainer.interrupted else "finished"
        samples = state.step * trainer.loaders.batches.global_batch_size
        summary = trainer.task.summary_entries() | {
            "status": status,
            "step": state.step,
            "samples_per_second": samples / state.seconds if state.seconds else 0.0,
            "metrics": state.metrics,
            "best": {"step": state.best_step, "metrics": state.best_metrics} if state.best_step else None,
            "stopped_early": state.stopped_early,
            "skipped_updates": state.skipped,
            "unreadable_samples": state.unreadable,
            "peak_memory_bytes": max(ranks.gather_objects(peak_memory(trainer.engine.layout.device))),
        }
        if ranks.rank() == 0:
            folder.write_summary(summary)
        self.close(status)
        if trainer.interrupted:
            log.info(f"Stopped by a signal, and saved at step {state.step}. Continue with --auto_resume.")
        elif ranks.rank() == 0:
            draw_curves(folder.read_metrics(), folder.local_file("curves.png"))
            log.info(f"Finished {state.step:,} updates. The weights are in {folder.location}")

    def close(self, status: str = "failed") -> None:
        if self._bar.live.is_started:
            with suppress(OSError):
                self._bar.stop()
        self._writer.close(status)

    def _start_window(self, trainer: Trainer) -> None:
        """Speeds are taken over the time since the last logged point."""
        self._window, self._flops = (trainer.state.step, trainer.state.seconds, trainer.loaders.seconds_waited), 0.0

    def _speeds(self, trainer: Trainer) -> dict[str, float]:
        state, layout, scheduler = trainer.state, trainer.engine.layout, trainer.schedulers[MAIN]
        first_step, first_second, first_wait = self._window
        seconds = state.seconds - first_second
        figures = {
            "lr": scheduler.horizon.rate * scheduler.factor(state.step - 1),
            "samples_per_second": (state.step - first_step) * trainer.loaders.batches.global_batch_size / seconds,
            "data_wait": (trainer.loaders.seconds_waited - first_wait) / seconds,
            "memory_bytes": peak_memory(layout.device),
        }
        if self._flops:
            figures["flops_per_second"] = self._flops / seconds
        if self._flops and (peak := peak_flops(layout.device, layout.precision.name)):
            figures["mfu"] = figures["flops_per_second"] / (peak * ranks.world_size())
        return figures

    def _show(self, trainer: Trainer, figures: dict[str, float]) -> str:
        """Updates the progress bar, and returns its text."""
        loaders, speed = trainer.loaders, figures["samples_per_second"]
        samples_left = (loaders.total_steps - trainer.state.step) * loaders.batches.global_batch_size
        text = (
            f"loss {self._loss:.4g}  lr {figures['lr']:.2g}  {speed:,.1f} samples/s  data {figures['data_wait']:.0%}  "
            f"{figures['memory_bytes'] / 2**30:.1f} GiB  {timedelta(seconds=round(samples_left / speed))} left"
        )
        self._bar.update(self._bar_row, completed=trainer.state.step, description=text)
        return text


class Previews(Callback):
    """Writes the pictures of the task's `preview` into the run's `images` folder."""

    def __init__(self, writer: MetricWriter) -> None:
        self._writer = writer

    def on_update_start(self, trainer: Trainer, micro_batches: Sequence[Any]) -> None:
        engine, step = trainer.engine, trainer.state.step
        if trainer.every(trainer.config.solver.preview_iterations) and (step or not engine.writes.expected):
            with engine.evaluating():
                self._writer.write_pictures(step, engine.infer(partial(trainer.task.preview, micro_batches[0])))

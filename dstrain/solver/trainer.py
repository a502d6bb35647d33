"""The training loop and one update. All else that a run does is a callback."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from dstrain.config.schema import Config
from dstrain.data.loader import Update
from dstrain.distributed import ranks
from dstrain.distributed.watchdog import JobMonitor
from dstrain.engine.agreement import check_memory, sharing_out_of_memory
from dstrain.engine.task_engine import StepResult, TaskEngine
from dstrain.errors import RunError, StopRequestedError
from dstrain.optim.schedulers import LRScheduler
from dstrain.report.folder import RunFolder
from dstrain.solver.callbacks import Callback
from dstrain.solver.loaders import Loaders
from dstrain.solver.state import TrainState
from dstrain.tasks.base import MAIN, Pass, Step, Task


@dataclass
class Trainer:
    """An update only queues work on the device. Its losses stay there until `read_results` is called."""

    config: Config
    task: Task
    engine: TaskEngine
    loaders: Loaders
    schedulers: dict[str, LRScheduler]
    folder: RunFolder
    job: JobMonitor
    callbacks: dict[str, Callback] = field(default_factory=dict)
    state: TrainState = field(default_factory=TrainState)
    interrupted: bool = False
    """Whether a signal has reached any rank."""
    save_requested: bool = False
    """Set it on any rank to have a checkpoint after the next update."""
    save_due: bool = False
    """Whether any rank had requested a checkpoint by the last update. All ranks agree on it."""
    saved_position: tuple[int, int, bool] = TrainState().position
    """That of the newest checkpoint."""
    _unread: list[tuple[dict[str, Tensor], StepResult]] = field(default_factory=list)
    _is_first_update: bool = True
    _has_ended: bool = False
    _clock: float = 0.0

    def train(self) -> None:
        """Trains until the run is finished or a signal interrupts it."""
        try:
            self.notify("on_train_start")
            self._clock = time.perf_counter()
            for update, step in self._updates():
                self.notify("on_update_start", update.micro_batches)
                with sharing_out_of_memory() if self._is_first_update else nullcontext():
                    self.train_step(update, step)
                self._is_first_update = False
                self.notify("on_update_end")
        except StopRequestedError:  # a signal came during an evaluation, or during a task's own long work
            self.interrupted = True
        self._has_ended = True
        self.read_results()
        for callback in reversed(self.callbacks.values()):
            callback.on_train_end(self)

    def train_step(self, update: Update, step: Step) -> None:
        """Learns from one global batch."""
        engine, losses = self.engine, dict[str, Tensor]()
        engine.begin_update(update.micro_batches, step)
        passes, weights = self.task.passes(step), self._loss_weights(update.micro_batches)
        with engine.writes.around_passes():
            for number, batch in enumerate(update.micro_batches):
                micro_step = replace(step, shared={}, micro_batch=number)
                for index, one in enumerate(passes):
                    for name, share in self._forward_backward(one, index, batch, micro_step, weights).items():
                        losses[name] = losses[name] + share if name in losses else share
        if self._is_first_update:
            check_memory()

        # The hosts exchange their flags while the devices take the optimizer's step.
        flags = {"stop": self.job.stop_requested, "save": self.save_requested, "unreadable": len(update.unreadable)}
        wait_for_flags = ranks.start_sum(dict(flags))
        rate_factors = {one.part: self.schedulers[one.part].factor(step.index) for one in passes}
        self._unread.append((losses, engine.step(step, rate_factors)))
        totals = wait_for_flags()

        self.state.step += 1
        self.interrupted = totals["stop"] > 0 and not self.finished
        self.save_due, self.save_requested = totals["save"] > 0, False
        if totals["unreadable"]:
            self.loaders.report_unreadable(update.unreadable, self.state)
        self.job.tick()
        self._count_time()

    @property
    def rank(self) -> int:
        return ranks.rank()

    @property
    def finished(self) -> bool:
        return self.state.stopped_early or self.state.step >= self.loaders.total_steps

    def stop(self) -> None:
        """Finishes the run early, with an evaluation and its final weights. All ranks must call this alike."""
        if not (self.finished or self._has_ended):
            self.state.stopped_early, self.interrupted = True, False

    def every(self, updates: int) -> bool:
        """Whether a multiple of `updates` has just been reached, or the run's end."""
        return self.state.step % updates == 0 or self.finished

    def notify(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks.values():
            getattr(callback, event)(self, *arguments)

    def read_results(self) -> None:
        """Brings `state` up to date, with one read from the device. All ranks must call this alike."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        shares = {f"{n} {name}": share for n, (losses, _) in enumerate(unread) for name, share in losses.items()}
        tensors = [*(result.grad_norm for _, result in unread), *shares.values()]
        values = torch.stack([tensor.to(self.engine.layout.device).float().reshape(()) for tensor in tensors]).tolist()
        totals = ranks.sum_numbers(dict(zip(shares, values[len(unread) :], strict=True)))
        self._count_time()
        for n, (losses, result) in enumerate(unread):
            step = self.state.step - len(unread) + 1 + n
            self.state.add_update(step, {name: totals[f"{n} {name}"] for name in losses}, values[n], result.loss_scale)
            if self.state.skipped_in_a_row >= min(self.config.solver.max_skipped_updates, self.loaders.total_steps):
                raise RunError(
                    f"The last {self.state.skipped_in_a_row} updates all had a non-finite loss or gradient, so the run "
                    "stops with its last checkpoint intact. Lower the rate, set solver.clip_grad_norm, "
                    "or check the data."
                )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A context for work that does not count as training time. Within it, `state` is up to date."""
        self.read_results()
        yield
        self._clock = time.perf_counter()

    def _updates(self) -> Iterator[tuple[Update, Step]]:
        while not (self.finished or self.interrupted):
            epoch, done = divmod(self.state.step, self.loaders.steps_per_epoch)
            first = Step(self.state.step, epoch, self.config.seed)
            if not done and self.engine.has_hook("before_epoch"):
                with self.paused():
                    self.engine.begin_epoch(first)
            for update in self.loaders.rest_of_epoch(first.index, self.task.epoch_order(first)):
                yield update, Step(self.state.step, epoch, self.config.seed)
                if self.finished or self.interrupted:
                    return

    def _forward_backward(
        self, one: Pass, index: int, batch: Any, step: Step, weights: dict[str, Any]
    ) -> dict[str, Tensor]:
        """Returns this micro-batch's share of each logged loss. By default `one.loss` is the task's `loss`."""
        with self.engine.training_only(one.part):
            loss = self.engine.parts[one.part].run(
                lambda: one.loss(batch, step),
                # Gradients are averaged over the ranks, whereas their shares should add up.
                scalar=lambda loss: loss.total.float() * (weights[loss.per] * self.engine.layout.dims.data_size),
                around=self.engine.in_call_order(index),
            )
        sums = {"loss" if one.part == MAIN else f"{one.part}_loss": loss.total} | loss.terms
        return {name: total.detach().float() * weights[loss.per] for name, total in sums.items()}

    def _loss_weights(self, micro_batches: Sequence[Any]) -> dict[str, Any]:
        """One over each count of the global batch. Known before the first pass, they make accumulation exact."""
        counts: dict[str, Tensor] = {}
        for batch in micro_batches if self.engine.has_hook("counts") else []:
            for name, count in self.task.counts(batch).items():
                counts[name] = counts.get(name, 0) + _on_device(count, self.engine.layout.device)
        weights = {"samples": 1 / self.loaders.batches.global_batch_size}
        if names := sorted(counts):
            totals = ranks.all_sum(torch.stack([counts[name] for name in names]))
            weights |= zip(names, totals.where(totals != 0, 1).reciprocal().float(), strict=True)
        return weights

    def _count_time(self) -> None:
        self._clock, before = time.perf_counter(), self._clock
        self.state.seconds += self._clock - before


def _on_device(count: Any, device: torch.device) -> Tensor:
    """A number is filled in by a kernel, since a copy from the host would wait for the device."""
    if isinstance(count, Tensor) and count.device == device:
        return count.detach().double().reshape(())
    return torch.full((), float(count), dtype=torch.float64, device=device)

"""The training loop."""

import logging
import math
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch

from dstrain.config.schema import Config
from dstrain.data.loader import Update
from dstrain.engine.agreement import check_memory, sharing_out_of_memory
from dstrain.errors import EvaluationError, RunError, StopRequestedError, UserError, suggest
from dstrain.job import Job
from dstrain.ops import ranks
from dstrain.report.reporter import Reporter
from dstrain.solver.evaluation import Evaluator, highest_is_best, recompute_statistics
from dstrain.solver.keeper import Keeper
from dstrain.solver.loaders import Loaders
from dstrain.solver.progress import Progress
from dstrain.solver.schedules import Constant
from dstrain.solver.trainer import Outcome, Trainer
from dstrain.tasks.base import MAIN, Step

log = logging.getLogger(__name__)

# The unreadable share is taken of at least this many samples, so that one early file cannot stop a run.
_LEAST_SAMPLES = 1000


@dataclass
class Loop:
    config: Config
    trainer: Trainer
    schedules: dict[str, Constant]
    loaders: Loaders
    keeper: Keeper
    reporter: Reporter
    job: Job
    progress: Progress
    _save_owed: bool = False
    _is_first_update: bool = True
    _unread: list[Outcome] = field(default_factory=list)

    def run(self) -> bool:
        """Train to the end and return True, or to a signal and return False. Either way the run is saved."""
        try:
            self._evaluate_and_save_if_due()  # a signal may have cut an evaluation short
            while self.progress.step < self.loaders.total_steps:
                self._train_rest_of_epoch()
            return True
        except StopRequestedError:
            if self._unread:  # a task's own long work was stopped between two log steps
                self._read_outcomes()
            self.keeper.save(self.progress)
            self.keeper.saver.finish()
            return False

    def _train_rest_of_epoch(self) -> None:
        progress, seed = self.progress, self.config.seed
        epoch, done = divmod(progress.step, self.loaders.steps_per_epoch)
        if not done:
            self.trainer.begin_epoch(Step(progress.step, epoch, seed))
        order = self.trainer.task.epoch_order(Step(progress.step, epoch, seed))
        for update in self.reporter.timed(self.loaders.rest_of_epoch(progress.step, order)):
            step = Step(progress.step, epoch, seed)
            self._look_at(update, step)
            with sharing_out_of_memory() if self._is_first_update else nullcontext():
                stop = self._update(update, step)
            self._report(stop)
            if stop and progress.step < self.loaders.total_steps:
                raise StopRequestedError
            self._evaluate_and_save_if_due()

    def _update(self, update: Update, step: Step) -> bool:
        """Queues one update on the device. Returns whether any rank has been asked to stop."""
        losses, parts = self.trainer.accumulate(update.micro_batches, step)
        if self._is_first_update:
            check_memory()
        # The hosts exchange these while the devices work.
        flags_of_all_ranks = ranks.start_sum(
            {"stop": self.job.stop_requested, "save": self.keeper.overdue(), "unreadable": len(update.unreadable)}
        )
        factors = {part: self.schedules[part].factor(step.index) for part in parts}
        self._unread.append(self.trainer.apply(losses, step, factors))
        flags = flags_of_all_ranks()
        self.progress.step += 1
        self._save_owed |= bool(flags["save"])
        if flags["unreadable"]:
            self._note_unreadable(update)
        return bool(flags["stop"])

    def _report(self, stop: bool) -> None:
        """Results are read from the device only when they are logged, or before the run is evaluated or saved."""
        progress, solver, epoch = self.progress, self.config.solver, self.loaders.steps_per_epoch
        self.job.tick()
        self.keeper.saver.check()
        intervals = (self.reporter.frequency, solver.eval_interval(epoch), solver.save_iterations or epoch)
        must_read = stop or self._save_owed or self._is_first_update or any(map(self._due, intervals))
        losses, self._is_first_update = self._read_outcomes() if must_read else None, False
        schedule = self.schedules[MAIN]
        rate = schedule.horizon.rate * schedule.factor(progress.step - 1)
        progress.seconds += self.reporter.updated(progress.step, losses, rate)
        if self._due(self.reporter.frequency):
            self.reporter.log_training(progress.step, progress.since_log.take())

    def _read_outcomes(self) -> dict[str, float]:
        """Accounts for all updates since the last call, with one read. Returns the latest losses."""
        outcomes, self._unread, progress = self._unread, [], self.progress
        shares = {f"{n} {name}": share for n, each in enumerate(outcomes) for name, share in each.losses.items()}
        tensors = [*(outcome.grad_norm for outcome in outcomes), *shares.values()]
        values = torch.stack([tensor.to(self.trainer.layout.device).float().reshape(()) for tensor in tensors]).tolist()
        totals = ranks.sum_numbers(dict(zip(shares, values[len(outcomes) :], strict=True)))
        for number, (outcome, norm) in enumerate(zip(outcomes, values, strict=False)):
            losses = {name: totals[f"{number} {name}"] for name in outcome.losses}
            if math.isfinite(norm):
                progress.skipped_in_a_row = 0
                progress.since_log.add(losses | {"grad_norm": norm})
                progress.since_evaluation.add(losses)
            else:
                self._note_skip(progress.step - len(outcomes) + 1 + number, losses, outcome.loss_scale)
        return losses

    def _evaluate_and_save_if_due(self) -> None:
        progress, solver, epoch = self.progress, self.config.solver, self.loaders.steps_per_epoch
        if progress.evaluated_step < progress.step and self._due(solver.eval_interval(epoch)):
            try:
                self._evaluate()
            except EvaluationError:
                self.keeper.save(progress)  # bad validation data must not cost what was learned
                raise
        self._save_owed |= self._due(solver.save_iterations or epoch)
        # Amid skipped updates, a new checkpoint would only push out one from before the trouble.
        if progress.step in (self.loaders.total_steps, progress.best_step) or (
            self._save_owed and not progress.skipped_in_a_row
        ):
            self.keeper.save(progress)
            self._save_owed = False

    def _due(self, interval: int) -> bool:
        return self.progress.step % interval == 0 or self.progress.step >= self.loaders.total_steps

    def _evaluate(self) -> None:
        progress = self.progress
        self._recompute_statistics()
        val, share = self.loaders.val, self.config.dataloader.max_unreadable_share
        metrics = {} if val is None else Evaluator(self.trainer, val, self.job, share).metrics()
        score = -progress.since_evaluation.take().get("loss", math.nan)
        if metrics:
            score = self._score(metrics)
            if math.isfinite(score) and (not progress.best_metrics or score > self._score(progress.best_metrics)):
                progress.best_step, progress.best_metrics = progress.step, metrics
            self.reporter.log_evaluation(progress.step, metrics, best=progress.best_step == progress.step)
        for schedule in self.schedules.values() if math.isfinite(score) else []:
            schedule.observe(progress.step, score)
        progress.metrics, progress.evaluated_step = metrics, progress.step

    def _score(self, metrics: dict[str, float]) -> float:
        task, solver = self.trainer.task, self.config.solver
        if (name := solver.best_metric or task.best_metric) not in metrics:
            raise EvaluationError(f"solver.best_metric: the evaluation has no '{name}'. {suggest(name, metrics)}")
        return metrics[name] if highest_is_best(task, solver) else -metrics[name]

    def _recompute_statistics(self) -> None:
        if not self.loaders.calibration:
            return
        trainer, batches = self.trainer, partial(self.loaders.calibration_batches, self.progress.step)
        recompute_statistics(trainer, batches(), self.job)
        if trainer.ema:
            with trainer.ema.in_place_of_weights():
                recompute_statistics(trainer, batches(), self.job)
        trainer.buffers.remember()

    def _look_at(self, update: Update, step: Step) -> None:
        trainer = self.trainer
        if trainer.writes.expected and not step.index:
            return  # such a model may set its weights from the first batch that it sees
        if self.reporter.needs_flops(step.index):
            with trainer.evaluating():
                self.reporter.count_flops(
                    trainer.task, lambda: trainer.infer(partial(trainer.task.probe, update.micro_batches[0]))
                )
        if step.index % self.config.solver.preview_iterations == 0:
            with trainer.evaluating():
                self.reporter.show(step.index, trainer.infer(partial(trainer.task.preview, update.micro_batches[0])))

    def _note_unreadable(self, update: Update) -> None:
        progress, loader = self.progress, self.config.dataloader
        lines = [line for lines in ranks.gather_objects(update.unreadable) for line in lines]
        progress.unreadable += len(lines)
        for line in lines:
            log.warning(f"Unreadable training sample, replaced at step {progress.step}: {line}")
        batch = self.trainer.batches.global_batch_size
        seen = max(progress.step * batch, min(self.loaders.steps_per_epoch * batch, _LEAST_SAMPLES))
        if progress.unreadable > loader.max_unreadable_share * seen:
            raise UserError(
                f"dataloader.train: {progress.unreadable} of {progress.step * batch} samples were unreadable, more "
                f"than dataloader.max_unreadable_share ({loader.max_unreadable_share}) allows. The last was {lines[-1]}"
            )

    def _note_skip(self, step: int, losses: dict[str, float], loss_scale: float | None) -> None:
        progress = self.progress
        progress.skipped += 1
        progress.skipped_in_a_row += 1
        cause = "gradient" if all(map(math.isfinite, losses.values())) else "loss"
        rescaled = f" The loss scale is now {loss_scale:g}." if loss_scale else ""
        log.warning(f"Update {step} was skipped: its {cause} is non-finite.{rescaled}")
        if progress.skipped_in_a_row >= min(self.config.solver.max_skipped_updates, self.loaders.total_steps):
            raise RunError(
                f"The last {progress.skipped_in_a_row} updates all had a non-finite loss or gradient, so the run stops "
                "with its last checkpoint intact. Lower the rate, set solver.clip_grad_norm, or check the data."
            )

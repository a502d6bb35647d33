"""The training loop."""

import logging
import math
from dataclasses import dataclass
from functools import partial

from dstrain.config.schema import Config
from dstrain.data.loader import Update
from dstrain.errors import EvaluationError, RunError, StopRequestedError, UserError, suggest
from dstrain.job import Job
from dstrain.ops import ranks
from dstrain.report.reporter import Reporter
from dstrain.solver.evaluation import Evaluator, recompute_statistics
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

    def run(self) -> bool:
        """Train to the end and return True, or to a signal and return False. Either way the run is saved."""
        try:
            self._evaluate_and_save_if_due()  # a signal may have cut an evaluation short
            while self.progress.step < self.loaders.total_steps:
                self._train_rest_of_epoch()
            return True
        except StopRequestedError:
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
            factors = {part: schedule.factor(step.index) for part, schedule in self.schedules.items()}
            outcome = self.trainer.update(update.micro_batches, step, factors)
            progress.step += 1
            stop = self._account_for(update, outcome, factors[MAIN])
            if stop and progress.step < self.loaders.total_steps:
                raise StopRequestedError
            self._evaluate_and_save_if_due()

    def _account_for(self, update: Update, outcome: Outcome, factor: float) -> bool:
        """Agree on the update's losses and on what happens next, in one collective. Returns whether to stop."""
        self.job.tick()
        self.keeper.saver.check()
        flags = {
            " stop": self.job.stop_requested,
            " save": self.keeper.overdue(),
            " unreadable": len(update.unreadable),
        }
        losses = ranks.sum_numbers(outcome.losses | flags)
        stop, overdue, unreadable = (losses.pop(flag) for flag in flags)
        self._save_owed |= bool(overdue)
        if unreadable:
            self._note_unreadable(update)
        if outcome.applied:
            self.progress.skipped_in_a_row = 0
            self.progress.since_log.add(losses | {"grad_norm": outcome.grad_norm})
            self.progress.since_evaluation.add(losses)
        else:
            self._note_skip(losses)
        self.progress.seconds += self.reporter.updated(
            self.progress.step, losses, self.schedules[MAIN].horizon.rate * factor
        )
        if self._due(self.reporter.frequency):
            self.reporter.log_training(self.progress.step, self.progress.since_log.take())
        return bool(stop)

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
        task = self.trainer.task
        if (name := self.config.solver.best_metric or task.best_metric) not in metrics:
            raise EvaluationError(f"solver.best_metric: the evaluation has no '{name}'. {suggest(name, metrics)}")
        return metrics[name] if task.higher_is_better(name.removeprefix("ema_")) else -metrics[name]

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

    def _note_skip(self, losses: dict[str, float]) -> None:
        progress = self.progress
        progress.skipped += 1
        progress.skipped_in_a_row += 1
        cause = "gradient" if all(map(math.isfinite, losses.values())) else "loss"
        scale = self.trainer.learners[MAIN].loss_scale
        rescaled = f" The loss scale is now {scale.scale:g}." if scale.window else ""
        log.warning(f"Update {progress.step} was skipped: its {cause} is non-finite.{rescaled}")
        if progress.skipped_in_a_row >= min(self.config.solver.max_skipped_updates, self.loaders.total_steps):
            raise RunError(
                f"The last {progress.skipped_in_a_row} updates all had a non-finite loss or gradient, so the run stops "
                "with its last checkpoint intact. Lower the rate, set solver.clip_grad_norm, or check the data."
            )

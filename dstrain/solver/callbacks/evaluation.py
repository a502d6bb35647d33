"""Evaluates at intervals, keeps track of the best weights, and stops a run that no longer improves."""

import logging
import math
from collections.abc import Callable
from typing import Any

from dstrain.config.schema import EarlyStopping as EarlyStoppingSettings
from dstrain.errors import EvaluationError, UserError, suggest
from dstrain.solver.callbacks import Callback
from dstrain.solver.evaluator import Evaluator
from dstrain.solver.trainer import Trainer

log = logging.getLogger(__name__)


class Evaluation(Callback):
    def __init__(self, save: Callable[[Trainer], None]) -> None:
        self._save = save

    def on_train_start(self, trainer: Trainer) -> None:
        self.on_update_end(trainer)  # a signal may have cut an evaluation short

    def on_update_end(self, trainer: Trainer) -> None:
        interval = trainer.config.solver.eval_interval(trainer.loaders.steps_per_epoch)
        if trainer.state.evaluated_step < trainer.state.step and trainer.every(interval) and not trainer.interrupted:
            with trainer.paused():
                try:
                    self._evaluate(trainer)
                except EvaluationError:
                    self._save(trainer)  # bad validation data must not cost what was learned
                    raise

    def _evaluate(self, trainer: Trainer) -> None:
        state, loaders = trainer.state, trainer.loaders
        evaluator = Evaluator(trainer.engine, trainer.job, trainer.config.dataloader.max_unreadable_share)
        if loaders.calibration:
            evaluator.recompute_statistics(lambda: loaders.calibration_batches(state.step))
        metrics = {} if loaders.val is None else evaluator.metrics(loaders.val)
        mean_loss = state.since_evaluation.take().get("loss", math.nan)
        found = score(trainer, metrics) if metrics else -mean_loss
        if math.isfinite(found):
            if metrics and (not state.best_metrics or found > score(trainer, state.best_metrics)):
                state.best_step, state.best_metrics = state.step, metrics
            for scheduler in trainer.schedulers.values():
                scheduler.observe(state.step, found)
        state.metrics, state.evaluated_step = metrics, state.step
        if metrics:
            trainer.notify("on_metrics", "val", metrics)


class EarlyStopping(Callback):
    def __init__(self, settings: EarlyStoppingSettings) -> None:
        self._settings, self._waited = settings, 0
        self._best: float | None = None

    def on_train_start(self, trainer: Trainer) -> None:
        if not trainer.state.best_metrics:  # the metric or the validation set has changed since the checkpoint
            self._best, self._waited = None, 0

    def on_metrics(self, trainer: Trainer, split: str, metrics: dict[str, float]) -> None:
        if split != "val":
            return
        found = score(trainer, metrics)
        improved = math.isfinite(found) and (self._best is None or found > self._best + self._settings.min_delta)
        self._best, self._waited = (found, 0) if improved else (self._best, self._waited + 1)
        if self._waited >= self._settings.patience and not trainer.finished:
            log.info(f"The last {self._waited} evaluations brought no improvement, so the run stops early.")
            trainer.stop()
            self._waited = 0  # a run that is told to go on has its whole patience again

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._waited = state["best"], state["waited"]


def score(trainer: Trainer, metrics: dict[str, float]) -> float:
    """The best metric's value, negated if lower is better."""
    if (name := trainer.config.solver.best_metric or trainer.task.best_metric) not in metrics:
        raise EvaluationError(f"solver.best_metric: the evaluation has no '{name}'. {suggest(name, metrics)}")
    return metrics[name] if is_highest_best(trainer) else -metrics[name]


def is_highest_best(trainer: Trainer) -> bool:
    solver, task = trainer.config.solver, trainer.task
    name = solver.best_metric or task.best_metric
    higher = solver.best_mode == "max" if solver.best_mode else task.higher_is_better(name.removeprefix("ema_"))
    if higher is None:
        raise UserError(
            f"solver.best_mode: is required, as the task does not know whether a higher or a lower '{name}' is better. "
            "Check that name, or set it to max or min."
        )
    return higher

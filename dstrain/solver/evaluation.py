"""Evaluation that counts each sample once on any number of ranks, and precise BatchNorm statistics."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from dstrain.config.schema import Solver
from dstrain.data.loader import EvalLoader
from dstrain.data.reading import require_enough_readable
from dstrain.errors import UserError
from dstrain.job import Job
from dstrain.ops import ranks
from dstrain.ops.batch_norm import averaging_statistics, batch_norms
from dstrain.solver.trainer import Trainer
from dstrain.tasks import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluator:
    trainer: Trainer
    loader: EvalLoader
    job: Job
    max_unreadable_share: float

    def metrics(self) -> dict[str, float]:
        """Those of the weights, and with the prefix `ema_` those of their average."""
        metrics = self.measure()
        if ema := self.trainer.ema:
            with ema.in_place_of_weights():
                averaged = self.measure(name_unreadable=False)
            metrics |= {f"ema_{name}": value for name, value in averaged.items() if name not in ("count", "unreadable")}
        return metrics

    def measure(self, name_unreadable: bool = True) -> dict[str, float]:
        task, sums, unreadable = self.trainer.task, Counter[str](), []
        task.before_evaluation()
        with self.trainer.evaluating():
            for item in self.loader:
                self.job.tick_together()
                # A filler batch runs too, because under ZeRO-3 each forward pass needs every rank.
                result: dict[str, Any] = self.trainer.infer(partial(task.evaluate, item.batch))
                sums.update({name: float(total) for name, total in result.items()} if item.counts else {})
                unreadable += item.unreadable
        everyone = ranks.gather_objects((dict(sums), unreadable))
        totals, unreadable = Counter[str](), [line for _, lines in everyone for line in lines]
        for rank_sums, _ in everyone:
            totals.update(rank_sums)
        for line in unreadable if name_unreadable else []:
            log.warning(f"Unreadable validation sample, left out of the metrics: {line}")
        total, example = round(totals["count"]) + len(unreadable), f"The first is {''.join(unreadable[:1])}"
        require_enough_readable("val", len(unreadable), total, self.max_unreadable_share, example)
        return task.summarise(dict(totals)) | ({"unreadable": len(unreadable)} if unreadable else {})


def highest_is_best(task: Task, solver: Solver) -> bool:
    name = solver.best_metric or task.best_metric
    higher = solver.best_mode == "max" if solver.best_mode else task.higher_is_better(name.removeprefix("ema_"))
    if higher is None:
        raise UserError(
            f"solver.best_mode: is required, as the task does not know whether a higher or a lower '{name}' is better. "
            "Set it to max or min."
        )
    return higher


def recompute_statistics(trainer: Trainer, batches: Iterable[Any], job: Job) -> None:
    """Set each learning BatchNorm's statistics to the plain mean of those of `batches`."""
    learning = [norm for norm in batch_norms(trainer.task) if norm.training]
    with trainer.evaluating(), averaging_statistics(learning) as weigh:
        for batch in batches:
            job.tick_together()
            weigh(1)
            trainer.infer(partial(trainer.task.evaluate, batch))
        trainer.buffers.synchronise()

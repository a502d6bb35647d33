"""Evaluation that counts each sample once on any number of ranks, and precise BatchNorm statistics."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from dstrain.data.loader import EvalLoader
from dstrain.data.reading import require_enough_readable
from dstrain.distributed import ranks
from dstrain.distributed.watchdog import JobMonitor
from dstrain.engine.task_engine import TaskEngine
from dstrain.kernels.batch_norm import averaging_statistics, batch_norms

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluator:
    engine: TaskEngine
    job: JobMonitor
    max_unreadable_share: float

    def metrics(self, loader: EvalLoader) -> dict[str, float]:
        """The metrics of the weights, and with the prefix `ema_` those of their average."""
        metrics = self._measure(loader, name_unreadable=True)
        if ema := self.engine.ema:
            with ema.in_place_of_weights():
                averaged = self._measure(loader, name_unreadable=False)
            metrics |= {f"ema_{name}": value for name, value in averaged.items() if name not in ("count", "unreadable")}
        return metrics

    def recompute_statistics(self, batches: Callable[[], Iterable[Any]]) -> None:
        """Sets each learning BatchNorm's statistics to the plain mean over `batches`, for the weights and the EMA."""
        engine = self.engine
        learning = [norm for norm in batch_norms(engine.task) if norm.training]
        versions: list[Any] = [nullcontext(), engine.ema.in_place_of_weights()] if engine.ema else [nullcontext()]
        for weights in versions:
            with weights, engine.evaluating(), averaging_statistics(learning) as weigh:
                for batch in batches():
                    self.job.tick_together()
                    weigh(1)
                    engine.infer(partial(engine.task.evaluate, batch))
                engine.buffers.synchronise()
        engine.buffers.remember()

    def _measure(self, loader: EvalLoader, name_unreadable: bool) -> dict[str, float]:
        task, sums, unreadable = self.engine.task, Counter[str](), []
        task.before_evaluation()
        with self.engine.evaluating():
            for item in loader:
                self.job.tick_together()
                # A filler batch runs too, because under ZeRO-3 each forward pass needs every rank.
                result: dict[str, Any] = self.engine.infer(partial(task.evaluate, item.batch))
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

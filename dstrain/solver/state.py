"""How far a run has come. A checkpoint keeps all of it."""

import logging
import math
from dataclasses import dataclass, field

log = logging.getLogger(__name__)


@dataclass
class RunningMeans:
    """Means by name. An update may lack some of the names."""

    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def add(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.sums[name] = self.sums.get(name, 0.0) + value
            self.counts[name] = self.counts.get(name, 0) + 1

    def mean(self, name: str) -> float:
        return self.sums[name] / self.counts[name] if name in self.sums else math.nan

    def take(self) -> dict[str, float]:
        """Returns the means, and starts new ones."""
        means = {name: self.mean(name) for name in self.sums}
        self.sums, self.counts = {}, {}
        return means


@dataclass
class TrainState:
    step: int = 0
    """Updates taken, skipped ones included. It alone fixes the position in the data."""
    evaluated_step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    """Those of the latest evaluation."""
    best_step: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    stopped_early: bool = False
    skipped: int = 0
    skipped_in_a_row: int = 0
    unreadable: int = 0
    seconds: float = 0.0
    """Time spent on updates, without evaluation and saving."""
    since_log: RunningMeans = field(default_factory=RunningMeans)
    since_evaluation: RunningMeans = field(default_factory=RunningMeans)

    @property
    def position(self) -> tuple[int, int, bool]:
        """A run needs no new checkpoint while this stays the same."""
        return self.step, self.evaluated_step, self.stopped_early

    def add_update(self, step: int, losses: dict[str, float], grad_norm: float, loss_scale: float | None) -> None:
        """Counts one update's results. It was skipped if `grad_norm` is not finite."""
        if math.isfinite(grad_norm):
            self.skipped_in_a_row = 0
            self.since_log.add(losses | {"grad_norm": grad_norm})
            self.since_evaluation.add(losses)
            return
        self.skipped += 1
        self.skipped_in_a_row += 1
        cause = "gradient" if all(map(math.isfinite, losses.values())) else "loss"
        rescaled = f" The loss scale is now {loss_scale:g}." if loss_scale else ""
        log.warning(f"Update {step} was skipped: its {cause} is non-finite.{rescaled}")

"""How far a run has come. A checkpoint keeps all of it."""

from dataclasses import dataclass, field


@dataclass
class Mean:
    """Running means by name, of which any update may lack some."""

    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def add(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.sums[name] = self.sums.get(name, 0.0) + value
            self.counts[name] = self.counts.get(name, 0) + 1

    def take(self) -> dict[str, float]:
        means = {name: total / self.counts[name] for name, total in self.sums.items()}
        self.sums, self.counts = {}, {}
        return means


@dataclass
class Progress:
    step: int = 0
    """Updates taken, skipped ones included. It alone fixes the position in the data."""
    evaluated_step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    best_step: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    skipped: int = 0
    skipped_in_a_row: int = 0
    unreadable: int = 0
    seconds: float = 0.0
    """Time spent on updates, without evaluation and saving."""
    since_log: Mean = field(default_factory=Mean)
    since_evaluation: Mean = field(default_factory=Mean)

"""The interface between a task and the solver."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

MAIN = "main"

WholeWeights = Callable[[nn.Module], Iterator[tuple[str, Tensor]]]


@dataclass(frozen=True)
class Step:
    """Where training stands. All but `shared` is the same on every rank."""

    index: int
    """The number of earlier updates."""
    epoch: int
    seed: int
    shared: dict[str, Any] = field(default_factory=dict)
    """What one pass leaves for the later passes over the same micro-batch."""

    def random(self) -> np.random.Generator:
        """A generator that starts alike on every rank and micro-batch of this update."""
        return np.random.default_rng([self.seed, self.index])


@dataclass(frozen=True)
class Loss:
    """A sum over one micro-batch. The solver divides it by the count of `per` in the whole global batch."""

    total: Tensor
    per: str = "samples"
    terms: dict[str, Tensor] = field(default_factory=dict)
    """Further sums, divided alike and only logged."""


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass. Only the weights of `part` get gradients from it."""

    loss: Callable[[Any, Step], Loss]
    part: str = MAIN


class Task(nn.Module):
    """A task needs `loss` and, for validation, `evaluate`. Its buffers and submodules are checkpointed."""

    best_metric = "loss"
    sample_group = 1
    """A micro-batch holds a multiple of this many samples."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def loss(self, batch: Any, step: Step) -> Loss:
        raise NotImplementedError(f"{type(self).__name__} defines neither loss() nor passes().")

    def parts(self) -> dict[str, nn.Module]:
        """What each optimizer trains. Modules outside every part stay whole and in fp32 on each rank."""
        return {MAIN: self.model}

    def passes(self, step: Step) -> list[Pass]:
        """What runs on each micro-batch. Gradients add up, and each part that had a pass is updated once."""
        return [Pass(self.loss)]

    def counts(self, batch: Any) -> dict[str, float]:
        """What a loss may be divided by besides samples, such as tokens."""
        return {}

    def evaluate(self, batch: Any) -> dict[str, Tensor | float]:
        """Sums over the batch, with the number of samples as `count`."""
        raise NotImplementedError

    def summarise(self, sums: dict[str, float]) -> dict[str, float]:
        """Metrics from the sums over the whole validation set."""
        return {name: total / sums["count"] for name, total in sums.items()} | {"count": round(sums["count"])}

    def higher_is_better(self, metric: str) -> bool:
        return not metric.endswith("loss")

    def before_epoch(self, step: Step, weights: WholeWeights) -> None:
        """`weights(module)` yields a module's whole parameters on any ZeRO stage. All ranks must call it alike."""

    def after_update(self, step: Step, weights: WholeWeights) -> None:
        """The place to change the task's own state, since a skipped update does not get here."""

    def preview(self, batch: Any) -> dict[str, Tensor]:
        """Named batches of pictures, with values from 0 to 1."""
        return {}

    def probe(self, batch: Any) -> int:
        """Run the model on a few samples and return how many, so that its operations can be counted."""
        return 0

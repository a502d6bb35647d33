"""Learning-rate schedulers. Each gives a factor on the optimizer's rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from dstrain.config.schema import Fraction, Natural, NonNegative, Optimization
from dstrain.config.targets import Target, resolve
from dstrain.errors import UserError

SCHEDULERS = {
    "constant": f"{__name__}.LRScheduler",
    "cosine": f"{__name__}.Cosine",
    "linear": f"{__name__}.Linear",
    "step": f"{__name__}.MultiStep",
    "plateau": f"{__name__}.Plateau",
}


def scheduler_target(key: str, settings: Optimization) -> Target:
    return resolve(f"{key}.scheduler", settings.scheduler, SCHEDULERS, positional=1)


@dataclass(frozen=True)
class Horizon:
    """What a scheduler knows of the run: its length and an epoch's, in updates, and the optimizer's base rate."""

    total_steps: int
    steps_per_epoch: int
    rate: float


@dataclass
class LRScheduler:
    """A warm-up followed by a constant rate. Subclasses override `after_warmup`.

    Args:
        horizon: The run's length and base rate, which dstrain supplies.
        warmup_iterations: The length of the warm-up in updates.
        warmup_epochs: The length of the warm-up in epochs, instead.
        warmup_start_factor: The share of the base rate from which the warm-up starts.
        warmup_shape: Whether the rate rises linearly or with the logarithm of the update number.
        min_lr: The lowest rate after the warm-up.
    """

    horizon: Horizon
    warmup_iterations: Natural = 0
    warmup_epochs: NonNegative = 0
    warmup_start_factor: Fraction = 0
    warmup_shape: Literal["linear", "log"] = "linear"
    min_lr: NonNegative = 0
    state: dict[str, Any] = field(default_factory=dict, init=False)
    """Saved in checkpoints, and restored on resuming."""

    def __post_init__(self) -> None:
        if self.warmup_iterations and self.warmup_epochs:
            raise UserError("give warmup_iterations or warmup_epochs, not both.")
        if self.min_lr > self.horizon.rate:
            raise UserError(f"min_lr is {self.min_lr}, above the optimizer's rate of {self.horizon.rate}.")
        self.warmup = self.warmup_iterations or round(self.warmup_epochs * self.horizon.steps_per_epoch)
        self.floor = self.min_lr / self.horizon.rate if self.min_lr else 0.0

    def factor(self, step: int) -> float:
        """Returns the factor for update `step`, counted from 0. The last update of the warm-up has the full rate."""
        if step + 1 >= self.warmup:
            return max(self.after_warmup(step), self.floor)
        risen = math.log(step + 1, self.warmup) if self.warmup_shape == "log" else (step + 1) / self.warmup
        return self.warmup_start_factor + (1 - self.warmup_start_factor) * risen

    def after_warmup(self, step: int) -> float:
        return 1.0

    def progress(self, step: int) -> float:
        """Returns the share of the updates after the warm-up that are done."""
        return max(step - self.warmup, 0) / max(self.horizon.total_steps - self.warmup, 1)

    def observe(self, step: int, score: float) -> None:
        """Called with the score of each evaluation, where higher is better."""


class Cosine(LRScheduler):
    """Decays the rate along half a cosine, to `min_lr` at the end of the run."""

    def after_warmup(self, step: int) -> float:
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * self.progress(step))) / 2


class Linear(LRScheduler):
    """Decays the rate linearly, to `min_lr` at the end of the run."""

    def after_warmup(self, step: int) -> float:
        return 1 - (1 - self.floor) * self.progress(step)


@dataclass
class MultiStep(LRScheduler):
    """Multiplies the rate by `gamma` at each of `milestone_epochs` and `milestone_iterations`."""

    milestone_epochs: Sequence[NonNegative] = ()
    milestone_iterations: Sequence[Natural] = ()
    gamma: Fraction = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        by_epoch = [round(epoch * self.horizon.steps_per_epoch) for epoch in self.milestone_epochs]
        self.milestones = [*by_epoch, *self.milestone_iterations]
        if not self.milestones:
            raise UserError("give milestone_epochs or milestone_iterations.")

    def after_warmup(self, step: int) -> float:
        return self.gamma ** sum(step >= milestone for milestone in self.milestones)


@dataclass
class Plateau(LRScheduler):
    """Lowers the rate when the validation score stops improving.

    Args:
        gamma: The factor by which the rate is lowered.
        patience: How many evaluations in a row may pass without an improvement.
        threshold: The relative gain that counts as an improvement.
        cooldown: How many evaluations after lowering the rate do not count towards `patience`.
    """

    gamma: Fraction = 0.1
    patience: Natural = 10
    threshold: NonNegative = 1e-4
    cooldown: Natural = 0

    def after_warmup(self, step: int) -> float:
        return self.gamma ** self.state.get("cuts", 0)

    def observe(self, step: int, score: float) -> None:
        if step < self.warmup:
            return
        state = self.state = self.state or {"best": None, "waited": 0, "resting": 0, "cuts": 0}
        if state["best"] is None or score > state["best"] + self.threshold * abs(state["best"]):
            state.update(best=score, waited=0)
        else:
            state["waited"] += 1
        if state["resting"]:
            state.update(resting=state["resting"] - 1, waited=0)
        if state["waited"] > self.patience:
            state.update(cuts=state["cuts"] + 1, waited=0, resting=self.cooldown)

"""The schedules against those of torch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from dstrain.optim import schedulers

HORIZON = schedulers.Horizon(total_steps=20, steps_per_epoch=4, rate=0.5)


def torch_rates(make, steps, scores=None):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    schedule, rates = make(optimizer), []
    for step in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step(*([scores[step]] if scores else []))
    return rates


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        (schedulers.LRScheduler(HORIZON), lambda o: lr_scheduler.ConstantLR(o, 1)),
        (schedulers.Cosine(HORIZON, min_lr=0.1), lambda o: lr_scheduler.CosineAnnealingLR(o, 20, 0.1)),
        (schedulers.Linear(HORIZON, min_lr=0.1), lambda o: lr_scheduler.LinearLR(o, 1, 0.2, 20)),
        (
            schedulers.MultiStep(HORIZON, milestone_epochs=[1, 3], gamma=0.3),
            lambda o: lr_scheduler.MultiStepLR(o, [4, 12], 0.3),
        ),
    ],
)
def test_schedules_match_torchs(schedule, reference):
    assert [0.5 * schedule.factor(step) for step in range(20)] == pytest.approx(torch_rates(reference, 20))


def test_the_warm_up_reaches_the_full_rate_with_its_last_update():
    schedule = schedulers.Linear(HORIZON, warmup_epochs=1, warmup_start_factor=0.2)
    assert [schedule.factor(step) for step in range(6)] == pytest.approx([0.4, 0.6, 0.8, 1, 1, 15 / 16])


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=20), st.integers(0, 2), st.integers(0, 2))
def test_the_plateau_matches_torchs(losses, patience, cooldown):
    schedule, rates = schedulers.Plateau(HORIZON, gamma=0.5, patience=patience, cooldown=cooldown, min_lr=0.02), []
    for step, loss in enumerate(losses):
        rates.append(0.5 * schedule.factor(step))
        schedule.observe(step + 1, -loss)

    def reference(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, patience, cooldown=cooldown, min_lr=0.02)

    assert rates == pytest.approx(torch_rates(reference, len(losses), losses))

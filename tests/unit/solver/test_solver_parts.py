"""Schedules, layer ids, repeated blocks, mixing and the count of operations, each against a reference."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler
from torch.utils.flop_counter import FlopCounterMode

from dstrain.models.blocks import repeated_blocks
from dstrain.optim import schedulers
from dstrain.optim.groups import layer_ids
from dstrain.report.flops import training_flops
from dstrain.tasks import Step
from dstrain.tasks.classification import Classification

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
        (schedulers.Constant(HORIZON), lambda o: lr_scheduler.ConstantLR(o, 1)),
        (schedulers.Cosine(HORIZON, min_lr=0.1), lambda o: lr_scheduler.CosineAnnealingLR(o, 20, 0.1)),
        (schedulers.Linear(HORIZON, min_lr=0.1), lambda o: lr_scheduler.LinearLR(o, 1, 0.2, 20)),
        (
            schedulers.Step(HORIZON, milestone_epochs=[1, 3], gamma=0.3),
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


@pytest.mark.parametrize(
    ("make", "kinds", "count"),
    [
        (lambda: timm.create_model("resnet18"), {"BasicBlock"}, 8),
        (lambda: timm.create_model("vit_tiny_patch16_224"), {"Block"}, 12),
        (lambda: timm.create_model("convnext_atto"), {"ConvNeXtBlock"}, 12),
        (torchvision.models.efficientnet_b0, {"MBConv"}, 16),
        (
            lambda: torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, batch_first=True), 3),
            {"TransformerEncoderLayer"},
            3,
        ),
    ],
)
def test_repeated_blocks_are_found(make, kinds, count):
    with torch.device("meta"):
        blocks = repeated_blocks(make())
    assert ({type(block).__name__ for block in blocks}, len(blocks)) == (kinds, count)


def test_timms_layers_are_used_for_rate_decay():
    with torch.device("meta"):
        ids = layer_ids(timm.create_model("vit_tiny_patch16_224"))
    names = ["patch_embed.proj.weight", "blocks.0.mlp.fc1.bias", "blocks.11.norm1.weight", "head.weight"]
    assert [ids[name] for name in names] == [0, 1, 12, 13]


@pytest.mark.parametrize("kind", ["mixup_alpha", "cutmix_alpha"])
@pytest.mark.parametrize("index", range(8))
def test_mixed_labels_have_the_shares_of_the_mixed_pixels(kind, index):
    labels, seen = torch.tensor([0, 3, 2, 1]), []
    logits = torch.randn(4, 4, generator=torch.Generator().manual_seed(index))
    model = torch.nn.Identity()
    model.register_forward_hook(lambda module, inputs, output: seen.append(output) or logits)
    images = F.one_hot(labels).float()[:, :, None, None].expand(-1, -1, 9, 12)
    loss = Classification(model, 0.1, **{kind: 1.0}).loss((images, labels), Step(index, 0, seed=0))
    shares = seen[0].mean(dim=(2, 3))
    torch.testing.assert_close(loss.total, F.cross_entropy(logits, shares, reduction="sum", label_smoothing=0.1))
    np.testing.assert_allclose(shares[0, 0] + shares[0, 3], 1, rtol=1e-6)


@pytest.mark.parametrize("name", ["resnet18", "vit_tiny_patch16_224"])
def test_the_count_of_operations_matches_torchs(name):
    with torch.device("meta"):
        model, images = timm.create_model(name).eval(), torch.empty(2, 3, 224, 224)
    next(model.children()).requires_grad_(name != "resnet18")
    with FlopCounterMode(display=False) as counter:
        model(images).sum().backward()
    assert training_flops(model, lambda: len(model(images))) == pytest.approx(counter.get_total_flops() / 2, rel=0.02)

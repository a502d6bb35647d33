"""The count of operations against that of torch."""

import pytest
import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

from dstrain.report.flops import training_flops


@pytest.mark.parametrize("name", ["resnet18", "vit_tiny_patch16_224"])
def test_the_count_of_operations_matches_torchs(name):
    with torch.device("meta"):
        model, images = timm.create_model(name).eval(), torch.empty(2, 3, 224, 224)
    next(model.children()).requires_grad_(name != "resnet18")
    with FlopCounterMode(display=False) as counter:
        model(images).sum().backward()
    assert training_flops(model, lambda: len(model(images))) == pytest.approx(counter.get_total_flops() / 2, rel=0.02)

"""Finding a model's repeated blocks."""

import pytest
import timm
import torch
import torchvision

from dstrain.models.blocks import repeated_blocks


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

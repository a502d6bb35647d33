"""The layer numbers for the decay of the learning rate."""

import timm
import torch

from dstrain.optim.groups import layer_ids


def test_timms_layers_are_used_for_rate_decay():
    with torch.device("meta"):
        ids = layer_ids(timm.create_model("vit_tiny_patch16_224"))
    names = ["patch_embed.proj.weight", "blocks.0.mlp.fc1.bias", "blocks.11.norm1.weight", "head.weight"]
    assert [ids[name] for name in names] == [0, 1, 12, 13]

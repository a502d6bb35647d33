"""Which tensors of a file are a model's head, and which files do not fit a model."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from dstrain.checkpoint.heads import head_tensors
from dstrain.checkpoint.location import Location
from dstrain.checkpoint.matching import fill_module
from dstrain.checkpoint.weights import open_weights
from dstrain.errors import UserError


def test_the_head_of_a_model_that_declares_none_is_its_output_layer():
    def heads(model, other):
        shapes = ({name: tuple(value.shape) for name, value in m.state_dict().items()} for m in (model, other))
        return head_tensors(model, *shapes)

    def stack(*widths):
        return nn.Sequential(nn.Embedding(*widths[:2]), nn.Linear(*widths[1:3]), nn.Linear(*widths[2:]))

    assert heads(stack(2, 3, 4, 5), stack(2, 3, 4, 9)) == heads(stack(9, 3, 4, 5), stack(2, 3, 4, 5)[:2])
    assert heads(stack(2, 3, 4, 5), stack(2, 3, 4, 9)) == {"2.weight", "2.bias"}


def test_weights_of_a_deeper_model_are_not_evaluated_in_part(tmp_path):
    sizes = {"embed_dim": 12, "num_heads": 2}
    save_file(timm.create_model("test_vit", depth=2, **sizes).state_dict(), file := tmp_path / "two.safetensors")
    with pytest.raises(UserError, match="more layers"):
        fill_module(timm.create_model("test_vit", depth=1, **sizes), open_weights(Location.parse(file)))


def test_two_trained_tensors_are_not_loaded_into_one_tied_one(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    save_file(model.state_dict(), tmp_path / "apart.safetensors")
    table = torch.randn(5, 3)
    save_file({"0.weight": table, "1.weight": table.bfloat16()}, tmp_path / "alike.safetensors")
    model[1].weight = model[0].weight
    with pytest.raises(UserError, match="one tensor in the model"):
        fill_module(model, open_weights(Location.parse(tmp_path / "apart.safetensors")))
    fill_module(model, open_weights(Location.parse(tmp_path / "alike.safetensors")))
    assert torch.equal(model[1].weight, table)


def test_a_widened_layer_that_feeds_the_head_is_no_part_of_it():
    model = nn.ModuleDict({"hidden": nn.Linear(4, 9, bias=False), "fc": nn.Linear(9, 3, bias=False)})
    shapes = {"hidden.weight": (9, 4), "fc.weight": (3, 9)}
    assert head_tensors(model, shapes, {"hidden.weight": (8, 4), "fc.weight": (3, 8)}) == {"fc.weight"}

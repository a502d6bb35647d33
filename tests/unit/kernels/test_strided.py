"""Strided depth-wise layers in bf16 against the stock ones in float64."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from dstrain.ops import accelerate


def results(layer, x, half, penalty):
    """The output, changed in place as by a ReLU, and the gradients, or those of a penalty on them."""
    inputs = [x.clone().requires_grad_(), *layer.parameters()]
    with torch.autocast("cpu", torch.bfloat16, half):
        y = layer(inputs[0]).add_(1)
    gradients = torch.autograd.grad(y.square().sum(), inputs, create_graph=penalty)
    return [y, *(torch.autograd.grad(gradients[0].square().sum(), inputs) if penalty else gradients)]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.tuples(*[st.integers(2, 9)] * 4), st.sampled_from([3, 5]), st.sampled_from([2, (1, 3)]), *[st.booleans()] * 2)
def test_any_shape_and_stride(sizes, kernel, stride, bias, penalty):
    torch.manual_seed(0)
    layer = nn.Conv2d(sizes[1], sizes[1], kernel, stride, kernel // 2, groups=sizes[1], bias=bias)
    x, exact = torch.randn(sizes), copy.deepcopy(layer).double()
    assert accelerate(layer) == [""]
    for found, expected in zip(
        results(layer, x, True, penalty), results(exact, x.double(), False, penalty), strict=True
    ):
        assert found.shape == expected.shape
        assert (found - expected).norm() < 3e-2 * (expected.norm() + 0.1)

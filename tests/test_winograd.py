"""Winograd's convolution against `conv2d` in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dstrain.engine.recompute import recomputed
from dstrain.ops import accelerate, winograd_conv2d
from dstrain.ops.winograd import choice, function, tiles


def maps(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def require_close(found, expected):
    for own, exact in zip(found, expected, strict=True):
        assert own.shape == exact.shape
        assert (own - exact).abs().max() <= 1e-5 * exact.abs().max()


def results(convolve, *inputs):
    """The output, its gradients, and those of a penalty on them."""
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    y = convolve(*inputs)
    first = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
    return [y, *first, *torch.autograd.grad(sum(each.square().sum() for each in first), inputs)]


@pytest.fixture(params=["always", "for weights only"])
def chosen(request, monkeypatch):
    """Whatever this CPU would choose."""
    always = request.param == "always"
    monkeypatch.setattr(function, "tile_side", lambda shape, outputs, for_weights: 4 * (always or for_weights))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(tiles.POINTS)), st.tuples(*(st.integers(1, most) for most in (5, 9, 7, 13, 13))))
def test_any_tile_on_any_shape(side, sizes):
    torch.manual_seed(0)
    batch, channels, outputs, height, width = sizes
    x, weight, grad = (
        maps(batch, channels, height, width),
        maps(outputs, channels, 3, 3),
        maps(batch, outputs, *sizes[3:]),
    )
    exact = [tensor.double().requires_grad_() for tensor in (x, weight)]
    y = F.conv2d(*exact, padding=1)
    found = [tiles.convolve(x, weight, side, False), tiles.convolve(grad, weight, side, True)]
    require_close([*found, tiles.weight_gradient(x, grad, side)], [y, *torch.autograd.grad(y, exact, grad.double())])


def test_gradients_of_two_orders_in_several_pieces(chosen):
    torch.manual_seed(0)
    inputs = maps(5, 128, 43, 41), torch.randn(64, 128, 3, 3) / 30, torch.randn(64)
    assert len(tiles._pieces(inputs[0], 64, 4)) > 1
    exact = results(lambda *given: F.conv2d(*given, padding=1), *(tensor.double() for tensor in inputs))
    require_close(results(winograd_conv2d, *inputs), exact)


def test_the_operators_are_registered_rightly(chosen):
    x, weight = maps(2, 5, 6, 7).requires_grad_(), torch.randn(4, 5, 3, 3, requires_grad=True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.dstrain.winograd_conv2d, (x, weight, False), test_utils=checks)
    torch.library.opcheck(torch.ops.dstrain.winograd_conv2d_weight_gradient, (x, maps(2, 4, 6, 7)), test_utils=checks)
    with FlopCounterMode(display=False) as counter:
        winograd_conv2d(x, weight).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 2 * 6 * 7 * weight.numel()


def test_only_wide_plain_layers_change_and_recomputing_changes_nothing(chosen):
    torch.manual_seed(0)
    wide = [layer for n in range(4) for layer in (nn.Conv2d(64, 64, 3, padding=1, bias=n < 2), nn.ReLU(inplace=True))]
    others = [nn.Conv2d(64, 64, 3, **odd) for odd in ({"stride": 2, "padding": 1}, {"groups": 2, "padding": 1}, {})]
    stock, x = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *wide, *others), maps(2, 3, 12, 12)
    fast = copy.deepcopy(stock)
    assert accelerate(fast) == ["1", "3", "5", "7"]
    require_close([fast(x)], [stock(x)])
    plain = torch.autograd.grad(fast(x).square().sum(), [*fast.parameters()])
    loss = recomputed(fast, fast.forward, True, x).square().sum()
    assert all(map(torch.equal, torch.autograd.grad(loss, [*fast.parameters()]), plain))
    with torch.autocast("cpu", torch.bfloat16):
        assert fast(x).equal(stock(x))


def test_little_work_is_left_to_conv2d():
    assert choice.tile_side((8, 64, 8, 8), 64, True) == choice.DIRECT
    assert choice.tile_side((64, 512, 16, 16), 512, True) == 4

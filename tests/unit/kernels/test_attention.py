"""The CPU's attention against the stock one in float64, whatever this CPU is."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dstrain.engine.recompute import recomputed
from dstrain.kernels import attention
from dstrain.ops import accelerate
from dstrain.report.flops import training_flops

seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module", autouse=True)
def always_chosen():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_gains_here", lambda: True)
        patch.setattr(attention, "_SCORES_OF_A_HEAD", range(1, 400))
        patch.setattr(attention, "_SCORES_AT_ONCE", 400)
        yield


def error(found, expected):
    assert [each.shape for each in found] == [each.shape for each in expected]
    return max(((own - exact).norm() / (exact.norm() + 0.1)).item() for own, exact in zip(found, expected, strict=True))


def results(layer, x, half):
    """The output, changed in place as by a ReLU, and the gradients."""
    inputs = [x.clone().requires_grad_(), *layer.parameters()]
    with torch.autocast("cpu", torch.bfloat16, half):
        y = layer(inputs[0]).add_(1)
    return [y, *torch.autograd.grad(y.square().sum(), inputs)]


@seeded
@given(st.tuples(*[st.integers(1, 13)] * 6), st.sampled_from([None, 0.2]))
def test_attention_of_any_shape(sizes, scale):
    torch.manual_seed(0)
    batch, heads, queries, keys, width, values = sizes
    shapes = [(queries, width), (keys, width), (keys, values), (queries, values)]
    *inputs, grad = (torch.randn(batch, n, heads, w).bfloat16().transpose(1, 2).requires_grad_() for n, w in shapes)
    found = attention.attention(*inputs, attn_mask=None, dropout_p=0.0, scale=scale)
    exact = F.scaled_dot_product_attention(*(each.double() for each in inputs), scale=scale)
    assert error(*([y, *torch.autograd.grad(y, inputs, grad.to(y.dtype))] for y in (found, exact))) < 2e-2


@pytest.mark.parametrize("options", [{"is_causal": True}, {"dropout_p": 0.5}, {"attn_mask": torch.eye(5).bool()}])
def test_other_attention_is_left_to_torch(options):
    inputs, outputs = torch.randn(3, 2, 2, 5, 4).bfloat16(), []
    for attend in (attention.attention, F.scaled_dot_product_attention):
        torch.manual_seed(0)
        outputs.append(attend(*inputs, **options))
    assert torch.equal(*outputs)


def test_a_transformer_keeps_its_gradients_and_flops_and_recomputing_changes_nothing():
    torch.manual_seed(0)
    stock = timm.create_model("test_vit", img_size=64, num_classes=5)
    fast, x = copy.deepcopy(stock), torch.randn(4, 3, 64, 64)
    assert [len(accelerate(fast)) for _ in range(2)] == [len(fast.blocks), 0]
    assert fast(x).equal(stock(x))
    assert 0 < error(results(fast, x, True), results(stock, x, True)) < 5e-2
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert len({training_flops(model, lambda model=model: len(model(x))) for model in (stock, fast)}) == 1
        plain = fast(x).sum()
        budgeted = recomputed(fast, fast.forward, True, x).sum()
    assert all(map(torch.equal, *(torch.autograd.grad(loss, [*fast.parameters()]) for loss in (plain, budgeted))))


def test_an_export_sees_stock_operators_and_the_compiler_one_graph():
    model, x = timm.create_model("test_vit", img_size=64).eval(), torch.randn(2, 3, 64, 64)
    assert accelerate(model)
    assert "dstrain" not in str(torch.export.export(model, (x,)).graph)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.compile(model, backend="eager", fullgraph=True)(x).equal(model(x))

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dstrain.models.replknet import RepLKNet, replknet31b, replknet31l, replknetxl

DEPTHS = (1, 2, 1)


def small_model(**changes):
    torch.manual_seed(0)
    sizes = {"widths": (16, 24, 32), "depths": DEPTHS, "kernels": (21, 13, 7), "dw_ratio": 1.5, "num_classes": 5}
    model = RepLKNet(**sizes | changes)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                nn.init.uniform_(tensor, 0.5, 1.0)
    return model


def reference_logits(state, x):
    """The architecture in training mode, from stock functions and the published names alone."""

    def bn(name, x):
        return F.batch_norm(x, None, None, state[f"{name}.weight"], state[f"{name}.bias"], training=True)

    def unit(name, x, stride=1):
        weight = state[f"{name}.conv.weight"]
        groups = x.shape[1] // weight.shape[1]
        return bn(f"{name}.bn", F.conv2d(x, weight, stride=stride, padding=weight.shape[2] // 2, groups=groups))

    for index, stride in enumerate((2, 1, 1, 2)):
        x = F.relu(unit(f"stem.{index}", x, stride))
    for stage, depth in enumerate(DEPTHS):
        if stage:
            x = F.relu(unit(f"transitions.{stage - 1}.1", F.relu(unit(f"transitions.{stage - 1}.0", x)), 2))
        for pair in range(depth):
            block, ffn = (f"stages.{stage}.blocks.{2 * pair + half}" for half in (0, 1))
            y = F.relu(unit(f"{block}.pw1", bn(f"{block}.prelkb_bn", x)))
            y = unit(f"{block}.large_kernel.lkb_origin", y) + unit(f"{block}.large_kernel.small_conv", y)
            x = x + unit(f"{block}.pw2", F.relu(y))
            x = x + unit(f"{ffn}.pw2", F.gelu(unit(f"{ffn}.pw1", bn(f"{ffn}.preffn_bn", x))))
    return F.linear(bn("norm", x).mean((2, 3)), state["head.weight"], state["head.bias"])


def size_of(model):
    return sum(parameter.numel() for parameter in model.parameters()), len(model.state_dict())


@pytest.mark.parametrize(
    ("build", "training", "merged"),
    [
        (replknet31b, (79_864_168, 1171), (79_527_272, 931)),
        (replknet31l, (172_671_016, 1171), (172_165_672, 931)),
        (replknetxl, (335_435_752, 1027), (335_399_656, 931)),
    ],
)
def test_published_sizes(build, training, merged):
    with torch.device("meta"):
        model = build()
    assert size_of(model) == training
    assert size_of(model.reparameterize()) == merged
    assert "stages.2.blocks.34.large_kernel.lkb_reparam.bias" in model.state_dict()


def test_logits_match_the_reference():
    model, x = small_model(), torch.randn(4, 3, 64, 48)
    expected = reference_logits(copy.deepcopy(model).double().state_dict(), x.double())
    torch.testing.assert_close(model(x).double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_match_the_reference(device, monkeypatch):
    # Rounding can carry a value across ReLU's kink, which moves every earlier gradient by about 1%.
    monkeypatch.setattr(F, "relu", F.silu)
    model, x = small_model().to(device), torch.randn(4, 3, 64, 48).to(device)
    state = {name: parameter.detach().double().requires_grad_() for name, parameter in model.named_parameters()}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        (model(x).square().sum() + reference_logits(state, x.double()).square().sum()).backward()
    largest = max(parameter.grad.abs().max() for parameter in state.values()).item()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad.double(), state[name].grad, rtol=1e-3, atol=1e-4 * largest)


def test_autocast_stays_near_fp32():
    model, x = small_model().eval(), torch.randn(2, 3, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(x)
    logits.sum().backward()
    assert logits.dtype == torch.bfloat16
    assert (logits - model(x)).norm() < 0.05 * logits.norm()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("small_kernel", [5, None])
@pytest.mark.parametrize("fold_batch_norms", [False, True])
def test_reparameterisation_keeps_the_function(small_kernel, fold_batch_norms):
    model, x = small_model(small_kernel=small_kernel).eval(), torch.randn(2, 3, 64, 64)
    merged = copy.deepcopy(model).train().reparameterize(fold_batch_norms=fold_batch_norms)
    torch.testing.assert_close(merged(x), model(x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(merged.reparameterize()(x), model(x), rtol=1e-4, atol=1e-4)
    assert any(".bn." in name for name in merged.state_dict()) != fold_batch_norms


def test_layer_ids_are_the_published_ones():
    with torch.device("meta"):
        model = replknet31b()
    ids = model.layer_ids()
    expected = {"stem.": 0, "stages.0.": 1, "transitions.0.": 1, "stages.1.": 2, "transitions.1.": 2}
    expected |= {f"stages.2.blocks.{index}.": 3 + index // 4 for index in range(36)}
    expected |= {"transitions.2.": 11, "stages.3.": 12, "norm.": 13, "head.": 13}
    assert ids == {
        name: next(layer for prefix, layer in expected.items() if name.startswith(prefix))
        for name, _ in model.named_parameters()
    }


def test_drop_path_rises_evenly_over_the_pairs():
    model = small_model(drop_path_rate=0.3)
    rates = [block.drop_path.drop_prob for stage in model.stages for block in stage.blocks]
    assert rates == pytest.approx([0, 0, 0.1, 0.1, 0.2, 0.2, 0.3, 0.3])


def test_without_classes_the_model_returns_pooled_features():
    assert small_model(num_classes=0, in_chans=1)(torch.randn(2, 1, 33, 20)).shape == (2, 32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"depths": (1, 1)}, "each stage"), ({"kernels": (8, 7, 7)}, "odd"), ({"small_kernel": 9}, "fit inside")],
)
def test_impossible_sizes_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        small_model(**changes)

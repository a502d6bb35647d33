"""An activation budget against plain autograd, in one process."""

import copy
import random
import shutil

import pytest
import timm
import torch
import torch.nn.functional as F
from support.allocations import Alive
from torch import nn

from dstrain.engine.activations import Activations, Call
from dstrain.engine.layout import Layout
from dstrain.engine.precision import Precision
from dstrain.engine.prepare import Preparation, prepare_model
from dstrain.engine.user_json import UserJson
from dstrain.models.replknet import RepLKNet
from dstrain.solver.planning.workload import measure
from dstrain.tasks import Loss, Step, Task


class Squares(Task):
    def loss(self, batch, step):
        return Loss(self.model(batch).float().square().mean())


def layout_for(precision="fp32"):
    return Layout(torch.device("cpu"), Precision(precision), UserJson({}, ""), {"stage": 0})


def activations_of(model, inputs, layout):
    """Measured on two samples, as a run does."""
    return measure(Squares(model), inputs[:2].clone(), 2, Step(0, 0, 0), layout, real=True).activations(len(inputs))


def prepared(model, layout, **settings):
    task = Squares(copy.deepcopy(model))
    prepare_model(task, layout, Preparation(**settings))
    torch.manual_seed(1)
    random.seed(1)
    return task


def results(task):
    return [*(p.grad for p in task.parameters() if p.grad is not None), *task.buffers(), torch.rand(1)]


def step(model, inputs, layout, **settings):
    """Gradients, buffers and the generator's next draw; and the bytes alive between the two passes."""
    task = prepared(model, layout, **settings)
    with Alive() as alive, layout.precision.autocast(layout.device, cache=False):
        loss = task.loss(inputs, None).total
    held = alive.now()
    loss.backward()
    return results(task), held


def require_the_same(model, inputs, shares, precision="fp32"):
    layout = layout_for(precision)
    expected, whole = step(model, inputs, layout)
    activations = activations_of(model, inputs, layout)
    assert activations.peak() == pytest.approx(whole, rel=0.1)
    for limit in {activations.least, *(max(int(whole * share), activations.least) for share in shares)}:
        found, held = step(model, inputs, layout, recomputation=activations.within(limit))
        assert held <= limit + 0.02 * whole  # the rest is copies of BatchNorm's statistics
        assert all(torch.equal(first, second) for first, second in zip(found, expected, strict=True))
    return activations.least / whole


@pytest.mark.parametrize(
    "make",
    [
        lambda: timm.models.ResNet(
            timm.models.Bottleneck, (3, 4, 6, 3), channels=(32, 32, 32, 32), zero_init_last=False
        ),
        lambda: timm.models.VisionTransformer(64, 8, embed_dim=16, num_heads=2, attn_drop_rate=0.1, drop_path_rate=0.1),
        lambda: RepLKNet(kernels=[13] * 4, depths=[1, 1, 3, 1], widths=[8] * 4, drop_path_rate=0.2),
    ],
)
def test_real_architectures_give_the_same_bits_within_the_budget(make):
    torch.manual_seed(0)
    assert require_the_same(make(), torch.randn(4, 3, 64, 64), [0.6]) < 0.6


class Conjugate(nn.Module):
    def forward(self, x):
        return (torch.fft.fft(x).conj().imag * x).tanh()


@pytest.mark.parametrize("activation", [nn.RReLU, Conjugate, nn.GELU, lambda: nn.ReLU(inplace=True), nn.Dropout])
def test_a_plain_sequence_without_blocks_is_recomputed_in_stretches(activation):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(18) for layer in (nn.Linear(32, 32), activation())))
    assert require_the_same(model, torch.randn(64, 32), [0.7]) < 0.6


class Tangle(nn.Module):
    """A random graph of views, writes in place, draws, and buffers and attributes that change."""

    def __init__(self, seed):
        super().__init__()
        self.seed, self.calls = seed, 0
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
        self.spectral, self.norm = nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)), nn.BatchNorm1d(32)
        self.register_buffer("drift", torch.ones(32))

    def forward(self, x):
        chance, values = random.Random(self.seed), [self.layers[0](x)]
        self.calls += 1
        moves = [
            lambda a, b: chance.choice(self.layers)(a).relu_(),
            lambda a, b: a * b.sigmoid(),
            lambda a, b: F.dropout(a, 0.3),
            lambda a, b: F.rrelu(a, training=True),
            lambda a, b: self.norm(a).add_(b),
            lambda a, b: self.spectral(a).tanh(),
            lambda a, b: torch.cat([a[:, 16:], b.t()[:16].t()], dim=1).sin(),
            lambda a, b: (a * self.drift.clone(), self.drift.mul_(0.9))[0].cos(),
            lambda a, b: (a * (random.random() + self.calls)).tanh(),
        ]
        for _ in range(12):
            values.append(chance.choice(moves)(values[-1], chance.choice(values[-3:])))
        return values[-1]


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_give_the_same_bits(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(Tangle(4 * seed + number) for number in range(4)))
    assert require_the_same(model, torch.randn(256, 32), [1.1, 0.7], "bf16" if seed % 2 else "fp32") < 0.7


def test_what_is_cheapest_per_byte_goes_first_and_of_equal_blocks_the_earlier():
    """Each block has an input of 1 byte and stores 10 more. A recomputed one keeps 1, and needs 11 while it runs."""
    flops = {"a": 10**6, "b": 1, "c": 1, "d": 1}
    calls = [Call(name, {2 * n}, set(), {2 * n, 2 * n + 1}, flops[name]) for n, name in enumerate(flops)]
    activations = Activations([1, 10] * 4, [calls], frozenset(flops))
    chosen = {limit: "".join(sorted(activations.within(limit).regions)) for limit in (44, 43, 33, 23)}
    assert chosen == {44: "", 43: "b", 33: "bc", 23: "abcd"}
    assert activations.least == 14


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(32), nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(self.norm(x))), 0.3))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_blocks_keep_their_budget_and_their_gradients_with_dropout():
    torch.manual_seed(0)
    model, inputs, layout = nn.Sequential(*(Residual() for _ in range(8))), torch.randn(256, 32), layout_for()
    activations, found = activations_of(model, inputs, layout), []
    for limit in (activations.peak(), int(0.4 * activations.peak()), activations.least):
        task, held = prepared(model, layout, compilation="blocks", recomputation=activations.within(limit)), {}

        def pack(tensor, held=held):
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = task.loss(inputs, None).total
        loss.backward()
        assert task.model.is_compiled
        assert sum(held.values()) - sum(weight.nbytes for weight in task.parameters()) <= limit
        found.append((results(task), sum(held.values())))
    assert found[0][1] > found[1][1] > found[2][1]
    for tensors, _ in found[1:]:
        torch.testing.assert_close(tensors, found[0][0], atol=1e-6, rtol=1e-4)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_hook_within_one_compiled_block_is_called():
    task, seen = prepared(nn.Sequential(*(Residual() for _ in range(3))), layout_for(), compilation="blocks"), []
    task.model[2].up.register_forward_hook(lambda module, inputs, output: seen.append(output))
    task.loss(torch.randn(256, 32), None).total.backward()
    assert task.model.is_compiled and [each.shape for each in seen] == [(256, 128)]

"""An activation budget against plain autograd, in one process."""

import copy
import random
import re
from contextlib import nullcontext

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dstrain.config.sizes import read_size
from dstrain.engine.recompute.budget import Budget
from dstrain.errors import UserError
from dstrain.models.replknet import RepLKNet


class Alive(TorchDispatchMode):
    """The bytes that operators have allocated and that are still alive, by a count of its own."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        given = {StorageWeakRef(t.untyped_storage()) for t in tree_leaves([args, kwargs]) if torch.is_tensor(t)}
        result = operator(*args, **(kwargs or {}))
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if StorageWeakRef(storage) not in given and operator.overloadpacket is not torch.ops.aten.set_:
                self.sizes[StorageWeakRef(storage)] = storage.nbytes()
        return result

    def now(self):
        return sum(size for storage, size in self.sizes.items() if not storage.expired())


def step(model, inputs, budget=None, autocast=False):
    """Gradients, buffers and the generator's next draw; and the bytes alive between the two passes."""
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    half = torch.autocast("cpu", enabled=autocast, cache_enabled=False)
    with Alive() as alive, budget.forward_pass(0) if budget else nullcontext(), half:
        loss = model(inputs).float().square().mean()
    held = alive.now()
    loss.backward()
    return [*(p.grad for p in model.parameters() if p.grad is not None), *model.buffers(), torch.rand(1)], held


def require_the_same(model, inputs, shares, autocast=False):
    expected, whole = step(model, inputs, autocast=autocast)
    with pytest.raises(UserError, match="need at least") as refusal:
        step(model, inputs, Budget(1), autocast)
    least = read_size(re.search(r"at least (\S+),", str(refusal.value))[1])
    for limit in {least, *(max(int(whole * share), least) for share in shares)}:
        budget = Budget(limit)
        for _ in range(2):  # without a precedent, and with one
            found, held = step(model, inputs, budget, autocast)
            assert held <= limit + 0.02 * whole  # the rest is copies of BatchNorm's statistics
            assert all(torch.equal(first, second) for first, second in zip(found, expected, strict=True))
    return least / whole


@pytest.mark.parametrize(
    "make",
    [
        lambda: timm.models.ResNet(timm.models.Bottleneck, (3, 4, 6, 3), channels=(4, 8, 8, 8), zero_init_last=False),
        lambda: timm.models.VisionTransformer(64, 8, embed_dim=16, num_heads=2, attn_drop_rate=0.1, drop_path_rate=0.1),
        lambda: RepLKNet(kernels=[13] * 4, depths=[1, 1, 3, 1], widths=[8] * 4, drop_path_rate=0.2),
    ],
)
def test_real_architectures_give_the_same_bits_within_the_budget(make):
    torch.manual_seed(0)
    assert require_the_same(make(), torch.randn(4, 3, 64, 64), [0.6]) < 0.6


class Tangle(nn.Module):
    """A random graph of views, writes in place, draws, changing buffers and unseen writes."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
        self.spectral, self.norm = nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)), nn.BatchNorm1d(32)
        self.register_buffer("drift", torch.ones(32))

    def forward(self, x):
        chance, values = random.Random(self.seed), [self.layers[0](x)]
        moves = [
            lambda a, b: chance.choice(self.layers)(a).relu_(),
            lambda a, b: a * b.sigmoid(),
            lambda a, b: F.dropout(a, 0.3),
            lambda a, b: self.norm(a).add_(b),
            lambda a, b: self.spectral(a).tanh(),
            lambda a, b: torch.cat([a[:, 16:], b.t()[:16].t()], dim=1).sin(),
            lambda a, b: (a * self.drift.clone(), self.drift.mul_(0.9))[0].cos(),
            lambda a, b: torch.fft.irfft(torch.fft.rfft(a.float()) * torch.fft.rfft(b.float()).conj()).tanh(),
            self.half_overwritten,
            self.filled_unseen,
        ]
        for _ in range(30):
            values.append(chance.choice(moves)(values[-1], chance.choice(values[-3:])))
        return values[-1]

    def half_overwritten(self, a, b):
        copied = a.clone()
        copied[::2] = b[1::2].square()
        return F.layer_norm(copied, [32])

    def filled_unseen(self, a, b):
        buffer = torch.zeros(a.shape)
        buffer.numpy()[:] = 0.5
        return a * (buffer.add_(b.detach()) if self.seed % 4 else buffer)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_give_the_same_bits(seed):
    torch.manual_seed(seed)
    require_the_same(Tangle(seed), torch.randn(64, 32), [1.1, 0.7], autocast=seed % 2 == 1)


def test_what_is_cheapest_per_byte_goes_first():
    class Counted(TorchDispatchMode):
        products = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            Counted.products += operator is torch.ops.aten.addmm.default
            return operator(*args, **(kwargs or {}))

    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(1024, 1024), nn.LeakyReLU())))
    inputs, budget = torch.randn(128, 1024), Budget(13 * 128 * 1024 * 4)  # of 16 maps
    for _ in range(3):
        Counted.products = 0
        with Counted():
            with budget.forward_pass(0):
                loss = model(inputs).sum()
            loss.backward()
    assert Counted.products == 8

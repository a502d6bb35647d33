"""Models and tasks that do what a plain loop allows and DeepSpeed does not expect."""

import os
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from dstrain.tasks import Loss, Pass, Task
from dstrain.tasks.classification import Classification
from support import zoo


class Around(nn.Module):
    """Two linear layers around a middle that each subclass defines."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(108, 8), nn.Linear(8, 7)
        self.build()

    def build(self):
        self.middle = nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.through(self.first(x.flatten(1)).tanh(), x[:, 0, 0, 0] > 0))

    def through(self, h, choice):
        return self.middle(h)


class Renormed(Around):
    """Each rank looks up, and so bounds, another row."""

    def build(self):
        self.table = nn.Embedding(4, 8, max_norm=0.5)

    def through(self, h, choice):
        return h + self.table(choice.long())


class Clamped(Around):
    def through(self, h, choice):
        self.middle.weight.data.clamp_(-0.1, 0.1)
        return self.middle(h)


class Reassigned(Around):
    def through(self, h, choice):
        self.middle.weight.data = self.middle.weight.data.renorm(2, 0, 0.25)
        return self.middle(h)


class StartsFromData(Around):
    def build(self):
        self.shift = nn.Parameter(torch.zeros(8))
        self.register_buffer("started", torch.tensor(False))

    def through(self, h, choice):
        if self.training and not self.started:
            self.shift.data.copy_(-h.mean(0))
            self.started.fill_(True)
        return h + self.shift


class Sparse(Around):
    def build(self):
        self.table, self.rows = nn.Embedding(2, 8, sparse=True), nn.Parameter(torch.randn(2, 8))

    def through(self, h, choice):
        return h + self.table(choice.long()) + F.embedding(choice.long(), self.rows, sparse=True)


class Reentrant(Around):
    def __init__(self, calls: int = 1):
        super().__init__()
        self.calls = calls

    def through(self, h, choice):
        for _ in range(self.calls):
            h = checkpoint(self.middle, h, use_reentrant=True).tanh()
        return h


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, h, choice):
        return torch.stack([(self.left if left else self.right)(row) for row, left in zip(h, choice, strict=True)])


class RoutedBlocks(Around):
    """The first block's input needs no gradient, the second is called twice, and each rank uses other layers."""

    def build(self):
        self.first.requires_grad_(False)
        self.blocks = nn.ModuleList([Routed(), Routed()])

    def through(self, h, choice):
        for block in (*self.blocks, self.blocks[1]):
            h = block(h, choice).tanh()
        return h


class Tapped(Around):
    """The loss comes from within the last block, and not from what that returns."""

    def build(self):
        self.blocks = nn.Sequential(zoo.Block(8, 0.0), zoo.Block(8, 0.0))

    def through(self, h, choice):
        taps = []
        with self.blocks[1].down.register_forward_hook(lambda layer, inputs, output: taps.append(output)):
            self.blocks(h)
        return taps[0]


def with_parameter(kind: str):
    model = Around()
    model.extra = {
        "lazy": lambda: nn.LazyLinear(3),
        "empty": lambda: nn.Parameter(torch.zeros(0, 8)),
        "complex": lambda: nn.Parameter(torch.ones(2, dtype=torch.complex64)),
        "alias": lambda: nn.Parameter(model.middle.weight.data),
    }[kind]()
    return model


class Clipping(Classification):
    def after_update(self, step, weights):
        for parameter in self.model.parameters():
            parameter.data.clamp_(-0.2, 0.2)


class Thawing(Classification):
    def before_epoch(self, step, weights):
        self.model.frozen.requires_grad_(step.epoch > 0)


class Distilling(Task):
    def __init__(self, model):
        super().__init__(model)
        self.teacher = zoo.NormNet(dropout=0.5).requires_grad_(False).eval()

    def loss(self, batch, step):
        return Loss((self.model(batch[0]) - self.teacher(batch[0])).square().sum())

    def evaluate(self, batch):
        error = (self.model(batch[0]) - self.teacher(batch[0])).abs().sum()
        return {"count": len(batch[0]), "mae": error, "gap": error}


class Hungry(zoo.Net):
    """Runs out of memory with more than two samples, on the ranks that HUNGRY names."""

    def forward(self, x):
        if len(x) > 2 and torch.is_grad_enabled() and str(zoo.rank()) in os.environ["HUNGRY"]:
            torch.empty(2**50)
        return super().forward(x)


class Cancelling(Task):
    def passes(self, step):
        return [Pass(partial(self.scaled, factor)) for factor in (1024, 1, -1024)]

    def scaled(self, factor, batch, step):
        return Loss(self.model.gain.float() * factor * len(batch[0]))


class NeedsFp32(Around):
    def through(self, h, choice):
        return h.float().lerp(self.middle.bias.expand_as(h), 0.5)


class Cached(nn.Module):
    """Each block adds to a list, and changes a dict and an object, all of which the later blocks read."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

        def forward(self, features, state, memory):
            features.append(self.down(self.up(sum(features) + state["x"]).tanh()))
            state["x"] = state["x"] + features[-1].sin() * memory.gain
            memory.gain = memory.gain * features[-1].cos()
            return state["x"]

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(108, 16), nn.Linear(16, 7)
        self.blocks = nn.ModuleList(self.Block() for _ in range(3))

    def forward(self, x):
        x = self.stem(x.flatten(1))
        features, state, memory = [x], {"x": x}, SimpleNamespace(gain=x.cos())
        for block in self.blocks:
            x = block(features, state, memory)
        return self.head(x + sum(features))


def gradient_penalty(net, inputs, labels):
    logits = net(inputs := inputs.clone().requires_grad_())
    (slope,) = torch.autograd.grad(logits.square().sum(), inputs, create_graph=True)
    return F.cross_entropy(logits, labels, reduction="sum") + 0.1 * slope.square().sum()


class GradientPenalty(Task):
    def loss(self, batch, step):
        return Loss(gradient_penalty(self.model, *batch))


class WeightPenalty(Task):
    def loss(self, batch, step):
        return Loss(self.model(batch[0]).sum() + sum(weight.square().sum() for weight in self.model.parameters()))

"""A user's own models, data sets and tasks. Faults come from the environment, so configs stay the same."""

import os
import random
import signal
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from dstrain import Callback
from dstrain.tasks import Loss, Pass, Task
from dstrain.tasks.classification import Classification


def rank():
    return int(os.environ.get("RANK", 0))


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 11), nn.Linear(11, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(torch.tanh(self.up(self.norm(x)))))


class Net(nn.Module):
    """Sizes that no rank count divides, with tied, frozen, unused and zero-dimensional parameters."""

    def __init__(self, classes: int = 7, width: int = 13, dropout: float = 0.0, activation: str = "Tanh"):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 3)
        self.activation = getattr(nn, activation)()
        self.embed = nn.Linear(5 * 16, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.blocks = nn.Sequential(Block(width, dropout), Block(width, dropout))
        self.tied, self.twin = nn.Linear(width, width), nn.Linear(width, width)
        self.twin.weight = self.tied.weight
        self.unused = nn.Linear(3, 3)
        self.gain = nn.Parameter(torch.tensor(4.0))
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        x = self.blocks(self.frozen(self.embed(self.activation(self.conv(x)).flatten(1))))
        return self.head(self.twin(torch.tanh(self.tied(x)))) * self.gain


class NormBlock(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(6, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(torch.tanh(self.bn(self.conv(x))))


class NormNet(nn.Module):
    def __init__(self, num_classes: int = 7, dropout: float = 0.0, momentum: float = 0.1):
        super().__init__()
        self.input_bn = nn.BatchNorm2d(3, momentum=momentum, affine=False)
        self.stem = nn.Conv2d(3, 6, 3).to(memory_format=torch.channels_last)
        self.blocks = nn.ModuleList([NormBlock(dropout), NormBlock(dropout)])
        self.head = nn.Linear(6, num_classes)

    def forward(self, x):
        x = self.stem(self.input_bn(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(dim=(2, 3)))


class WideNet(nn.Module):
    """Large enough for DeepSpeed to swap it to NVMe."""

    def __init__(self, width: int = 1031):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(108, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())
        self.head = nn.Linear(width, 7)

    def forward(self, x):
        return self.head(self.layers(x))


class Branching(nn.Module):
    """Each sample goes through one of two experts. In `Pictures`, runs of eight samples choose the same."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(108, 7), nn.Linear(108, 7)])

    def forward(self, x):
        return torch.stack([self.experts[int(row[0] > 0)](row) for row in x.flatten(1)])


class Pictures(torch.utils.data.Dataset):
    def __init__(self, size: int = 48, seed: int = 0, noise: float = 0.0, offset: float = 0.0):
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.randint(7, (size,), generator=generator)
        self.images = torch.randn(size, 3, 6, 6, generator=generator) + self.labels.view(-1, 1, 1, 1) / 7 + offset
        self.images[:, 0, 0, 0] = torch.arange(size) // 8 % 2 - 0.5 + offset
        self.noise, self.split = noise, "TRAIN" if seed == 0 else "VAL"

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        if folder := os.environ.get(f"{self.split}_READS"):
            with open(f"{folder}.{rank()}", "a") as file:
                file.write(f"{index}\n")
        if str(index) in os.environ.get(f"{self.split}_UNREADABLE", "").split():
            raise OSError(f"sample {index} is broken")
        image = self.images[index]
        if str(index) in os.environ.get(f"{self.split}_NAN", "").split():
            image = image * torch.nan
        if self.noise:
            image = image + self.noise * (torch.randn(3, 6, 6) + random.random() + np.random.rand())
        return image, int(self.labels[index])


def act(action):
    if action == "raise":
        raise ValueError("the user's code broke")
    if action == "hang":
        time.sleep(600)
    else:
        os.kill(os.getpid(), getattr(signal, action))


class Troubled(Classification):
    """FAULT is `action rank place number`: at that update, or at that batch of the first evaluation."""

    evaluated = 0

    def _strike(self, place, number):
        action, *when = os.environ.get("FAULT", "none").split()
        if when == [str(rank()), place, str(number)]:
            act(action)

    def loss(self, batch, step):
        self._strike("update", step.index + 1)
        time.sleep(float(os.environ.get("SLOW", 0)))
        loss = super().loss(batch, step)
        if str(step.index + 1) in os.environ.get("INFINITE_LOSS", "").split() and rank() == 0:
            return Loss(loss.total + torch.inf)
        return loss

    def evaluate(self, batch):
        self.evaluated += 1
        self._strike("evaluation", self.evaluated)
        return super().evaluate(batch)


class Tokens(Task):
    """Only some samples count, as only some tokens do in a language model."""

    def counts(self, batch):
        return {"tokens": (batch[1] < 3).sum()}

    def loss(self, batch, step):
        inputs, labels = batch
        return Loss((F.cross_entropy(self.model(inputs), labels, reduction="none") * (labels < 3)).sum(), per="tokens")


class Sandwich(Task):
    def passes(self, step):
        return [Pass(lambda batch, step, scale=scale: self.scaled(batch, scale)) for scale in (1.0, 0.5, 0.25)]

    def scaled(self, batch, scale):
        return Loss(F.cross_entropy(self.model(batch[0] * scale), batch[1], reduction="sum"))


class Gan(Task):
    def __init__(self, model):
        super().__init__(model)
        self.critic = nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 1))

    def parts(self):
        return {"main": self.model, "critic": self.critic}

    def passes(self, step):
        return [Pass(self.generator_loss)] + [Pass(self.critic_loss, "critic")] * (step.index >= 1)

    def generator_loss(self, batch, step):
        fake = self.model(batch[0])
        step.shared["fake"] = fake.detach()
        return Loss(F.softplus(-self.critic(fake)).sum())

    def critic_loss(self, batch, step):
        real = F.one_hot(batch[1], 7).float()
        return Loss((F.softplus(self.critic(step.shared["fake"])) + F.softplus(-self.critic(real))).sum())


class Momentum(Task):
    """A teacher that follows the model, and state of the task's own."""

    def __init__(self, model):
        super().__init__(model)
        self.teacher = Net().requires_grad_(False)
        self.register_buffer("temperature", torch.tensor(1.0))

    def loss(self, batch, step):
        logits = self.model(batch[0])
        agreement = (logits - self.teacher(batch[0])).square().sum() / self.temperature
        return Loss(F.cross_entropy(logits, batch[1], reduction="sum") + 0.1 * agreement)

    def before_epoch(self, step, weights):
        self.temperature += 0.5

    def after_update(self, step, weights):
        for name, weight in weights(self.model):
            self.teacher.get_parameter(name).lerp_(weight, 0.3)


class Remote(Classification):
    def __init__(self, model, api_key: str, url: str):
        super().__init__(model)


class Stray(Classification):
    def __init__(self, model):
        super().__init__(model)
        self.temperature = nn.Parameter(torch.ones(()))


def pointwise_net():
    layers = [nn.Conv2d(3, 4, 1), nn.Tanh(), nn.Flatten(), nn.Linear(144, 7)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class SavingOnRequest(Callback):
    def on_update_end(self, trainer):
        if trainer.rank == 1 and trainer.state.step == 2:
            trainer.save_requested = True

    def state_dict(self):
        return {"value": np.float32(1)}

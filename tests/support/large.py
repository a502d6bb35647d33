"""Models that tell when they are built, sharded or recomputed wrongly."""

import copy
import json
import os
from pathlib import Path

import torch
from torch import nn

from support import zoo


class Awkward(nn.Module):
    """Initialised in the ways that DeepSpeed's zero.Init gets wrong, and with sizes that two ranks do not divide."""

    def __init__(self, width: int = 45):
        super().__init__()
        self.embed = nn.Linear(108, width)
        self.position = nn.Parameter(torch.zeros(width, width))
        self.layers = nn.ModuleList(copy.deepcopy(nn.Linear(width, width)) for _ in range(6))
        self.twin, self.head = nn.Linear(width, width), nn.Linear(width, 7)
        self.hidden = [nn.Linear(width, width).requires_grad_(False)]
        self.twin.weight = self.layers[0].weight
        nn.init.trunc_normal_(self.position, std=0.1)
        for number, layer in enumerate(self.layers):
            layer.weight.data.normal_(std=0.05)
            layer.weight.data = layer.weight.data / (1 + number)
        with torch.no_grad():
            row = self.embed.weight[3]
            self.apply(lambda module: isinstance(module, nn.Linear) and module.weight.mul_(1.1))
            row.copy_(self.position.mean())
        if note := os.environ.get("HOLLOW_SHARE"):
            with torch._C.DisableTorchFunction():
                hollow = sum(p.numel() for p in self.parameters() if p.untyped_storage().nbytes() < p.nbytes)
            Path(note).write_text(json.dumps(hollow / sum(p.numel() for p in self.parameters())))

    def forward(self, x):
        x = self.embed(x.flatten(1)) @ self.position
        for layer in self.layers:
            x = x + torch.tanh(layer(x))
        return self.head(self.twin(x) + self.hidden[0](x))


class Deep(nn.Module):
    """Mostly activations, with BatchNorm and dropout."""

    def __init__(self, side: int = 12, dropout: float = 0.2, uneven: bool = False):
        super().__init__()
        self.side = side + (zoo.rank() if uneven else 0)
        self.stem, self.head = nn.Conv2d(3, 6, 3), nn.Linear(6, 7)
        self.blocks = nn.Sequential(*(zoo.NormBlock(dropout) for _ in range(10)))

    def forward(self, x):
        x = self.stem(nn.functional.interpolate(x, self.side))
        return self.head(self.blocks(x).mean(dim=(2, 3)))

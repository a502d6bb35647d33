"""Small networks and pairs for the registration tests."""

import torch
from torch import nn

from benchmarks.plain_omnet import PlainOmNet
from dstrain.data.sampler import SampleRng
from dstrain.models.omnet import OmNet

NARROW = {"iterations": 3, "encoder": [8, 8, 6, 16], "fusion": [16, 12], "decoder": [8, 6], "regressor": [16, 8]}
# ZeRO-3 spends its time per layer.
SHALLOW = NARROW | {"fusion": [12], "decoder": [6], "regressor": [32], "encoder": [8, 6, 16]}


def twin_networks(widths=NARROW, scrambled_norms=False):
    """dstrain's form and the straightforward one, with the weights that a run of seed 0 starts from."""
    torch.manual_seed(0)
    model, plain = OmNet(**widths), PlainOmNet(**widths)
    for norm in model.modules() if scrambled_norms else []:
        if isinstance(norm, nn.BatchNorm1d):
            nn.init.normal_(norm.weight)  # a negative scale turns a channel's minimum into its maximum
            nn.init.normal_(norm.bias, std=0.3)
            nn.init.normal_(norm.running_mean, std=0.1)
    plain.take(model.state_dict())
    return model, plain


def pairs_of(source, count):
    return source.stack([source.sample(index, SampleRng("test", index)) for index in range(count)])


class Pairs:
    """A user's own data set."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.sources = torch.rand(128, 12, 3, generator=generator) * torch.rand(128, 1, 3, generator=generator)
        shifts = torch.rand(128, 3, generator=generator) - 0.5
        self.references = self.sources + shifts[:, None] + 0.08 * torch.randn(128, 12, 3, generator=generator)
        self.truths = torch.cat([torch.tensor([1.0, 0, 0, 0]).expand(128, 4), shifts], dim=1)

    def __len__(self):
        return len(self.sources)

    def __getitem__(self, index):
        return self.sources[index], self.references[index], self.truths[index]

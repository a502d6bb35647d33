"""The patch discriminator, whose spectral normalisation is updated once per training update."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FIRST_ITERATIONS = 15


class SpectralConv(nn.Conv2d):
    """A convolution with spectral normalisation, whose power iteration runs only in `iterate`.

    torch's own iterates in each forward pass, so its result would depend on the number of micro-batches.
    """

    left: Tensor
    right: Tensor

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__(in_channels, out_channels, 4, stride, padding=1, bias=False)
        self.register_buffer("left", torch.zeros(out_channels))
        self.register_buffer("right", torch.randn(self.weight[0].numel()))
        for _ in range(0 if self.weight.is_meta else FIRST_ITERATIONS):  # `dstrain plan` builds without values
            self.iterate(self.weight)

    @torch.no_grad()
    def iterate(self, weight: Tensor) -> None:
        """One power iteration. The weight is passed in, because under ZeRO-3 `self.weight` is empty out here."""
        self.left.copy_(F.normalize(weight.flatten(1) @ self.right, dim=0))
        self.right.copy_(F.normalize(self.left @ weight.flatten(1), dim=0))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            weight = self.weight.float()
            weight = weight / (self.left @ weight.flatten(1) @ self.right)
        return self._conv_forward(x, weight, None)


class Discriminator(nn.Module):
    """Logits for overlapping regions of an image: above 0 is real."""

    def __init__(self, widths: Sequence[int] = (64, 128, 256, 512)) -> None:
        super().__init__()
        strides = [2] * (len(widths) - 1) + [1, 1]
        pairs = pairwise([3, *widths, 1])
        self.layers = nn.ModuleList(SpectralConv(*pair, stride) for pair, stride in zip(pairs, strides, strict=True))
        self.least_side = 3 * 2 ** (len(widths) - 1)

    def forward(self, images: Tensor) -> Tensor:
        first, *others = self.layers
        x = first(images)
        for layer in others:
            x = layer(F.leaky_relu(x, 0.2))
        return x

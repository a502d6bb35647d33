"""A small convolutional classifier for demos and tiny images."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


class ConvBlock(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class ConvNet(nn.Module):
    """A stack of 3×3 convolutions, global average pooling and a linear head.

    Args:
        num_classes: The number of logits. With 0 the model returns pooled features.
        in_chans: The images' channels.
        widths: Each convolution's output channels. The map is halved wherever the width grows.
        dropout: The dropout rate before the head.
    """

    def __init__(
        self, num_classes: int = 10, in_chans: int = 3, widths: Sequence[int] = (32, 32, 64, 64), dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.blocks = nn.Sequential(ConvBlock(in_chans, widths[0], 1))
        for inputs, outputs in pairwise(widths):
            self.blocks.append(ConvBlock(inputs, outputs, 2 if outputs > inputs else 1))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(widths[-1], num_classes) if num_classes else nn.Identity()
        self.pretrained_cfg = {"classifier": "head"}

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.dropout(self.blocks(images).mean(dim=(2, 3))))

"""The supernet: one set of weights, of which each subnet uses a part.

The active shapes are arguments of each layer, never its state, so a block that is recomputed in backward gets the same
ones. A layer cuts its weights in its own forward, because under ZeRO-3 they are whole only there.
"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.kernels.depthwise import depthwise_conv2d
from dstrain.kernels.depthwise.layer import SMALLEST_KERNEL
from dstrain.models.supernet.blueprint import BlockKind, BlockShape, Blueprint, ConvShape, blueprint_of, envelope
from dstrain.models.supernet.design import Design
from dstrain.models.supernet.plain import Block, ConvNorm, Network, after_stem, resized
from dstrain.models.supernet.space import Space


def part_of(shared: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns the part of a shared tensor that has this shape: the first channels, and the centre of a kernel."""
    for axis, (whole, wanted) in enumerate(zip(shared.shape, shape, strict=True)):
        if wanted != whole:
            shared = shared.narrow(axis, 0 if axis < 2 else (whole - wanted) // 2, wanted)
    return shared


class ElasticConv(nn.Conv2d):
    def forward(self, x: Tensor, shape: ConvShape) -> Tensor:  # type: ignore[override]
        weight = part_of(self.weight, (shape.outputs, shape.fan_in, shape.kernel, shape.kernel))
        if shape.groups == shape.outputs == x.shape[1] and shape.stride == 1 and shape.kernel >= SMALLEST_KERNEL:
            return depthwise_conv2d(x, weight)
        return F.conv2d(x, weight, None, shape.stride, shape.kernel // 2, groups=shape.groups)


class ElasticNorm(nn.BatchNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        shared = (self.running_mean, self.running_var, self.weight, self.bias)
        mean, variance, weight, bias = (part_of(tensor, x.shape[1:2]) for tensor in shared)  # type: ignore[arg-type]
        return F.batch_norm(x, mean, variance, weight, bias, self.training, self.momentum or 0.0, self.eps)


class ElasticLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight[:, : x.shape[1]], self.bias)


class ElasticConvNorm(ConvNorm):
    conv_type, norm_type = ElasticConv, ElasticNorm

    def forward(self, x: Tensor, shape: ConvShape) -> Tensor:  # type: ignore[override]
        return self.norm(self.conv(x, shape))


class ElasticBlock(Block):
    unit_type = ElasticConvNorm

    def forward(self, x: Tensor, shape: BlockShape) -> Tensor:  # type: ignore[override]
        y = x
        for number, (unit, conv) in enumerate(zip(self.units, shape.convs, strict=True)):
            y = unit(y.relu_() if number else y, conv)
        return (y + (self.shortcut(x, shape.shortcut) if shape.shortcut else x)).relu_()


class Supernet(Network):
    """Holds the weights of every subnet of a space, and runs any of them."""

    block_type, head_type = ElasticBlock, ElasticLinear

    def __init__(self, space: Space, block: BlockKind, channels: int, classes: int) -> None:
        super().__init__(envelope(space, block, channels, classes))
        self.space, self.block, self.channels, self.classes = space, block, channels, classes

    def blueprint_of(self, design: Design) -> Blueprint:
        return blueprint_of(design, self.block, self.channels, self.classes)

    def forward(self, images: Tensor, design: Design | None = None) -> Tensor:
        """The logits of one subnet, by default the largest."""
        plan = self.blueprint_of(design or self.space.named("largest"))
        x = after_stem(self.stem(resized(images, plan.size), plan.stem), plan.pool)
        for stage, shapes in zip(self.stages, plan.stages, strict=True):
            for block, shape in zip(stage.children(), shapes, strict=False):  # a subnet has the first blocks
                x = block(x, shape)
        return self.head(x.mean((2, 3)))

    def extract(self, design: Design, state: Mapping[str, Tensor] | None = None) -> Network:
        """A plain copy of one subnet, in evaluation mode. A sharded supernet needs its whole `state` given."""
        shared = self.state_dict() if state is None else state
        with torch.device("meta"):
            network = Network(self.blueprint_of(design), self.blueprint.size)
        own = {
            name: part_of(shared[name], tensor.shape).clone(memory_format=torch.contiguous_format)
            for name, tensor in network.state_dict().items()
        }
        network.load_state_dict(own, assign=True)
        return network.eval()

"""A network of one fixed size, made of ordinary PyTorch layers."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.models.supernet.blueprint import BlockShape, Blueprint, ConvShape


class ConvNorm(nn.Sequential):
    conv_type, norm_type = nn.Conv2d, nn.BatchNorm2d

    def __init__(self, shape: ConvShape) -> None:
        super().__init__()
        inputs, padding = shape.fan_in * shape.groups, shape.kernel // 2
        self.conv = self.conv_type(
            inputs, shape.outputs, shape.kernel, shape.stride, padding, groups=shape.groups, bias=False
        )
        self.norm = self.norm_type(shape.outputs)


class Block(nn.Module):
    unit_type = ConvNorm

    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.units = nn.ModuleList(map(self.unit_type, shape.convs))
        self.shortcut = self.unit_type(shape.shortcut) if shape.shortcut else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number, unit in enumerate(self.units):
            y = unit(y.relu_() if number else y)
        return (y + self.shortcut(x)).relu_()


class Network(nn.Module):
    block_type, head_type = Block, nn.Linear

    def __init__(self, blueprint: Blueprint, loaded_size: int | None = None) -> None:
        """`loaded_size` is the side at which photographs are loaded, before the network resizes them to its own."""
        super().__init__()
        self.blueprint = blueprint
        self.pretrained_cfg = {"input_size": (blueprint.stem.fan_in, *[loaded_size or blueprint.size] * 2)}
        self.stem = self.block_type.unit_type(blueprint.stem)
        self.stages = nn.ModuleList(nn.ModuleList(map(self.block_type, stage)) for stage in blueprint.stages)
        self.head = self.head_type(blueprint.features, blueprint.classes)

    def initialise(self, zero_residuals: bool) -> None:
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif isinstance(module, Block) and zero_residuals:
                nn.init.zeros_(module.units[-1].get_parameter("norm.weight"))

    def forward(self, images: Tensor) -> Tensor:
        for _, step in self.steps():
            images = step(images)
        return images

    def steps(self) -> list[tuple[Hashable, Callable[[Tensor], Tensor]]]:
        """Returns the forward pass as steps with keys. Two subnets compute the same as long as their keys agree."""
        plan = self.blueprint
        blocks = [
            ((number, shape), block)
            for number, shapes in enumerate(plan.stages)
            for shape, block in zip(shapes, self.stages[number].children(), strict=True)
        ]
        return [
            (plan.size, partial(resized, side=plan.size)),
            (plan.stem, lambda images: after_stem(self.stem(images), plan.pool)),
            *blocks,
            ("head", lambda x: self.head(x.mean((2, 3)))),
        ]


def resized(images: Tensor, side: int) -> Tensor:
    return images if images.shape[2:] == (side, side) else F.interpolate(images, (side, side), mode="bicubic")


def after_stem(x: Tensor, pool: bool) -> Tensor:
    # Grey images fit both layouts, so the stem's output may have either.
    x = x.contiguous(memory_format=torch.channels_last).relu_()
    return F.max_pool2d(x, 3, 2, 1) if pool else x

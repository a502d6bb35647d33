"""The shapes of a network's layers, and what they cost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Literal

from dstrain.models.supernet.design import BLOCK_DIMENSIONS, Design
from dstrain.models.supernet.space import Space, choices_of

BlockKind = Literal["basic", "bottleneck"]
WIDTH_UNIT = 8


@dataclass(frozen=True)
class ConvShape:
    """A convolution without bias that is padded by half its kernel, with the BatchNorm after it."""

    fan_in: int
    """The inputs of one group."""
    outputs: int
    kernel: int = 1
    stride: int = 1
    groups: int = 1

    @property
    def weights(self) -> int:
        return self.outputs * self.fan_in * self.kernel**2


@dataclass(frozen=True)
class BlockShape:
    convs: tuple[ConvShape, ...]
    shortcut: ConvShape | None


@dataclass(frozen=True)
class Cost:
    flops: int
    """The multiply-adds of convolutions and the linear layer, for one image."""
    parameters: int


@dataclass(frozen=True)
class Blueprint:
    size: int
    stem: ConvShape
    pool: bool
    stages: tuple[tuple[BlockShape, ...], ...]
    classes: int

    @property
    def features(self) -> int:
        return self.stages[-1][-1].convs[-1].outputs

    def cost(self) -> Cost:
        flops = self.features * self.classes
        parameters = flops + self.classes
        for conv, side in self._convs_with_output_sides():
            flops += conv.weights * side**2
            parameters += conv.weights + 2 * conv.outputs
        return Cost(flops, parameters)

    def _convs_with_output_sides(self) -> Iterator[tuple[ConvShape, int]]:
        side = _strided(self.size, self.stem.stride)
        yield self.stem, side
        side = _strided(side, 2) if self.pool else side
        for block in (block for stage in self.stages for block in stage):
            for conv in block.convs:
                yield conv, (side := _strided(side, conv.stride))
            if block.shortcut:
                yield block.shortcut, side


def blueprint_of(design: Design, kind: BlockKind, channels: int, classes: int) -> Blueprint:
    stages, inputs = [], design.stem.width
    for stage in design.stages:
        blocks: list[BlockShape] = []
        for width, *inside in zip(*map(stage.of_blocks, BLOCK_DIMENSIONS), strict=True):
            blocks.append(_block(kind, inputs, 1 if blocks else stage.stride, width, *inside))
            inputs = width
        stages.append(tuple(blocks))
    stem = ConvShape(channels, design.stem.width, design.stem.kernel, design.stem.stride)
    return Blueprint(design.size, stem, design.stem.pool, tuple(stages), classes)


def envelope(space: Space, kind: BlockKind, channels: int, classes: int) -> Blueprint:
    """Returns shapes that are large enough for every subnet's weights.

    Those of the largest subnet may not be: it can lack a shortcut, or round a width down.
    """
    stages, inputs = [], space.stem.width
    for stage in space.stages:
        blocks: list[BlockShape] = []
        for _ in range(stage.depth[-1]):
            stride, width = 1 if blocks else stage.stride, stage.width[-1]
            insides = product(stage.kernel[-1:], stage.expansion, choices_of(stage, "group_width"))
            variants = [_block(kind, inputs[-1], stride, width, *inside).convs for inside in insides]
            width_is_drawn = not blocks or space.vary.get("width") == "block"
            may_reshape = stride > 1 or (width_is_drawn and len({*inputs, *stage.width}) > 1)
            shortcut = ConvShape(inputs[-1], width, stride=stride) if may_reshape else None
            blocks.append(BlockShape(tuple(map(_enclosing, zip(*variants, strict=True))), shortcut))
            inputs = stage.width
        stages.append(tuple(blocks))
    return replace(blueprint_of(space.named("largest"), kind, channels, classes), stages=tuple(stages))


@lru_cache(maxsize=2**14)
def _block(
    kind: BlockKind, inputs: int, stride: int, width: int, kernel: int, expansion: float, group_width: int | None
) -> BlockShape:
    inner = width if expansion == 1 else _nearest_multiple(width * expansion, WIDTH_UNIT)
    convs: tuple[ConvShape, ...]
    if kind == "basic":
        convs = (ConvShape(inputs, inner, kernel, stride), ConvShape(inner, width, kernel))
    else:
        group_width = min(group_width or inner, inner)
        inner = _nearest_multiple(inner, group_width)
        grouped = ConvShape(group_width, inner, kernel, stride, inner // group_width)
        convs = (ConvShape(inputs, inner), grouped, ConvShape(inner, width))
    return BlockShape(convs, ConvShape(inputs, width, stride=stride) if stride > 1 or inputs != width else None)


def _enclosing(convs: tuple[ConvShape, ...]) -> ConvShape:
    fan_in, outputs = max(conv.fan_in for conv in convs), max(conv.outputs for conv in convs)
    return replace(convs[0], fan_in=fan_in, outputs=outputs, groups=1)


def _nearest_multiple(value: float, unit: int) -> int:
    return max(int(value / unit + 0.5), 1) * unit


def _strided(side: int, stride: int) -> int:
    return (side - 1) // stride + 1

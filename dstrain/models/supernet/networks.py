"""The model targets."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from dstrain.config.schema import Count
from dstrain.errors import UserError
from dstrain.models.supernet.blueprint import BlockKind, blueprint_of
from dstrain.models.supernet.design import BLOCK_DIMENSIONS, Design, Stage, Stem
from dstrain.models.supernet.elastic import Supernet
from dstrain.models.supernet.plain import Network
from dstrain.models.supernet.space import Space, StageChoices

REGNET_GROUP_WIDTH = 16


def resnet_supernet(
    space: Space,
    block: BlockKind = "basic",
    num_classes: Count = 1000,
    in_chans: Count = 3,
    zero_residuals: bool = True,
) -> Supernet:
    """Builds a supernet of ResNets.

    Args:
        space: The choices for the image size, the stem and each stage.
        block: The kind of residual block.
        num_classes: The number of logits.
        in_chans: The images' channels.
        zero_residuals: Whether the last BatchNorm of each block starts with a scale of zero.
    """
    space = Space.model_validate(space)
    _require_no_groups(block, space.stages)
    supernet = Supernet(space, block, in_chans, num_classes)
    supernet.initialise(zero_residuals)
    return supernet


def regnet_supernet(
    space: Space, num_classes: Count = 1000, in_chans: Count = 3, zero_residuals: bool = True
) -> Supernet:
    """Builds a supernet of bottleneck blocks with grouped convolutions. The arguments are as for `resnet_supernet`."""
    space = Space.model_validate(space)
    stages = [dict(stage) | {"group_width": stage.group_width or REGNET_GROUP_WIDTH} for stage in space.stages]
    grouped = Space.model_validate(space.model_dump() | {"stages": stages})
    return resnet_supernet(grouped, "bottleneck", num_classes, in_chans, zero_residuals)


def subnet(
    block: BlockKind,
    size: Count,
    stem: Stem,
    stages: Annotated[list[Stage], Field(min_length=1)],
    num_classes: Count = 1000,
    in_chans: Count = 3,
    loaded_size: Count | None = None,
    zero_residuals: bool = True,
) -> Network:
    """Builds one network of a space, as `sample_subnet` exports it.

    Images are loaded at the side `loaded_size`, and the network resizes them to `size`.
    """
    _require_no_groups(block, stages)
    for number, stage in enumerate(stages):
        for name in BLOCK_DIMENSIONS:
            if len(stage.of_blocks(name)) != stage.depth:
                raise UserError(
                    f"stages.{number}.{name} should have one value, or one for each of {stage.depth} blocks."
                )
    network = Network(blueprint_of(Design(size, stem, tuple(stages)), block, in_chans, num_classes), loaded_size)
    network.initialise(zero_residuals)
    return network


def _require_no_groups(block: BlockKind, stages: Sequence[Stage | StageChoices]) -> None:
    if block == "basic" and any(stage.group_width for stage in stages):
        raise UserError("basic blocks have no group_width. Leave it out, or take block: bottleneck.")

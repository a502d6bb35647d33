"""The numbers that describe one subnet."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, with_config

from dstrain.config.schema import Count, Positive

Dimension = Literal["depth", "width", "kernel", "expansion", "group_width"]
BLOCK_DIMENSIONS: tuple[Dimension, ...] = ("width", "kernel", "expansion", "group_width")
"""What may differ between the blocks of a stage."""


def _odd(kernel: int) -> int:
    if kernel % 2 == 0:
        raise ValueError("should be odd")
    return kernel


Kernel = Annotated[Count, AfterValidator(_odd)]
_no_unknown_keys = with_config(ConfigDict(extra="forbid"))


@_no_unknown_keys
@dataclass(frozen=True)
class Stem:
    width: Count
    kernel: Kernel = 3
    stride: Count = 2
    pool: bool = False


@_no_unknown_keys
@dataclass(frozen=True)
class Stage:
    """One stage of a subnet. A field has one value for all blocks, or a tuple with a value for each."""

    depth: Count
    width: Count | tuple[Count, ...]
    kernel: Kernel | tuple[Kernel, ...] = 3
    expansion: Positive | tuple[Positive, ...] = 1.0
    group_width: Count | tuple[Count, ...] | None = None
    stride: Count = 2

    def of_blocks(self, dimension: str) -> tuple[Any, ...]:
        value = getattr(self, dimension)
        return value if isinstance(value, tuple) else (value,) * self.depth


@dataclass(frozen=True)
class Design:
    size: int
    stem: Stem
    stages: tuple[Stage, ...]


def for_stage(values: list[Any]) -> Any:
    """Returns one value if all blocks have the same, or else a tuple, so that equal designs compare equal."""
    return values[0] if len(set(values)) == 1 else tuple(values)

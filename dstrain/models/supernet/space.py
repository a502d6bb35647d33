"""A search space as a config gives it, and the subnets in it."""

import math
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dstrain.config.schema import Count, Positive, Section
from dstrain.models.supernet.design import BLOCK_DIMENSIONS, Design, Dimension, Kernel, Stage, Stem, for_stage

T = TypeVar("T")
MOST_CHOICES = 1000
POSITIONS = {"smallest": 0.0, "middle": 0.5, "largest": 1.0}

Knob = tuple[str | int, ...]
"""One independent choice: its dimension, then its stage and block unless it holds for all of them."""


def _listed(value: Any) -> Any:
    if not isinstance(value, dict):
        return value if isinstance(value, list | tuple) else [value]
    span = {"step": 1} | value
    numbers = all(type(number) in (int, float) and 0 < number < math.inf for number in span.values())
    if span.keys() != {"min", "max", "step"} or not numbers:
        raise ValueError("should be a number, a list, or positive numbers as {min: 16, max: 64, step: 8}")
    steps = (span["max"] - span["min"]) / span["step"]
    if not 0 <= steps < MOST_CHOICES or not math.isclose(steps, round(steps)):
        raise ValueError(f"should get from min up to exactly max in fewer than {MOST_CHOICES} steps")
    return [round(span["min"] + number * span["step"], 9) for number in range(round(steps) + 1)]


def _rising(choices: tuple[Any, ...]) -> tuple[Any, ...]:
    if not choices:
        raise ValueError("should have at least one choice")
    return tuple(sorted(set(choices)))


Choices = Annotated[tuple[T, ...], BeforeValidator(_listed), AfterValidator(_rising)]


class StemChoices(Section):
    width: Choices[Count]
    kernel: Choices[Kernel] = (3,)
    stride: Count = 2
    pool: bool = False
    """Whether a 3×3 max-pool with stride 2 follows."""


class StageChoices(Section):
    depth: Choices[Count]
    width: Choices[Count]
    kernel: Choices[Kernel] = (3,)
    expansion: Choices[Positive] = (1.0,)
    """A block's inner width over its output's."""
    group_width: Choices[Count] | None = None
    stride: Count = 2


def choices_of(part: Section, name: str) -> tuple[Any, ...]:
    value = getattr(part, name)
    return value if isinstance(value, tuple) else (value,)


class Space(Section):
    size: Choices[Count]
    """The side to which the network resizes its images."""
    stem: StemChoices
    stages: Annotated[list[StageChoices], Field(min_length=1)]
    vary: dict[Dimension, Literal["stage", "block", "network"]] = Field(default_factory=dict)
    """For each dimension, whether it is drawn per stage (the default), per block, or once for the network.

    Under `network`, all stages take the same position in their lists.
    """
    ordered: tuple[Dimension, ...] = ()
    """Dimensions that never get smaller along the network."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.vary.get("depth") == "block":
            raise ValueError("vary.depth should be stage or network")
        for name, scope in self.vary.items():
            counts = {len(choices_of(stage, name)) for stage in self.stages} - {1}
            if scope == "network" and (len(counts) > 1 or name in self.ordered):
                raise ValueError(f"vary.{name}: network needs equally many choices in each stage, and no ordering")
        for name in self.ordered:
            largest = [choices_of(stage, name)[-1] for stage in self.stages]
            if None in largest or any(later < earlier for earlier, later in pairwise(largest)):
                raise ValueError(f"{name} cannot be ordered, because the stages' largest choices are {largest}")
        return self

    @cached_property
    def knobs(self) -> dict[Knob, int]:
        """Each independent choice, with its number of options."""
        options: dict[Knob, int] = {
            ("size",): len(self.size),
            ("stem_width",): len(self.stem.width),
            ("stem_kernel",): len(self.stem.kernel),
        }
        for number, stage in enumerate(self.stages):
            for name in ("depth", *BLOCK_DIMENSIONS):
                for block in range(stage.depth[-1]):
                    knob = self._knob(name, number, block)
                    options[knob] = max(options.get(knob, 1), len(choices_of(stage, name)))
        return {knob: count for knob, count in options.items() if count > 1}

    @cached_property
    def combinations(self) -> int:
        """An upper bound on the number of subnets. Some combinations give the same one, as when a block is absent."""
        return math.prod(self.knobs.values())

    def numbered(self, number: int) -> Design:
        """Returns the subnet of one of the `combinations`."""
        positions = []
        for count in self.knobs.values():
            number, place = divmod(number, count)
            positions.append((place + 0.5) / count)
        return self.at(positions)

    def named(self, name: str) -> Design:
        return self.at([POSITIONS[name]] * len(self.knobs))

    def at(self, positions: Iterable[float]) -> Design:
        """The subnet that has each knob at a position from 0, its smallest option, to 1, its largest."""
        position = dict(zip(self.knobs, positions, strict=True))
        latest: dict[str | int, Any] = {}

        def take(choices: tuple[Any, ...], *knob: str | int) -> Any:
            if knob[0] in self.ordered and knob[0] in latest:
                choices = tuple(choice for choice in choices if choice >= latest[knob[0]])
            latest[knob[0]] = choices[min(int(position.get(knob, 0) * len(choices)), len(choices) - 1)]
            return latest[knob[0]]

        stages = []
        for number, stage in enumerate(self.stages):
            depth, values = take(stage.depth, *self._knob("depth", number, 0)), {}
            for name in BLOCK_DIMENSIONS:
                blocks = range(depth if self.vary.get(name) == "block" else 1)
                values[name] = for_stage([take(choices_of(stage, name), *self._knob(name, number, b)) for b in blocks])
            stages.append(Stage(depth, **values, stride=stage.stride))
        width, kernel = take(self.stem.width, "stem_width"), take(self.stem.kernel, "stem_kernel")
        return Design(take(self.size, "size"), Stem(width, kernel, self.stem.stride, self.stem.pool), tuple(stages))

    def _knob(self, name: Any, stage: int, block: int) -> Knob:
        scope = self.vary.get(name)
        return (name,) if scope == "network" else (name, stage, block) if scope == "block" else (name, stage)

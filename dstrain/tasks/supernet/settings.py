"""The sections of the task's params."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from dstrain.config.schema import Bounds, Count, Natural, NonNegative, Section

MOST_SUBNETS = 200_000
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


def _without_unit(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (found := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([KMGT]?)", value.strip().upper())):
        raise ValueError("should be a number, perhaps with K, M, G or T, such as 600M")
    return round(float(found[1]) * _UNITS[found[2]])


def with_unit(flops: float) -> str:
    unit = max((unit for unit, factor in _UNITS.items() if factor <= flops), key=_UNITS.__getitem__, default="")
    return f"{flops / _UNITS[unit]:.4g}{unit}"


Flops = Annotated[NonNegative, BeforeValidator(_without_unit)]
Role = Literal["largest", "smallest", "middle", "random"]


class Sandwich(Section):
    subnets: Annotated[list[Role], Field(min_length=1)] = Field(["largest", "random", "random", "smallest"])
    """The subnets that see each batch. Their gradients add up."""
    per_update: Count | None = None
    """How many of `subnets` each update trains, by default all. With fewer, the updates cycle through the list."""
    distillation: NonNegative = 1.0
    """The weight with which a subnet learns the logits that the largest gave earlier in the same update."""
    distance: Literal["kl", "l2"] = "kl"
    label_weight: NonNegative = 1.0
    """The weight of the labels for a subnet that is distilled."""

    @model_validator(mode="after")
    def _learns(self) -> Self:
        if not (self.distillation or self.label_weight):
            raise ValueError("distillation and label_weight cannot both be 0")
        return self


class Calibration(Section):
    samples: Natural = 2048
    """Training images from which a subnet's BatchNorm statistics are taken. With 0 it keeps the shared ones."""
    batch_size: Annotated[Count, Field(ge=2)] = 128


class Search(Section):
    flops_range: Bounds[Flops] | None = None
    """The lowest and highest cost of a sampled subnet, in multiply-adds."""
    count: Annotated[Count, Field(le=MOST_SUBNETS)] | Literal["all"] | None = None
    """How many subnets to sample."""
    budget: Flops | None = None
    """The most that the best subnet may cost."""


class Export(Section):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] = "subnet"
    """The name of the export's folder within the run's."""
    finetuned: bool = True
    """Whether to take the weights of `finetune_subnet`, if that has trained the same subnet."""

"""Augmentation: its settings, the choices drawn for each sample, and their use on a whole batch.

Workers cut each image to size and draw what else is to happen to it. The device then does that for the batch.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import numpy as np
import torch
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from dstrain.data.crop import Box, Size, random_box
from dstrain.data.order import Draws
from dstrain.data.pixel_ops import OPS

ERASE_AREA = (0.02, 1 / 3)
ERASE_ASPECT = (0.3, 1 / 0.3)
CPU_CHUNK_VALUES = 2**18  # as float32, this much stays in a core's own cache

# The strength of each operation at a level from 0 to 1, with a sign of ±1.
RAND_AUGMENT: dict[str, Callable[[float, int], float]] = {
    **dict.fromkeys(("auto_contrast", "equalize", "invert"), lambda level, sign: 0),
    "posterize": lambda level, sign: max(1, 4 - int(4 * level)),
    "solarize": lambda level, sign: 256 - int(256 * level),
    "solarize_add": lambda level, sign: int(110 * level),
    "rotate": lambda level, sign: 30 * level * sign,
    **dict.fromkeys(("saturation", "contrast", "brightness", "sharpness"), lambda level, sign: 1 + 0.9 * level * sign),
    **dict.fromkeys(("shear_x", "shear_y"), lambda level, sign: 0.3 * level * sign),
    **dict.fromkeys(("translate_x", "translate_y"), lambda level, sign: 0.45 * level * sign),
}


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the lower bound comes first")
    return bounds


Probability = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]


class RandAugment(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    ops: NonNegativeInt = Field(2, description="Operations drawn per image; each is applied with probability 0.5.")
    magnitude: float = Field(9, ge=0, le=10, description="Their strength, on a scale of 10.")
    magnitude_std: NonNegativeFloat = Field(0.5, description="The standard deviation of that strength.")


class Augment(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    crop_scale: Annotated[tuple[Share, Share], AfterValidator(_rising)] | None = Field(
        None, description="Bounds on a random crop's share of the image's area. Without them the centre is cut out."
    )
    crop_ratio: Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_rising)] = Field(
        (3 / 4, 4 / 3), description="Bounds on that crop's width over height."
    )
    pad_crop: NonNegativeInt = Field(0, description="Black pixels added on each side before a crop to the same size.")
    flip: Probability = Field(0, description="The probability of a horizontal flip.")
    rand_augment: RandAugment | None = Field(None, description="RandAugment's settings.")
    color_jitter: NonNegativeFloat = Field(0, description="Brightness, contrast and saturation change by 1 ± this.")
    erase: Probability = Field(0, description="The probability that a box is filled with noise.")


class Step(NamedTuple):
    stage: int  # an image has one step per stage at most, so the steps of a stage can be grouped by operation
    op: str
    strength: float


class Erasure(NamedTuple):
    box: Box
    seed: int


class View(NamedTuple):
    """One image cut to size, and what the device is still to do to it."""

    pixels: np.ndarray
    steps: list[Step]
    erasure: Erasure | None


def draw_steps(augment: Augment, draws: Draws) -> list[Step]:
    steps = [Step(0, "flip", 0)] if draws.chance(augment.flip) else []
    stage = 1
    if settings := augment.rand_augment:
        for _ in range(settings.ops):
            op = list(RAND_AUGMENT)[draws.below(len(RAND_AUGMENT))]
            if draws.chance(0.5):
                level = min(max(draws.normal(settings.magnitude, settings.magnitude_std) / 10, 0), 1)
                steps.append(Step(stage, op, RAND_AUGMENT[op](level, 1 if draws.chance(0.5) else -1)))
            stage += 1
    if spread := augment.color_jitter:
        for op in sorted(("brightness", "contrast", "saturation"), key=lambda _: draws.uniform()):
            steps.append(Step(stage, op, draws.uniform(max(1 - spread, 0), 1 + spread)))
            stage += 1
    return steps


def draw_erasure(augment: Augment, size: Size, draws: Draws) -> Erasure | None:
    box = random_box(size, ERASE_AREA, ERASE_ASPECT, draws) if draws.chance(augment.erase) else None
    return Erasure(box, draws.below(2**63)) if box else None


@dataclass(frozen=True)
class ViewBatch:
    pixels: torch.Tensor  # uint8, (n, h, w, c)
    groups: list[tuple[str, int]]  # each operation in turn, and how many of `rows` and `strengths` are its own
    rows: torch.Tensor
    strengths: torch.Tensor
    erasures: dict[int, Erasure]

    @classmethod
    def of(cls, views: list[View]) -> Self:
        grouped = defaultdict(list)
        for row, view in enumerate(views):
            for stage, op, strength in view.steps:
                grouped[stage, op].append((row, strength))
        keys = sorted(grouped)
        return cls(
            pixels=torch.from_numpy(np.ascontiguousarray(np.stack([view.pixels for view in views]))),
            groups=[(op, len(grouped[stage, op])) for stage, op in keys],
            rows=torch.tensor([row for key in keys for row, _ in grouped[key]], dtype=torch.int64),
            strengths=torch.tensor([strength for key in keys for _, strength in grouped[key]], dtype=torch.float32),
            erasures={row: view.erasure for row, view in enumerate(views) if view.erasure},
        )

    def finish(self, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
        """Augmented and normalised float32 images, channels_last. `mean` and `std` are on the scale of 255."""
        with torch.autocast(self.pixels.device.type, enabled=False):
            pixels = self._augmented(fill=mean.round() if len(mean) == self.pixels.shape[3] else mean.mean().round())
        count, height, width, _ = pixels.shape
        images = torch.empty(count, height, width, len(mean), dtype=torch.float32, device=pixels.device)
        # Repeated along a row, because the CPU does not vectorise a broadcast over three channels.
        shift, scale = mean.repeat(width), (1 / std).repeat(width)
        for source, target in zip(pixels.split(self._chunk), images.split(self._chunk), strict=True):
            target.copy_(source).flatten(2).sub_(shift).mul_(scale)
        generator = torch.Generator(images.device) if self.erasures else None
        for row, (box, seed) in self.erasures.items():
            assert generator is not None
            patch = images[row][box]
            patch.copy_(patch.new_empty(patch.shape).normal_(generator=generator.manual_seed(seed)))
        return images.permute(0, 3, 1, 2)

    @property
    def _chunk(self) -> int:
        """How many images to work on at a time."""
        if self.pixels.device.type != "cpu":
            return len(self.pixels)
        return max(CPU_CHUNK_VALUES // self.pixels[0].numel(), 1)

    def _augmented(self, fill: torch.Tensor) -> torch.Tensor:
        if not self.groups:
            return self.pixels
        pixels, fill, chunk = self.pixels.clone(), fill.view(-1, 1, 1), self._chunk
        counts = [count for _, count in self.groups]
        strengths = self.strengths.view(-1, 1, 1, 1).split(counts)
        for (op, _), op_rows, op_strengths in zip(self.groups, self.rows.split(counts), strengths, strict=True):
            for rows, strength in zip(op_rows.split(chunk), op_strengths.split(chunk), strict=True):
                changed = OPS[op](pixels.index_select(0, rows).permute(0, 3, 1, 2), strength, fill)
                pixels.index_copy_(0, rows, changed.permute(0, 2, 3, 1))
        return pixels

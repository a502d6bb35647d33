"""Augmentation: random transforms are drawn for each sample, and applied to a whole batch.

The host crops each image, or computes the crop, and draws its transforms. The device applies them to the batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from dstrain.data.images import hue_blur, pixel_ops
from dstrain.data.images.augment_settings import Augment, Jitter, RandAugment
from dstrain.data.images.crop import Size, random_box
from dstrain.data.images.pixel_ops import Op, interleave
from dstrain.data.sampler import SampleRng
from dstrain.data.transfer import upload

OPS: dict[str, Op] = pixel_ops.OPS | {"hue": hue_blur.hue, "blur": hue_blur.blur}
JITTERS = ("brightness", "contrast", "saturation", "hue")
ERASE_AREA = (0.02, 1 / 3)
ERASE_ASPECT = (0.3, 1 / 0.3)
NOISE_WINDOWS = 2**22
ONE_BY_ONE_VALUES = 2**14  # a CPU is faster on such images singly, as they then stay in its cache

# The strength of each operation at a level from 0 to 1, with a sign of ±1. Both may be arrays.
RAND_AUGMENT: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("auto_contrast", "equalize", "invert"), lambda level, sign: 0),
    "posterize": lambda level, sign: np.maximum(1, 4 - np.int64(4 * level)),
    "solarize": lambda level, sign: 256 - np.int64(256 * level),
    "solarize_add": lambda level, sign: np.int64(110 * level),
    "rotate": lambda level, sign: 30 * level * sign,
    **dict.fromkeys(("saturation", "contrast", "brightness", "sharpness"), lambda level, sign: 1 + 0.9 * level * sign),
    **dict.fromkeys(("shear_x", "shear_y"), lambda level, sign: 0.3 * level * sign),
    **dict.fromkeys(("translate_x", "translate_y"), lambda level, sign: 0.45 * level * sign),
}


class Transform(NamedTuple):
    """One operation on one image. An image has at most one per stage, so a batch runs a stage grouped by operation."""

    stage: int
    op: str
    strength: float


class Erasure(NamedTuple):
    """A box to fill with noise, and the seed of that noise."""

    top: int
    bottom: int
    left: int
    right: int
    seed: int


class View(NamedTuple):
    """One cropped image, and the transforms that the device has yet to apply to it."""

    pixels: np.ndarray
    transforms: list[Transform]
    erasure: Erasure | None


def draw_transforms(augment: Augment, rng: SampleRng) -> list[Transform]:
    transforms = [Transform(0, "flip", 0)] if rng.chance(augment.flip) else []
    stage = 1
    if augment.rand_augment:
        transforms += _draw_rand_augment(augment.rand_augment, stage, rng)
        stage += augment.rand_augment.ops
    if augment.rotate:
        transforms.append(Transform(stage, "rotate", rng.uniform(-augment.rotate, augment.rotate)))
    if augment.color_jitter:
        transforms += _draw_jitter(augment.color_jitter, stage + 1, rng)
    stage += 1 + len(JITTERS)
    if rng.chance(augment.grey):
        transforms.append(Transform(stage, "saturation", 0))
    if augment.blur and rng.chance(augment.blur.probability):
        transforms.append(Transform(stage + 1, "blur", rng.uniform(*augment.blur.sigma)))
    return transforms


def _draw_rand_augment(settings: RandAugment, first_stage: int, rng: SampleRng) -> Iterator[Transform]:
    for stage in range(first_stage, first_stage + settings.ops):
        op = list(RAND_AUGMENT)[rng.below(len(RAND_AUGMENT))]
        if rng.chance(0.5):
            level = min(max(rng.normal(settings.magnitude, settings.magnitude_std) / 10, 0), 1)
            yield Transform(stage, op, RAND_AUGMENT[op](level, 1 if rng.chance(0.5) else -1))


def _draw_jitter(jitter: Jitter, first_stage: int, rng: SampleRng) -> Iterator[Transform]:
    if jitter.probability < 1 and not rng.chance(jitter.probability):
        return
    bounds = jitter_bounds(jitter)
    for stage, op in enumerate(sorted(bounds, key=lambda _: rng.uniform()), first_stage):
        yield Transform(stage, op, rng.uniform(*bounds[op]))


def jitter_bounds(jitter: Jitter) -> dict[str, tuple[float, float]]:
    """Returns the range of strengths of each jitter operation that is switched on."""
    spreads = {op: spread for op in JITTERS if (spread := getattr(jitter, op))}
    return {op: (-s, s) if op == "hue" else (max(1 - s, 0), 1 + s) for op, s in spreads.items()}


def draw_erasure(augment: Augment, size: Size, rng: SampleRng) -> Erasure | None:
    box = random_box(size, ERASE_AREA, ERASE_ASPECT, rng) if rng.chance(augment.erase) else None
    return Erasure(box[0].start, box[0].stop, box[1].start, box[1].stop, rng.below(2**63)) if box else None


@dataclass(frozen=True)
class ViewBatch:
    """Cropped images with their transforms, grouped by operation."""

    pixels: Any  # uint8, (n, h, w, c); or, until a loader replaces it, a description of them
    groups: list[tuple[str, int]]  # each operation in turn, and how many of `rows` and `strengths` are its own
    rows: torch.Tensor
    strengths: torch.Tensor
    erasures: torch.Tensor  # for each erased image, its row and its Erasure

    @classmethod
    def of(cls, views: list[View], pixels: Any = None) -> Self:
        """Collates `views`. `pixels`, if given, is used in place of their pixels."""
        if pixels is None:
            pixels = torch.from_numpy(np.ascontiguousarray(np.stack([view.pixels for view in views])))
        grouped = defaultdict(list)
        for row, view in enumerate(views):
            for stage, op, strength in view.transforms:
                grouped[stage, op].append((row, strength))
        keys = sorted(grouped)
        return cls(
            pixels=pixels,
            groups=[(op, len(grouped[stage, op])) for stage, op in keys],
            rows=torch.tensor([row for key in keys for row, _ in grouped[key]], dtype=torch.int64),
            strengths=torch.tensor([strength for key in keys for _, strength in grouped[key]], dtype=torch.float32),
            erasures=torch.tensor([(row, *view.erasure) for row, view in enumerate(views) if view.erasure]),
        )

    def finish(self, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
        """Returns the augmented and normalised images as float32, channels_last. `mean` and `std` are out of 255."""
        count, height, width, channels = self.pixels.shape
        fill = (mean if len(mean) == channels else mean.mean()).round().view(-1, 1, 1)
        one_by_one = self.pixels.is_cpu and height * width * channels >= ONE_BY_ONE_VALUES
        parts = self._one_by_one(fill) if one_by_one else [self._all_at_once(fill)]
        images = torch.empty(count, height, width, len(mean), dtype=torch.float32, device=self.pixels.device)
        # Repeated along a row, because the CPU does not vectorise a broadcast over three channels.
        shift, scale = mean.repeat(width), (1 / std).repeat(width)
        for part, target in zip(parts, images.split(1 if one_by_one else count), strict=True):
            interleave(part, target)
            target.flatten(2).sub_(shift).mul_(scale)
        if len(self.erasures):
            (erase_one_by_one if images.is_cpu else erase_at_once)(images, self.erasures)
        return images.permute(0, 3, 1, 2)

    def _operations(self) -> Iterator[tuple[Op, torch.Tensor, torch.Tensor]]:
        """Yields each operation in order, with the rows that it applies to and their strengths."""
        start = 0
        for name, count in self.groups:
            yield OPS[name], self.rows[start : start + count], self.strengths[start : start + count].view(-1, 1, 1, 1)
            start += count

    def _all_at_once(self, fill: torch.Tensor) -> torch.Tensor:
        images = self.pixels.permute(0, 3, 1, 2)
        if self.groups:  # the batch may be finished a second time
            images = images.clone()
        for op, rows, strengths in self._operations():
            images[rows] = op(images[rows], strengths, fill)
        return images

    def _one_by_one(self, fill: torch.Tensor) -> list[torch.Tensor]:
        images = list(self.pixels.permute(0, 3, 1, 2).split(1))
        for op, rows, strengths in self._operations():
            for row, strength in zip(rows.tolist(), strengths.split(1), strict=True):
                images[row] = op(images[row], strength, fill)
        return images


def erase_one_by_one(images: torch.Tensor, erasures: torch.Tensor) -> None:
    """Fills boxes of (n, h, w, c) with noise. On a CPU it is fastest to touch only the boxes."""
    generator = torch.Generator()
    for row, top, bottom, left, right, seed in erasures.tolist():
        patch = images[row, top:bottom, left:right]
        patch.copy_(patch.new_empty(patch.shape).normal_(generator=generator.manual_seed(seed)))


def erase_at_once(images: torch.Tensor, erasures: torch.Tensor) -> None:
    """Fills the boxes with noise in a few GPU kernels. Each seed selects a window of one long row of noise."""
    _, height, width, channels = images.shape
    rows, seeds = erasures[:, 0], erasures[:, 5]
    top, bottom, left, right = erasures[:, 1:5, None, None, None].unbind(1)
    y = torch.arange(height, device=images.device).view(-1, 1, 1)
    x = torch.arange(width, device=images.device).view(-1, 1)
    inside = ((y >= top) & (y < bottom)) & ((x >= left) & (x < right))
    noise = _noise_windows(height * width * channels, images.device)[seeds % NOISE_WINDOWS]
    images[rows] = torch.where(inside, noise.reshape(-1, height, width, channels), images[rows])


@lru_cache(maxsize=2)
def _noise_windows(length: int, device: torch.device) -> torch.Tensor:
    noise = torch.randn(NOISE_WINDOWS + length, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return upload(noise, device).unfold(0, length, 1)

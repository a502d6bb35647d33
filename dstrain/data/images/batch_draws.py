"""Draws the crops and transforms of a whole batch in a few NumPy calls.

Each sample gets the same random numbers, and so the same result, as from `ImageSet.draw_view`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from dstrain.data.hashing import hash_counters
from dstrain.data.images import crop
from dstrain.data.images.augment import ERASE_AREA, ERASE_ASPECT, JITTERS, RAND_AUGMENT, ViewBatch, jitter_bounds
from dstrain.data.images.augment_settings import Augment, Jitter, RandAugment
from dstrain.data.images.base import NO_AUGMENT, ImageSet
from dstrain.data.sampler import SampleRng

Bounds = tuple[float, float]
# A stage, an operation, the rows that get it, and their strengths.
Transforms = Iterator[tuple[int, str, np.ndarray, Any]]


@dataclass(frozen=True)
class BatchRng:
    """A vectorised `SampleRng`, with one generator per row. Indexing selects rows and shares their counters."""

    keys: np.ndarray
    counts: np.ndarray
    rows: np.ndarray

    @classmethod
    def at(cls, seed: int, epoch: int | str, positions: range) -> Self:
        prefix = f"{seed} {epoch} %d".encode()
        keys = np.fromiter(map(xxh3_64_intdigest, map(prefix.__mod__, positions)), np.uint64, len(positions))
        return cls(keys, np.zeros_like(keys), np.arange(len(keys)))

    @classmethod
    def of(cls, rng: Sequence[SampleRng]) -> Self:
        keys, counts = np.array([(each.key, each.count) for each in rng], np.uint64).T
        return cls(keys, counts, np.arange(len(keys)))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray) -> Self:
        return replace(self, rows=self.rows[chosen])

    def _next(self) -> np.ndarray:
        self.counts[self.rows] += 1
        return hash_counters(self.keys[self.rows], self.counts[self.rows])

    def below(self, limit: int | np.ndarray) -> np.ndarray:
        """Draws integers below `limit`, which must be under 2³². The 96-bit product is computed in two halves."""
        words, limits = self._next(), np.asarray(limit).astype(np.uint64)
        return (((words >> 32) * limits + ((words & 0xFFFFFFFF) * limits >> 32)) >> 32).astype(np.int64)

    def seeds(self) -> np.ndarray:
        return (self._next() >> 1).astype(np.int64)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> np.ndarray:
        return low + (high - low) * (self._next() >> 11) / 2.0**53

    def with_chance(self, probability: float) -> Self:
        """Selects each row with `probability`."""
        return self[self.uniform() < probability if probability > 0 else self.rows[:0]]

    def normal(self, mean: float, std: float) -> np.ndarray:
        radius = np.sqrt(-2 * np.log(1 - self.uniform()))
        return mean + std * radius * np.cos(self.uniform(0, math.tau))


def draw_views(
    images: ImageSet, shapes: np.ndarray, size: crop.Size, rng: BatchRng, views: int
) -> tuple[np.ndarray, ViewBatch]:
    """Returns a `Cut` per row, and a batch without pixels. All first views come first, then all second views."""
    augment, cuts, erasures, grouped = images.augment or NO_AUGMENT, [], [], defaultdict(list)
    for first in range(0, views * len(rng), len(rng)):
        cuts.append(_cuts(images, augment, shapes, size, rng))
        for stage, op, rows, strengths in _transforms(augment, rng):
            if len(rows):
                grouped[stage, op].append(np.stack(np.broadcast_arrays(first + rows, strengths), axis=1))
        if augment.erase:
            erasures.append(_erasures(augment.erase, size, rng) + np.array([first, 0, 0, 0, 0, 0]))
    keys = sorted(grouped)
    transforms = np.concatenate([np.zeros((0, 2)), *(part for key in keys for part in grouped[key])])
    return np.concatenate(cuts), ViewBatch(
        pixels=None,
        groups=[(op, sum(map(len, grouped[stage, op]))) for stage, op in keys],
        rows=torch.from_numpy(transforms[:, 0].astype(np.int64)),
        strengths=torch.from_numpy(transforms[:, 1].astype(np.float32)),
        erasures=torch.from_numpy(np.concatenate([np.zeros((0, 6), np.int64), *erasures])),
    )


def _cuts(images: ImageSet, augment: Augment, shapes: np.ndarray, size: crop.Size, rng: BatchRng) -> np.ndarray:
    if augment.crop_scale:
        cuts = np.tile(crop.Cut(0, 0, 0, 0, *size), (len(shapes), 1))
        cuts[:, :4] = _boxes(shapes, augment.crop_scale, augment.crop_ratio, rng)
        if (lacking := cuts[:, 2] == 0).any():
            cuts[lacking] = _by_shape(partial(crop.largest_cut, size=size, aspect=augment.crop_ratio), shapes[lacking])
    else:
        cuts = _by_shape(partial(images.plain_cut, size=size), shapes)
    for shift in (-2, -1) if augment.pad_crop else ():
        cuts[:, shift] = rng.below(2 * augment.pad_crop + 1) - augment.pad_crop
    return cuts


def _by_shape(cut: Callable[[crop.Size], crop.Cut], shapes: np.ndarray) -> np.ndarray:
    distinct, which = np.unique(shapes[:, 0] << 32 | shapes[:, 1], return_inverse=True)
    return np.array([cut(divmod(shape, 2**32)) for shape in distinct.tolist()])[which]


def _boxes(shapes: np.ndarray, area: Bounds, aspect: Bounds, rng: BatchRng) -> np.ndarray:
    """Vectorises `crop.random_box`. Each row is top, left, height and width, or zeros if no box fits."""
    boxes, todo = np.zeros((len(shapes), 4), np.int64), np.arange(len(shapes))
    for _ in range(crop.BOX_ATTEMPTS):
        pixels = shapes[todo].prod(axis=1) * rng[todo].uniform(*area)
        ratio = np.exp(rng[todo].uniform(math.log(aspect[0]), math.log(aspect[1])))
        sides = np.sqrt(np.stack([pixels / ratio, pixels * ratio], axis=1)).round()
        fits = ((sides > 0) & (sides <= shapes[todo])).all(axis=1)
        boxes[todo[fits], 2:] = sides[fits]
        if not len(todo := todo[~fits]):
            break
    found = boxes[:, 2] > 0
    for axis in (0, 1):
        boxes[found, axis] = rng[found].below(shapes[found, axis] - boxes[found, 2 + axis] + 1)
    return boxes


def _transforms(augment: Augment, rng: BatchRng) -> Transforms:
    yield 0, "flip", rng.with_chance(augment.flip).rows, 0
    stage = 1
    if augment.rand_augment:
        yield from _rand_augment(augment.rand_augment, stage, rng)
        stage += augment.rand_augment.ops
    if augment.rotate:
        yield stage, "rotate", rng.rows, rng.uniform(-augment.rotate, augment.rotate)
    if augment.color_jitter:
        yield from _jitter(augment.color_jitter, stage + 1, rng)
    stage += 1 + len(JITTERS)
    yield stage, "saturation", rng.with_chance(augment.grey).rows, 0
    if augment.blur:
        blurred = rng.with_chance(augment.blur.probability)
        yield stage + 1, "blur", blurred.rows, blurred.uniform(*augment.blur.sigma)


def _rand_augment(settings: RandAugment, first_stage: int, rng: BatchRng) -> Transforms:
    for stage in range(first_stage, first_stage + settings.ops):
        ops = rng.below(len(RAND_AUGMENT))
        applied = rng.with_chance(0.5)
        levels = (applied.normal(settings.magnitude, settings.magnitude_std) / 10).clip(0, 1)
        signs = np.where(applied.uniform() < 0.5, 1, -1)
        for number, (op, strength) in enumerate(RAND_AUGMENT.items()):
            own = ops[applied.rows] == number
            yield stage, op, applied.rows[own], strength(levels[own], signs[own])


def _jitter(jitter: Jitter, first_stage: int, rng: BatchRng) -> Transforms:
    jittered, bounds = rng.with_chance(jitter.probability) if jitter.probability < 1 else rng, jitter_bounds(jitter)
    orders = np.argsort([jittered.uniform() for _ in bounds], axis=0, kind="stable")
    for stage, ops in enumerate(orders, first_stage):
        shares = jittered.uniform()
        for number, (op, (low, high)) in enumerate(bounds.items()):
            yield stage, op, jittered.rows[ops == number], low + (high - low) * shares[ops == number]


def _erasures(probability: float, size: crop.Size, rng: BatchRng) -> np.ndarray:
    erased = rng.with_chance(probability)
    boxes = _boxes(np.tile(size, (len(erased), 1)), ERASE_AREA, ERASE_ASPECT, erased)
    erased, (top, left, height, width) = erased[boxes[:, 2] > 0], boxes[boxes[:, 2] > 0].T
    return np.stack([erased.rows, top, top + height, left, left + width, erased.seeds()], axis=1)

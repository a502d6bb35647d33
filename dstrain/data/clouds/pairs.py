"""Makes two partial point clouds from a shape, with the rigid motion that aligns the first to the second."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from dstrain.config.schema import Count, NonNegative
from dstrain.data.sampler import SampleRng
from dstrain.data.source import Source, SourceWrapper
from dstrain.errors import UserError

Pair = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Source, reference, and the pose as a quaternion (w, x, y, z) and a translation."""

WHOLE_POINTS = 2048
PUBLISHED_CROPS = {"prnet": (768 / WHOLE_POINTS, 768), "rpmnet": (0.7, 717)}
FAR = 500
NOISE_CLIP = 5
"""Noise is clipped at this many standard deviations."""


@dataclass(kw_only=True, eq=False)
class PairSet(Source):
    """Base class of registration data sets. A subclass calls `set_up`, and defines `shape` and `content_hash`.

    Args:
        protocol: How the clouds are cropped: "prnet" keeps the points nearest to a far point, and "rpmnet" those on one
            side of a random plane.
        sampling: Whether both clouds come from the same points of the shape ("once") or from different ones ("twice").
            "auto" is "twice" if the shape has enough points.
        keep: The share of the points that a crop keeps. By default the protocol's.
        points: The number of points in each cropped cloud. By default the protocol's.
        noise: The standard deviation of the Gaussian noise on each coordinate.
        max_angle: The largest rotation about each axis, in degrees.
        max_shift: The largest translation along each axis.
        pairs_per_shape: How many pairs each shape gives in an epoch.
    """

    protocol: Literal["prnet", "rpmnet"] = "prnet"
    sampling: Literal["auto", "once", "twice"] = "auto"
    keep: Annotated[float, Field(gt=0, le=1)] | None = None
    points: Annotated[Count, Field(ge=3)] | None = None
    noise: NonNegative = 0.01
    max_angle: Annotated[NonNegative, Field(le=180)] = 45.0
    max_shift: NonNegative = 0.5
    pairs_per_shape: Count = 1

    def set_up(self, names: list[str]) -> None:
        self.names = names
        keep, points = PUBLISHED_CROPS[self.protocol]
        self._keep, self._points = self.keep or keep, self.points or points
        self.whole_points = max(WHOLE_POINTS, math.ceil(self._points / self._keep))

    def shape(self, number: int) -> np.ndarray:
        """Returns points on a shape's surface, as an array of shape (samplings, points, 3)."""
        raise NotImplementedError

    def content_hash(self) -> str:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.names) * self.pairs_per_shape

    def name(self, index: int) -> str:
        return self.names[index % len(self.names)]

    def fingerprint(self) -> dict[str, str | int]:
        return {"samples": len(self), "shapes": self.content_hash()}

    def sample(self, index: int, rng: SampleRng, side: int | None = None) -> Pair:
        turn = Rotation.from_euler("XYZ", [rng.uniform(0, self.max_angle) for _ in range(3)], degrees=True)
        matrix, shift = turn.as_matrix(), np.array([rng.uniform(-self.max_shift, self.max_shift) for _ in range(3)])
        far_point = np.array([rng.uniform() for _ in range(3)]) + (FAR if rng.chance(0.5) else -FAR)
        random = np.random.default_rng(rng.below(2**64))
        source, reference = self._whole_clouds(self.shape(index % len(self.names)), random)
        if self.protocol == "prnet":
            clouds = source, reference @ matrix.T + shift
            source, reference = (self._crop(cloud, cdist([far_point], cloud)[0]) for cloud in clouds)
        else:
            source, reference = (self._crop(cloud, cloud @ random.normal(size=3)) for cloud in (source, reference))
            source = source @ matrix.T + shift
            turn, shift = turn.inv(), -matrix.T @ shift
        pose = np.concatenate([turn.as_quat(canonical=True, scalar_first=True), shift])
        return self._noisy(source, random), self._noisy(reference, random), pose.astype(np.float32)

    def stack(self, samples: list[Pair]) -> list[torch.Tensor]:
        return [torch.from_numpy(np.stack(parts)) for parts in zip(*samples, strict=True)]

    def _whole_clouds(self, shape: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
        samplings, available = shape.shape[:2]
        count = min(self.whole_points, available)
        enough_for_two = samplings > 1 or available >= 2 * self.whole_points
        if self.sampling == "once" or (self.sampling == "auto" and not enough_for_two):
            clouds = [resampled(shape[0], count, random)] * 2
        elif samplings > 1:
            clouds = [resampled(shape[number], count, random) for number in random.permutation(samplings)[:2]]
        else:
            clouds = np.array_split(resampled(shape[0], min(2 * count, available), random), 2)
        if not all(np.isfinite(cloud).all() for cloud in clouds):
            raise UserError("some coordinates are not finite")
        return [cloud.astype(np.float64) for cloud in clouds]

    def _crop(self, cloud: np.ndarray, depth: np.ndarray) -> np.ndarray:
        count = max(round(self._keep * len(cloud)), 1)
        # The order that argpartition gives would depend on the CPU.
        return cloud.take(np.sort(depth.argsort(kind="stable")[:count]), axis=0)

    def _noisy(self, cloud: np.ndarray, random: np.random.Generator) -> np.ndarray:
        noise = self.noise * random.normal(size=(self._points, 3)).clip(-NOISE_CLIP, NOISE_CLIP)
        return (resampled(cloud, self._points, random) + noise).astype(np.float32)


class FixedPairs(SourceWrapper):
    """Seeds each pair by its index alone, so that runs with different seeds are evaluated on the same pairs."""

    def sample(self, index: int, rng: SampleRng, side: int | None = None) -> Pair:
        return self.base.sample(index, SampleRng("fixed pair", index))


def resampled(cloud: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Returns `count` points in a random order. Points repeat only if the cloud has too few."""
    return cloud.take(np.resize(random.choice(len(cloud), min(count, len(cloud)), replace=False), count), axis=0)

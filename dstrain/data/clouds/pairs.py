"""From a shape to two partial clouds and the motion that takes the first to the second."""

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
from dstrain.data.source import Derived, Source
from dstrain.errors import UserError

Pair = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Source, reference, and the pose as a quaternion (w, x, y, z) and a translation."""

WHOLE_POINTS = 2048
PUBLISHED_CROPS = {"prnet": (768 / WHOLE_POINTS, 768), "rpmnet": (0.7, 717)}
FAR = 500
NOISE_CLIP = 5
"""In standard deviations."""


@dataclass(kw_only=True, eq=False)
class PairSet(Source):
    """A source sets `names`, one for each shape, and defines `shape` and `content_hash`."""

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
        """Points on the surface, of shape (samplings, points, 3)."""
        raise NotImplementedError

    def content_hash(self) -> str:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.names) * self.pairs_per_shape

    def name(self, index: int) -> str:
        return self.names[index % len(self.names)]

    def fingerprint(self) -> dict[str, str | int]:
        return {"samples": len(self), "shapes": self.content_hash()}

    def sample(self, index: int, draws: SampleRng, side: int | None = None) -> Pair:
        turn = Rotation.from_euler("XYZ", [draws.uniform(0, self.max_angle) for _ in range(3)], degrees=True)
        matrix, shift = turn.as_matrix(), np.array([draws.uniform(-self.max_shift, self.max_shift) for _ in range(3)])
        far_point = np.array([draws.uniform() for _ in range(3)]) + (FAR if draws.chance(0.5) else -FAR)
        random = np.random.default_rng(draws.below(2**64))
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


class FixedPairs(Derived):
    """Each pair follows from its index alone, so that runs with different seeds are measured on the same pairs."""

    def sample(self, index: int, draws: SampleRng, side: int | None = None) -> Pair:
        return self.base.sample(index, SampleRng("fixed pair", index))


def resampled(cloud: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """`count` points in a random order. Points repeat only if there are too few."""
    return cloud.take(np.resize(random.choice(len(cloud), min(count, len(cloud)), replace=False), count), axis=0)

"""Made-up images that a model can learn, for tests and benchmarks."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from dstrain.data.hashing import digest
from dstrain.data.images.base import ImageSet
from dstrain.data.images.crop import resize

DEFAULT_SIDE = 32
PATTERN_SIDE = 4
NOISE_SIDE = 16


@dataclass(kw_only=True, eq=False)
class SyntheticImages(ImageSet):
    """Random images: a coarse colour pattern per class, plus finer noise. It also takes the arguments of `ImageSet`.

    Args:
        count: The number of images.
        num_classes: The number of classes.
        split: "train" and "val" share the patterns, and differ in their noise.
        seed: Another seed gives other patterns and noise.
    """

    count: PositiveInt = 1024
    num_classes: PositiveInt = 10
    split: Literal["train", "val"] = "train"
    seed: NonNegativeInt = 0

    def __post_init__(self) -> None:
        size = self.size or DEFAULT_SIDE
        self._size = (size, size) if isinstance(size, int) else (size[0], size[1])
        native = {"input_size": (3, *self._size), "mean": (0.5,), "std": (0.25,)}
        self.set_up(np.arange(self.count) % self.num_classes, [str(n) for n in range(self.num_classes)], native)

    def decode(self, index: int) -> np.ndarray:
        pattern = self._random((0, index % self.num_classes), PATTERN_SIDE, 160)
        noise = self._random((1 if self.split == "train" else 2, index), NOISE_SIDE, 96)
        repeats = NOISE_SIDE // PATTERN_SIDE
        return resize(pattern.repeat(repeats, 0).repeat(repeats, 1) + noise, self._size, "bilinear")

    def _random(self, key: tuple[int, int], side: int, limit: int) -> np.ndarray:
        return np.random.default_rng((self.seed, *key)).integers(limit, size=(side, side, 3), dtype=np.uint8)

    def content_hash(self) -> str:
        return digest(f"{self.seed} {self.split}".encode())


@dataclass(kw_only=True, eq=False)
class AbsentPhotos(ImageSet):
    """As many grey placeholder images as ImageNet has, for planning a run whose data is on another machine."""

    def __post_init__(self) -> None:
        self.set_up(np.zeros(1_281_167, np.int32), [])

    def decode(self, index: int) -> np.ndarray:
        return np.full((256, 256, 3), 128, np.uint8)

"""The base class of the built-in image sets: their settings, their classes, and the path from pixels to a batch."""

import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt

from dstrain.data.hashing import digest
from dstrain.data.images import crop
from dstrain.data.images.augment import Erasure, Transform, View, ViewBatch, draw_erasure, draw_transforms
from dstrain.data.images.augment_settings import Augment, Share
from dstrain.data.images.cache import PixelCache, cache_budget
from dstrain.data.sampler import SampleRng
from dstrain.data.source import Source
from dstrain.data.transfer import upload
from dstrain.errors import UserError, suggest

PHOTO_DEFAULTS = {
    "input_size": (3, 224, 224),
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "crop_pct": 0.875,
    "crop_mode": "center",
    "interpolation": "bicubic",
}
NO_AUGMENT = Augment()
PROBES = 16


@dataclass(frozen=True)
class Preprocessing:
    """The resolved settings. Each is the user's if given, else the model's, else the data set's default."""

    size: crop.Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float
    crop_mode: str
    interpolation: str


@dataclass(kw_only=True, eq=False)
class ImageSet(Source):
    """Base class of labelled image sets. A subclass calls `set_up`, and defines `decode` and `content_hash`.

    A setting that is None is taken from the model's pretrained config, or else from the data set's defaults.

    Args:
        size: The side of the images that the model gets, or their height and width.
        mean: The mean that is subtracted, out of 1: one number, or one per channel.
        std: The standard deviation that is divided by, in the same form.
        crop_pct: The share of the resized image's shorter side that the centre crop keeps.
        crop_mode: "center" keeps the aspect ratio, and "squash" does not.
        interpolation: The resizing filter.
        cache: Whether decoded images are kept in memory. "auto" keeps them if all fit.
        augment: The training augmentations.
    """

    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    mean: float | tuple[float, ...] | None = None
    std: PositiveFloat | tuple[PositiveFloat, ...] | None = None
    crop_pct: Share | None = None
    crop_mode: Literal["center", "squash"] | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic"] | None = None
    cache: bool | Literal["auto"] = "auto"
    augment: Augment | None = None

    resizable = True
    memory_mapped = False
    """Whether the decoded images are mapped from files, so that the kernel caches them for all ranks."""

    def set_up(self, labels: np.ndarray, classes: Sequence[str], native: Mapping[str, Any] | None = None) -> None:
        """Sets the labels and classes. `native` has the input_size, mean and std of a set with one image size."""
        self.labels = labels
        self.classes = list(classes)
        self.native = native
        self._cache: PixelCache | None = None
        self.use_model_defaults({})

    def decode(self, index: int) -> np.ndarray:
        """Returns the whole image as uint8, of shape (height, width, channels)."""
        raise NotImplementedError

    def content_hash(self) -> str:
        """Returns a hash that changes when the samples or their order do."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        """Returns a normalised image and its label, for a user's data set that wraps this one.

        The augmentation is seeded from the `random` module, which the loaders seed for each sample.
        """
        rng = SampleRng(random.getrandbits(64) if self.augment else 0)
        images, labels = self.finish(self.stack([self.sample(int(index), rng)]))
        return images[0], int(labels[0])

    def fingerprint(self) -> dict[str, str | int]:
        classes = digest("\n".join(self.classes).encode())
        labels = digest(self.labels.astype("<i8").tobytes())
        return {"samples": len(self), "classes": classes, "labels": labels, "files": self.content_hash()}

    def use_classes(self, names: Sequence[str]) -> None:
        """Number the labels by `names`, the classes of the training set."""
        numbers = {name: number for number, name in enumerate(names)}
        renumbered = np.array([numbers.get(name, -1) for name in self.classes])[self.labels]
        if (renumbered < 0).any():
            index = int(renumbered.argmin())
            name = self.classes[self.labels[index]]
            raise UserError(f"{self.name(index)}: the training set has no class '{name}'. {suggest(name, names)}")
        self.labels, self.classes = renumbered, list(names)

    def use_model_defaults(self, cfg: Mapping[str, Any]) -> None:
        """Take the settings that the user left open from a timm-style pretrained_cfg."""
        model = {key: value for key, value in cfg.items() if value is not None}
        if model.get("interpolation") not in ("nearest", "bilinear", "bicubic"):
            model.pop("interpolation", None)
        chosen: dict[str, Any] = {**PHOTO_DEFAULTS, **(self.native or {}), **model}
        stored_channels, *size = (self.native or PHOTO_DEFAULTS)["input_size"]  # type: ignore[misc]
        self.channels = 3 if chosen["input_size"][0] == 3 else stored_channels
        if self.native is None or model.get("fixed_input_size"):
            size = chosen["input_size"][1:]
        if self.native is not None:  # a model's crop is meant for photographs
            chosen["crop_pct"] = 1.0
        size = self.size or size
        self.preprocessing = Preprocessing(
            size=(size, size) if isinstance(size, int) else (size[0], size[1]),
            mean=self._per_channel("mean", chosen["mean"]),
            std=self._per_channel("std", chosen["std"]),
            crop_pct=self.crop_pct or min(chosen["crop_pct"], 1.0),
            crop_mode=self.crop_mode or chosen["crop_mode"],
            interpolation=self.interpolation or chosen["interpolation"],
        )

    def _per_channel(self, key: str, default: Sequence[float]) -> tuple[float, ...]:
        given = getattr(self, key)
        values = np.atleast_1d(default if given is None else given).tolist()
        if given is not None and len(values) not in (1, 3):
            raise UserError(f"'{key}' takes one number, or one for each of three channels; it has {len(values)}.")
        return tuple(values) if len(values) == self.channels else (sum(values) / len(values),) * self.channels

    def prepare(self, local_ranks: int) -> None:
        if self._cache is None and not (self.in_memory or self.memory_mapped) and self.stays_decoded(local_ranks):
            self._cache = PixelCache(len(self), cache_budget(local_ranks))

    def stays_decoded(self, local_ranks: int) -> bool:
        """Whether the host keeps the images after it has read them."""
        return self.decoded_bytes <= cache_budget(local_ranks) if self.cache == "auto" else self.cache

    @cached_property
    def decoded_bytes(self) -> float:
        """The estimated size of all decoded images."""
        sizes = []
        for index in self.probes():
            with suppress(Exception):  # the loader reports it when it reads this sample
                sizes.append(self.decode(index).size)
        return len(self) * sum(sizes) / max(len(sizes), 1)

    def probes(self) -> list[int]:
        """Returns a few evenly spread indices, from which properties of the whole set are estimated."""
        return np.unique(np.linspace(0, len(self) - 1, PROBES, dtype=int)).tolist()

    def pixels(self, index: int) -> np.ndarray:
        """Returns the decoded image, from the cache if it is there."""
        if self._cache is None:
            return self.decode(index)
        if (image := self._cache.get(index)) is None:
            image = self.decode(index)
            self._cache.put(index, image)
        return image

    def size_at(self, side: int | None) -> crop.Size:
        """Returns the output's height and width. `side`, if given, is the height."""
        size = self.preprocessing.size
        return size if side is None else (side, max(side * size[1] // size[0], 1))

    def plain_cut(self, shape: crop.Size, size: crop.Size) -> crop.Cut:
        return crop.centre_cut(shape, size, self.preprocessing.crop_pct, self.preprocessing.crop_mode == "squash")

    def draw_view(
        self, shape: crop.Size, size: crop.Size, rng: SampleRng
    ) -> tuple[crop.Cut, list[Transform], Erasure | None]:
        """Draws the crop, transforms and erasure for an image of `shape`.

        `batch_draws.draw_views` must draw the same for a whole batch.
        """
        augment = self.augment or NO_AUGMENT
        if augment.crop_scale:
            cut = crop.random_cut(shape, size, augment.crop_scale, augment.crop_ratio, rng)
        else:
            cut = self.plain_cut(shape, size)
        if augment.pad_crop:
            cut = crop.shifted(cut, augment.pad_crop, rng)
        return cut, draw_transforms(augment, rng), draw_erasure(augment, size, rng)

    def view(self, image: np.ndarray, rng: SampleRng, side: int | None = None) -> View:
        """Crops `image` and draws its transforms. Each call with the same `rng` gives another view."""
        size = self.size_at(side)
        cut, transforms, erasure = self.draw_view(image.shape[:2], size, rng)
        return View(crop.apply(image, cut, size, self.preprocessing.interpolation), transforms, erasure)

    def sample(self, index: int, rng: SampleRng, side: int | None = None) -> tuple[View, int]:
        return self.view(self.pixels(index), rng, side), int(self.labels[index])

    def stack(self, samples: list[tuple[View, int]]) -> tuple[ViewBatch, torch.Tensor]:
        return ViewBatch.of([view for view, _ in samples]), torch.tensor([label for _, label in samples])

    def finish(self, batch: tuple[ViewBatch, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        views, labels = batch
        mean, std = (_on_scale_of_255(v, labels.device) for v in (self.preprocessing.mean, self.preprocessing.std))
        return views.finish(mean, std), labels


@cache
def _on_scale_of_255(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    return upload(torch.tensor(values, dtype=torch.float32) * 255, device)

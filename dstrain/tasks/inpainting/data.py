"""Adds masks to images, and the random numbers that sampling uses for each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dstrain.data.contents import CONTENTS, digest_of_files
from dstrain.data.images.base import ImageSet
from dstrain.data.images.crop import Size
from dstrain.data.images.masks import Masks
from dstrain.data.reading import source_of
from dstrain.data.sampler import SampleRng
from dstrain.data.source import SourceWrapper
from dstrain.errors import UserError

DRAWS = 2


class Batch(NamedTuple):
    images: Tensor
    """From -1 to 1."""
    known: Tensor
    """False in the holes."""
    intact: Tensor
    """False where stage one also erases the encoder's input."""
    chances: Tensor
    """Uniform random numbers for sampling, of shape [b, DRAWS, patches]."""
    numbers: Tensor
    """Each image's index in the data set."""


@dataclass(frozen=True)
class Masking:
    masks: Masks
    erase_probability: float = 0.0
    short_side: int | None = None
    fixed: bool = False
    """Whether an image's masks depend only on its index, so that they are the same in every run."""


class MaskedImages(SourceWrapper):
    def __init__(self, dataset: Any, masking: Masking, patch: int, require_fit: Callable[[Size], None]) -> None:
        super().__init__(base := source_of(dataset))
        self.masking, self.patch, self.resizable, self.files = masking, patch, False, masking.masks.list_files()
        self.built_in = isinstance(base, ImageSet)
        if isinstance(base, ImageSet):
            base.preprocessing = replace(base.preprocessing, mean=(0.5,) * 3, std=(0.5,) * 3)
            self.size = base.preprocessing.size
        else:
            _, height, width = _own_image(dataset[0]).shape
            self.size = height, width
        require_fit(self.size)
        if masking.short_side and not (self.built_in and masking.short_side >= max(self.size)):
            raise UserError(f"task.params.short_side needs a built-in image source, and at least {max(self.size)}.")

    def sample(self, index: int, rng: SampleRng, side: int | None = None) -> tuple[Any, ...]:
        masking, image = self.masking, self._image(index, rng)
        rng = SampleRng("masks", index) if masking.fixed else rng

        def known() -> np.ndarray:
            return ~masking.masks.draw(self.files, self.size, self.patch, rng)[None]

        intact = known() if rng.chance(masking.erase_probability) else np.ones((1, *self.size), bool)
        patches = self.size[0] * self.size[1] // self.patch**2
        chances = np.random.default_rng(rng.below(2**63)).random((DRAWS, patches), np.float32)
        return image, known(), intact, chances, index

    def stack(self, samples: list[Any]) -> tuple[Any, ...]:
        images, *others = zip(*samples, strict=True)
        stacked = self.base.stack([(view, 0) for view in images]) if self.built_in else torch.stack(images)
        return stacked, *(torch.from_numpy(np.stack(arrays)) for arrays in others)

    def finish(self, batch: tuple[Any, ...]) -> Batch:
        images, *others = batch
        return Batch(self.base.finish(images)[0] if self.built_in else images, *others)

    def fingerprint(self) -> dict[str, str | int]:
        contents = {f"masks' {CONTENTS}": digest_of_files(self.files)} if self.files else {}
        return super().fingerprint() | {"mask files": len(self.files)} | contents

    def _image(self, index: int, rng: SampleRng) -> Any:
        if not self.built_in:
            image = _own_image(self.base.sample(index, rng))
            if image.shape[1:] != self.size:
                raise UserError(f"its size is {list(image.shape[1:])}, but the first sample's is {list(self.size)}")
            return image
        pixels = self.base.pixels(index)
        if short_side := self.masking.short_side:
            height, width = (max(side * min(pixels.shape[:2]) // short_side, 1) for side in self.size)
            top, left = rng.below(pixels.shape[0] - height + 1), rng.below(pixels.shape[1] - width + 1)
            pixels = pixels[top : top + height, left : left + width]
        return self.base.view(pixels, rng)


def _own_image(sample: Any) -> Tensor:
    """Checks a sample of a user's data set, and returns its image with three channels from -1 to 1."""
    image = sample[0] if isinstance(sample, tuple | list) else sample
    if not (isinstance(image, Tensor) and image.ndim == 3 and len(image) in (1, 3)):
        raise UserError("a sample should be, or start with, a tensor of shape [3 or 1, height, width].")
    image = image / 255 if image.dtype == torch.uint8 else image.float()
    if image.min() < -0.01 or image.max() > 1.01:
        raise UserError(f"an image should be uint8 or from 0 to 1, but is from {image.min():g} to {image.max():g}.")
    return (2 * image - 1).expand(3, -1, -1)


def zero_to_one(images: Tensor) -> Tensor:
    """Rescales images from the range -1 to 1 to the range 0 to 1."""
    return (images.float().clamp(-1, 1) + 1) / 2

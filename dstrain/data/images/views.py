"""Several augmented views of each image, with the image's index, for self-supervised learning."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dstrain.data.images.augment import ViewBatch
from dstrain.data.images.base import ImageSet
from dstrain.data.reading import read_batch, source_of
from dstrain.data.sampler import SampleRng
from dstrain.data.source import Source, SourceWrapper
from dstrain.errors import UserError

UNLABELLED = -1


class ViewsBatch(NamedTuple):
    images: Tensor
    """All first views, then all second views."""
    labels: Tensor
    indices: Tensor
    seeds: list[int]
    """A seed per sample. Like the augmentation, it depends only on the run's seed, the epoch and the position."""


class Views(SourceWrapper):
    """Gives `count` views of each image. A built-in image is decoded once; a user's data set is read per view."""

    def __init__(self, dataset: Any, count: int = 1) -> None:
        super().__init__(source_of(dataset))
        self.count = count

    @classmethod
    def plain(cls, dataset: Any) -> Self:
        """Returns one view per image, with a built-in set's augmentation turned off."""
        if isinstance(dataset, ImageSet):
            dataset = copy.copy(dataset)
            dataset.augment = None
        return cls(dataset)

    def sample(self, index: int, rng: SampleRng, side: int | None = None) -> tuple[list[Any], int, int]:
        if isinstance(base := self.base, ImageSet) and type(base).sample is ImageSet.sample:
            pixels, label = base.pixels(index), int(base.labels[index]) if base.classes else UNLABELLED
            views = [(base.view(pixels, rng, side), label) for _ in range(self.count)]
        else:
            views = [base.sample(index, rng, side) for _ in range(self.count)]
        return views, index, rng.below(2**63)

    def stack(self, samples: list[tuple[list[Any], int, int]]) -> tuple[Any, Tensor, list[int]]:
        views, indices, seeds = zip(*samples, strict=True)
        in_order = [own[number] for number in range(self.count) for own in views]
        return self.base.stack(in_order), torch.tensor(indices), list(seeds)

    def finish(self, batch: tuple[Any, Tensor, list[int]]) -> ViewsBatch:
        stacked, indices, seeds = batch
        items = self.base.finish(stacked)
        images, labels, *_ = [*items, None] if isinstance(items, Sequence) else (items, None)
        if not isinstance(images, Tensor):
            raise UserError("an item should be an image tensor, or a pair of an image tensor and a label.")
        if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.numel() != len(images):
            labels = torch.full_like(indices, UNLABELLED)
        return ViewsBatch(images, labels.flatten()[: len(indices)].long(), indices, seeds)

    def example(self) -> ViewsBatch:
        """Returns a batch of one readable sample."""
        if not len(self):
            raise UserError("the data set is empty.")
        return self.finish(read_batch(self, [(0, SampleRng("example"))], replace=True, side=None).batch)


@dataclass(frozen=True)
class BuiltInImages:
    """A source that is an unmodified built-in image set, or `Views` of one. Only these can be cropped on the device."""

    source: Source
    images: ImageSet
    views: int

    @classmethod
    def of(cls, dataset: Any) -> Self | None:
        images, views = (dataset.base, dataset.count) if type(dataset) is Views else (dataset, 1)
        methods = ("__getitem__", "sample", "pixels", "view", "draw_view", "stack")
        unchanged = all(getattr(type(images), name, None) is getattr(ImageSet, name) for name in methods)
        return cls(dataset, images, views) if unchanged else None

    def batch(self, views: ViewBatch, indices: np.ndarray, seeds: list[int]) -> Any:
        """Builds the batch that the source's `stack` would return."""
        labels = torch.from_numpy(np.tile(self.images.labels[indices], self.views).astype(np.int64))
        if self.source is self.images:
            return views, labels
        return (views, labels if self.images.classes else labels.fill_(UNLABELLED)), torch.from_numpy(indices), seeds


def with_pixels(batch: Any, make: Callable[[Any], Tensor]) -> Any:
    """Returns a batch of `BuiltInImages` whose `pixels` placeholder is replaced by `make(pixels)`."""
    if isinstance(batch, ViewBatch):
        return replace(batch, pixels=make(batch.pixels))
    return with_pixels(batch[0], make), *batch[1:]


class Subset(SourceWrapper):
    """The samples of a source at `indices`."""

    def __init__(self, base: Any, indices: Sequence[int]) -> None:
        super().__init__(base)
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def sample(self, index: int, rng: SampleRng, side: int | None = None) -> Any:
        return self.base.sample(self.indices[index], rng, side)

    def name(self, index: int) -> str:
        return super().name(self.indices[index])

"""Runs a model on image files, preprocessed as in its training."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import TypeVar

import numpy as np
import torch

from dstrain.data.images.base import Preprocessing
from dstrain.data.images.files import ImageFiles, image_files
from dstrain.data.loader import EvalLoader
from dstrain.errors import UserError

T = TypeVar("T")


def each_file(
    function: Callable[[torch.Tensor], Iterable[T]],
    paths: Sequence[str],
    preprocessing: Preprocessing | None,
    *,
    grey: bool,
    batch_size: int,
    device: torch.device,
) -> Iterator[tuple[str, T]]:
    """Yields each file's name with its item of `function(batch)`. Unreadable files raise one error at the end."""
    if not preprocessing:
        raise UserError("This run read its own data set, so it is not known how to prepare an image for it.")
    images = ImageFiles(files=image_files(paths), grey=grey, cache=False)
    images.preprocessing, images.labels, unreadable = preprocessing, np.arange(len(images)), []
    loader = EvalLoader(images, batch_size=batch_size, device=device, num_workers="auto")
    with closing(loader):
        for item in loader:
            unreadable += item.unreadable
            pixels, numbers = item.batch
            if item.counts:
                yield from zip(map(images.name, numbers.tolist()), function(pixels), strict=True)
    if unreadable:
        raise UserError("\n  ".join([f"{len(unreadable)} of {len(images)} files cannot be read:", *unreadable]))

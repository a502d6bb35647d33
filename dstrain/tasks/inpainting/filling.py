"""Fills the holes of an image of any size, with a model that takes one size."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from dstrain.data.images import crop
from dstrain.models.put.sampling import Sampling, complete
from dstrain.models.put.transformer import UqTransformer
from dstrain.tasks.inpainting.data import zero_to_one

CONTEXT = 2  # the model sees a square of this many times the holes' extent
DRAWS_AT_ONCE = 8


def completions(
    model: UqTransformer, sampling: Sampling, draws: int, seed: int, image: np.ndarray, holes: np.ndarray
) -> Iterator[np.ndarray]:
    """Yields `draws` copies of the uint8 `image`, [height, width, 3], that differ from it only in `holes`."""
    box, device = window(holes, model.image_size), model.codec.codebook.codes.device
    small, known = (tensor.to(device) for tensor in _resized(image[box], holes[box], model.image_size))
    patches, random = (model.image_size // model.codec.patch) ** 2, np.random.default_rng(seed)
    for first in range(0, draws, DRAWS_AT_ONCE):
        count = min(DRAWS_AT_ONCE, draws - first)
        chances = torch.from_numpy(random.random((count, patches), np.float32)).to(device)
        filled = complete(model, small.expand(count, -1, -1, -1), known.expand(count, -1, -1, -1), chances, sampling)
        for pixels in rearrange((255 * zero_to_one(filled)).round().byte(), "b c h w -> b h w c").cpu().numpy():
            result = image.copy()
            np.copyto(result[box], crop.resize(pixels, holes[box].shape, "bicubic"), where=holes[box][..., None])
            yield result


def window(holes: np.ndarray, least_side: int) -> crop.Box:
    """Returns the square around all holes that the model sees. Cropping to it keeps the detail of a large image."""
    rows, columns = (np.flatnonzero(holes.any(axis=axis)) for axis in (1, 0))
    if not len(rows):
        return slice(least_side), slice(least_side)
    side = max(CONTEXT * (max(int(np.ptp(rows)), int(np.ptp(columns))) + 1), least_side)

    def around(places: np.ndarray, length: int) -> slice:
        start = max(min((places[0] + places[-1] + 1 - side) // 2, length - side), 0)
        return slice(start, start + side)

    return around(rows, holes.shape[0]), around(columns, holes.shape[1])


def _resized(image: np.ndarray, holes: np.ndarray, side: int) -> tuple[Tensor, Tensor]:
    """Resizes the image and mask for the model. Only known pixels are averaged, so the holes' contents never leak."""
    known = ~holes

    def shrunk(plane: np.ndarray) -> Tensor:
        values = torch.from_numpy(plane.astype(np.float32))[None, None]
        return F.interpolate(values, (side, side), mode="bilinear", antialias=True)

    shares = shrunk(known)
    colours = torch.cat([shrunk(image[..., channel] * known) for channel in range(3)], dim=1) / shares.clamp(min=1e-6)
    return colours / 127.5 - 1, shares > 0.5

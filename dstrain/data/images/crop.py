"""Crops and resizes one uint8 image of shape (height, width, channels)."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from dstrain.data.sampler import SampleRng

Size = tuple[int, int]
Box = tuple[slice, slice]

BOX_ATTEMPTS = 10
MAX_RESIZED_ASPECT = 8


class Cut(NamedTuple):
    """The parameters of a crop: a box of the image is resized, and a window of the result is kept.

    The window's content is then shifted, and the uncovered edge is black.
    """

    top: int
    left: int
    height: int
    width: int
    resized_height: int
    resized_width: int
    window_top: int = 0
    window_left: int = 0
    shift_y: int = 0
    shift_x: int = 0


def resize(image: np.ndarray, size: Size, interpolation: str) -> np.ndarray:
    if image.shape[:2] == size:
        return image
    # torch's vectorised uint8 kernel needs packed channels_last pixels.
    pixels = torch.from_numpy(np.require(image, requirements=("C", "W"))).unsqueeze(0).permute(0, 3, 1, 2)
    if interpolation == "nearest":
        resized = F.interpolate(pixels, size, mode="nearest-exact")
    else:
        resized = F.interpolate(pixels, size, mode=interpolation, antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)


def apply(image: np.ndarray, cut: Cut, size: Size, interpolation: str) -> np.ndarray:
    box = image[cut.top : cut.top + cut.height, cut.left : cut.left + cut.width]
    resized = resize(box, (cut.resized_height, cut.resized_width), interpolation)
    window = resized[cut.window_top : cut.window_top + size[0], cut.window_left : cut.window_left + size[1]]
    if not (padding := max(abs(cut.shift_y), abs(cut.shift_x))):
        return window
    padded = np.zeros((size[0] + 2 * padding, size[1] + 2 * padding, image.shape[2]), np.uint8)
    padded[padding:-padding, padding:-padding] = window
    top, left = padding + cut.shift_y, padding + cut.shift_x
    return padded[top : top + size[0], left : left + size[1]]


def _centred(outer: Size, inner: Size) -> tuple[int, int]:
    """The top and left of `inner` in the middle of `outer`."""
    return round((outer[0] - inner[0]) / 2), round((outer[1] - inner[1]) / 2)


def centre_cut(shape: Size, size: Size, crop_pct: float, squash: bool) -> Cut:
    """Resize until `size` is `crop_pct` of the image, keeping its proportions unless `squash`, and keep the middle."""
    box, outer = shape, (int(size[0] / crop_pct), int(size[1] / crop_pct))
    if not (squash or outer == size == shape):
        # The ends of a thin strip would be enlarged to any size, only to be cut off.
        longest = MAX_RESIZED_ASPECT * min(shape)
        height, width = box = min(shape[0], longest), min(shape[1], longest)
        outer = (max(outer[0], outer[1] * height // width), max(outer[1], outer[0] * width // height))
    return Cut(*_centred(shape, box), *box, *outer, *_centred(outer, size))


def random_box(size: Size, area: tuple[float, float], aspect: tuple[float, float], rng: SampleRng) -> Box | None:
    """Draws a box with its share of the image in `area` and its aspect ratio in `aspect`, or None if no try fits."""
    for _ in range(BOX_ATTEMPTS):
        pixels, ratio = size[0] * size[1] * rng.uniform(*area), rng.log_uniform(*aspect)
        height, width = round(math.sqrt(pixels / ratio)), round(math.sqrt(pixels * ratio))
        if 0 < height <= size[0] and 0 < width <= size[1]:
            top, left = rng.below(size[0] - height + 1), rng.below(size[1] - width + 1)
            return slice(top, top + height), slice(left, left + width)
    return None


def random_cut(shape: Size, size: Size, area: tuple[float, float], aspect: tuple[float, float], rng: SampleRng) -> Cut:
    if not (box := random_box(shape, area, aspect, rng)):
        return largest_cut(shape, size, aspect)
    rows, columns = box
    return Cut(rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start, *size)


def largest_cut(shape: Size, size: Size, aspect: tuple[float, float]) -> Cut:
    """Returns the largest central crop whose width over height is within `aspect`."""
    height, width = shape
    box = min(height, math.ceil(width / aspect[0])), min(width, math.ceil(height * aspect[1]))
    return Cut(*_centred(shape, box), *box, *size)


def shifted(cut: Cut, padding: int, rng: SampleRng) -> Cut:
    """Adds a random shift, as if the image were padded with black and then cropped to its size at a random place."""
    return cut._replace(shift_y=rng.below(2 * padding + 1) - padding, shift_x=rng.below(2 * padding + 1) - padding)

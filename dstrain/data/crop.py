"""Cutting and resizing one uint8 image of shape (height, width, channels)."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from dstrain.data.order import Draws

Size = tuple[int, int]
Box = tuple[slice, slice]

BOX_ATTEMPTS = 10
MAX_RESIZED_ASPECT = 8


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


def centre(image: np.ndarray, size: Size) -> np.ndarray:
    top, left = round((image.shape[0] - size[0]) / 2), round((image.shape[1] - size[1]) / 2)
    return image[top : top + size[0], left : left + size[1]]


def resize_and_centre(image: np.ndarray, size: Size, crop_pct: float, squash: bool, interpolation: str) -> np.ndarray:
    """Resize until `size` is `crop_pct` of the image, keeping its proportions unless `squash`, and cut that out."""
    if crop_pct == 1 and image.shape[:2] == size:
        return image
    outer = (int(size[0] / crop_pct), int(size[1] / crop_pct))
    if not squash:
        # The ends of a thin strip would be enlarged to any size, only to be cut off.
        longest = MAX_RESIZED_ASPECT * min(image.shape[:2])
        image = centre(image, (min(image.shape[0], longest), min(image.shape[1], longest)))
        height, width = image.shape[:2]
        outer = (max(outer[0], outer[1] * height // width), max(outer[1], outer[0] * width // height))
    return centre(resize(image, outer, interpolation), size)


def random_box(size: Size, area: tuple[float, float], aspect: tuple[float, float], draws: Draws) -> Box | None:
    """A box with a share `area` of the image and a width over height of `aspect`, if one is found that fits."""
    for _ in range(BOX_ATTEMPTS):
        pixels, ratio = size[0] * size[1] * draws.uniform(*area), draws.log_uniform(*aspect)
        height, width = round(math.sqrt(pixels / ratio)), round(math.sqrt(pixels * ratio))
        if 0 < height <= size[0] and 0 < width <= size[1]:
            top, left = draws.below(size[0] - height + 1), draws.below(size[1] - width + 1)
            return slice(top, top + height), slice(left, left + width)
    return None


def random_crop(image: np.ndarray, area: tuple[float, float], aspect: tuple[float, float], draws: Draws) -> np.ndarray:
    height, width = image.shape[:2]
    if box := random_box((height, width), area, aspect, draws):
        return image[box]
    return centre(image, (min(height, math.ceil(width / aspect[0])), min(width, math.ceil(height * aspect[1]))))


def pad_and_crop(image: np.ndarray, padding: int, draws: Draws) -> np.ndarray:
    height, width, channels = image.shape
    padded = np.zeros((height + 2 * padding, width + 2 * padding, channels), np.uint8)
    padded[padding:-padding, padding:-padding] = image
    top, left = draws.below(2 * padding + 1), draws.below(2 * padding + 1)
    return padded[top : top + height, left : left + width]

"""Holes for inpainting: random strokes, and mask files. A mask is a boolean [height, width], True in the holes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from einops import reduce, repeat
from PIL import Image, ImageDraw
from pydantic import Field
from scipy import ndimage

from dstrain.config.schema import Bounds, Fraction, Natural, Positive, Section
from dstrain.data.images import crop
from dstrain.data.images.decode import read_with_alpha
from dstrain.data.images.files import image_files
from dstrain.data.reading import cause_of
from dstrain.data.sampler import SampleRng
from dstrain.errors import UserError

# Lengths and areas are those on an image of this side, and grow with it.
NOMINAL_SIDE = 256
SEGMENTS = (5, 10)
LONGEST_SEGMENT = 100
SMALLEST_GAP = 64

Colour = Literal["white", "black"]
Cover = Annotated[Fraction, Field(le=0.95)]
StrokeWidth = Annotated[Positive, Field(ge=1, le=NOMINAL_SIDE)]


class Masks(Section):
    """How the holes of an inpainting task are made."""

    cover: Bounds[Cover] = (0.2, 0.6)
    """Strokes are added until they cover a share of the image that is drawn from this range."""
    strokes: Literal["holes", "known"] = "holes"
    """Whether the strokes are the holes or the known part."""
    stroke_width: Bounds[StrokeWidth] = (10, 30)
    """The range of a stroke's width, in pixels of a 256×256 image."""
    files: Path | None = None
    """A folder of masks to use instead of strokes."""
    file_probability: Fraction = 1.0
    """The chance that a mask is taken from `files` and not drawn."""
    file_range: Bounds[Natural] | None = None
    """The first of the sorted files to use, and the one after the last."""
    hole: Colour = "white"
    """The colour of the holes in mask files."""
    blank_probability: Fraction = 0.0
    """The chance that the whole image is a hole."""
    snap_probability: Fraction = 0.0
    """The chance that each patch is made all hole or all known."""

    def list_files(self) -> list[Path]:
        if not self.files:
            return []
        files = image_files([str(self.files)])
        first, end = self.file_range or (0, len(files))
        if not first < end <= len(files):
            raise UserError(f"{self.files} has {len(files)} masks, so file_range [{first}, {end}] does not fit.")
        return files[first:end]

    def draw(self, files: Sequence[Path], size: crop.Size, patch: int, rng: SampleRng) -> np.ndarray:
        if rng.chance(self.blank_probability):
            return np.ones(size, bool)
        if files and rng.chance(self.file_probability):
            holes = resize_mask(read_mask(files[rng.below(len(files))], self.hole), size)
        else:
            holes = strokes(size, rng.uniform(*self.cover), self.stroke_width, rng) == (self.strokes == "holes")
        if rng.chance(self.snap_probability):
            shares = reduce(holes.astype(np.float32), "(h p) (w q) -> h w", "mean", p=patch, q=patch)
            holes = repeat(shares >= 0.5, "h w -> (h p) (w q)", p=patch, q=patch)
        return holes


def strokes(size: crop.Size, cover: float, widths: tuple[float, float], rng: SampleRng) -> np.ndarray:
    """Returns a mask of random zigzag lines that cover at least the share `cover` of the image."""
    height, width = size
    scale, canvas = math.sqrt(height * width) / NOMINAL_SIDE, Image.new("1", (width, height))
    pen, segments_left = ImageDraw.Draw(canvas), 0
    while canvas.histogram()[0] > (1 - cover) * height * width:
        if not segments_left:
            x, y = rng.below(width), rng.below(height)
            segments_left = SEGMENTS[0] + rng.below(SEGMENTS[1] - SEGMENTS[0] + 1)
        angle, length = rng.uniform(0, math.tau), rng.uniform(0, LONGEST_SEGMENT * scale)
        thickness, start = max(round(rng.uniform(*widths) * scale), 1), (x, y)
        x = min(max(round(x + length * math.cos(angle)), 0), width - 1)
        y = min(max(round(y + length * math.sin(angle)), 0), height - 1)
        pen.line([start, (x, y)], 1, thickness)
        for column, row in (start, (x, y)):
            left, top = column - thickness // 2, row - thickness // 2
            pen.ellipse([left, top, left + thickness - 1, top + thickness - 1], 1)
        segments_left -= 1
    gaps = ndimage.label(~np.asarray(canvas))[0]
    return (gaps == 0) | (np.bincount(gaps.ravel()) < SMALLEST_GAP * scale**2)[gaps]


def read_mask(file: Path, hole: Colour) -> np.ndarray:
    """Reads a mask file. Transparent parts count as the opposite colour of the opaque ones."""
    try:
        image = read_with_alpha(str(file))
    except Exception as error:
        raise UserError(f"the mask {file} cannot be read: {cause_of(error)}") from None
    white = _is_white(image[..., :3].max(axis=2))
    # Strokes are often painted half transparent, so opacity counts by its own maximum.
    if image.shape[2] == 4 and image[..., 3].any() and not (drawn := image[..., 3] > image[..., 3].max() // 2).all():
        if white[drawn].any() != white[drawn].all():
            raise UserError(f"the mask {file} has white, black and transparent parts. Save it with two of these")
        white = drawn == white[drawn][0]
    return white == (hole == "white")


def _is_white(levels: np.ndarray) -> np.ndarray:
    """Thresholds grey levels at the middle. In a dim file, such as one of 0 and 1, the largest level is white."""
    is_dim = levels.max() <= 1 or (levels.max() < 128 and levels.min() == 0)
    return levels > (levels.max() // 2 if is_dim else 127)


def resize_mask(holes: np.ndarray, size: crop.Size) -> np.ndarray:
    return crop.resize(holes[..., None] * np.uint8(255), size, "bilinear")[..., 0] > 127

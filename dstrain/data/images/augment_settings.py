"""The fields of a data set's `augment`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from dstrain.config.schema import Bounds, Fraction, Section
from dstrain.data.images.hue_blur import MAX_SIGMA


def _one_spread_for_all(value: Any) -> Any:
    if not isinstance(value, int | float | str):
        return value
    if not float(value) >= 0:
        raise ValueError("should be at least 0")
    return dict.fromkeys(("brightness", "contrast", "saturation"), value)


Share = Annotated[float, Field(gt=0, le=1)]
Sigma = Annotated[float, Field(gt=0, le=MAX_SIGMA)]


class RandAugment(Section):
    ops: NonNegativeInt = 2
    """The number of operations drawn per image. Each is applied with probability 0.5."""
    magnitude: float = Field(9, ge=0, le=10)
    """The mean strength of the operations, on a scale of 10."""
    magnitude_std: NonNegativeFloat = 0.5
    """The standard deviation of that strength."""


class Jitter(Section):
    brightness: NonNegativeFloat = 0
    """The brightness is scaled by a factor within 1 ± this."""
    contrast: NonNegativeFloat = 0
    """The contrast is scaled by a factor within 1 ± this."""
    saturation: NonNegativeFloat = 0
    """The saturation is scaled by a factor within 1 ± this."""
    hue: float = Field(0, ge=0, le=0.5)
    """The hue is shifted by up to this share of the colour circle."""
    probability: Fraction = 1
    """The probability that an image is jittered at all."""


class Blur(Section):
    probability: Fraction = 0.5
    """The probability that an image is blurred."""
    sigma: Bounds[Sigma] = (0.1, 2)
    """The range of the Gaussian's standard deviation, in pixels."""


class Augment(Section):
    """The augmentations of an image data set, in the order in which they are applied. Each is off by default."""

    crop_scale: Bounds[Share] | None = None
    """The range of a random crop's share of the image's area. Without it, the centre is cropped."""
    crop_ratio: Bounds[PositiveFloat] = (3 / 4, 4 / 3)
    """The range of that crop's width over its height."""
    pad_crop: NonNegativeInt = 0
    """The number of black pixels added on each side before a random crop to the original size."""
    flip: Fraction = 0
    """The probability of a horizontal flip."""
    rand_augment: RandAugment | None = None
    """RandAugment's settings."""
    rotate: float = Field(0, ge=0, le=180)
    """The image is rotated by up to this many degrees either way."""
    color_jitter: Annotated[Jitter | None, BeforeValidator(_one_spread_for_all)] = None
    """Colour jitter's settings, or one number for brightness, contrast and saturation."""
    grey: Fraction = 0
    """The probability that the image is converted to grey."""
    blur: Blur | None = None
    """A Gaussian blur's settings."""
    erase: Fraction = 0
    """The probability that a random box is filled with noise."""

"""The fields of a data set's `augment`."""

from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
)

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


class _Settings(Section):
    model_config = ConfigDict(frozen=True)


class RandAugment(_Settings):
    ops: NonNegativeInt = Field(2, description="Operations drawn per image; each is applied with probability 0.5.")
    magnitude: float = Field(9, ge=0, le=10, description="Their strength, on a scale of 10.")
    magnitude_std: NonNegativeFloat = Field(0.5, description="The standard deviation of that strength.")


class Jitter(_Settings):
    brightness: NonNegativeFloat = Field(0, description="It is scaled by 1 ± this, and so are the next two.")
    contrast: NonNegativeFloat = 0
    saturation: NonNegativeFloat = 0
    hue: float = Field(0, ge=0, le=0.5, description="It is shifted by ± this share of the colour circle.")
    probability: Fraction = 1


class Blur(_Settings):
    probability: Fraction = 0.5
    sigma: Bounds[Sigma] = Field((0.1, 2), description="Bounds, in pixels.")


class Augment(_Settings):
    crop_scale: Bounds[Share] | None = Field(
        None, description="Bounds on a random crop's share of the image's area. Without them the centre is cut out."
    )
    crop_ratio: Bounds[PositiveFloat] = Field((3 / 4, 4 / 3), description="Bounds on that crop's width over height.")
    pad_crop: NonNegativeInt = Field(0, description="Black pixels added on each side before a crop to the same size.")
    flip: Fraction = Field(0, description="The probability of a horizontal flip.")
    rand_augment: RandAugment | None = Field(None, description="RandAugment's settings.")
    rotate: float = Field(0, ge=0, le=180, description="The image is turned by ± this many degrees.")
    color_jitter: Annotated[Jitter | None, BeforeValidator(_one_spread_for_all)] = Field(
        None, description="A number is the spread of brightness, contrast and saturation."
    )
    grey: Fraction = Field(0, description="The probability that all colour is taken out.")
    blur: Blur | None = Field(None, description="A Gaussian blur's settings.")
    erase: Fraction = Field(0, description="The probability that a box is filled with noise.")

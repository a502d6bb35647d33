"""Handles the files of `dstrain predict`: pairs each image with its mask, and writes the completions."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from dstrain.data.images.decode import read_image
from dstrain.data.images.files import image_files
from dstrain.data.images.masks import Colour, read_mask, resize_mask
from dstrain.data.reading import cause_of
from dstrain.errors import UserError, name_some

MASK_ENDING = "_mask"
ASPECT_TOLERANCE = 0.02

Fill = Callable[[np.ndarray, np.ndarray], Iterator[np.ndarray]]
log = logging.getLogger(__name__)


def fill_files(inputs: Sequence[str], mask: str, hole: Colour, output: Path, fill: Fill) -> Iterator[str]:
    """Fills each image and yields a JSON line for it. Files that cannot be read are reported at the end."""
    pairs, failures = pair_up(image_files(inputs), mask), []
    for file, mask_file in pairs.items():
        try:
            image, holes = _read(file, mask_file, hole)
        except Exception as error:
            failures.append(f"{file}: {cause_of(error)}")
            continue
        if holes.all() or not holes.any():
            what = "all hole" if holes.any() else "without a hole"
            log.warning(f"{mask_file} is {what}: holes are {hole} (see --hole).")
        written = [str(_write_new(pixels, output, file.stem)) for pixels in fill(image, holes)]
        line = {"file": str(file), "mask": str(mask_file), "hole_share": round(holes.mean(), 4), "completions": written}
        yield json.dumps(line, ensure_ascii=False)
    if failures:
        raise UserError("\n  ".join([f"{len(failures)} of {len(pairs)} images were not filled:", *failures]))


def pair_up(images: Sequence[Path], mask: str) -> dict[Path, Path]:
    """Returns the mask file of each image. Masks may lie among the images."""
    masks = image_files([mask])
    if not Path(mask).expanduser().is_dir():
        pairs = {image: masks[0] for image in images if not image.samefile(masks[0])}
        if not pairs:
            raise UserError(f"{mask} is the mask, so there is no image to fill.")
        return pairs
    by_stem = defaultdict(list)
    for file in masks:
        by_stem[file.stem.casefold()].append(file)
    pairs = {image: found for image in images if (found := _mask_of(image, by_stem))}
    used = {file.resolve() for file in pairs.values()}
    if mutual := [image for image in pairs if image.resolve() in used]:
        raise UserError(f"it is not clear whether {mutual[0]} is an image or a mask. Name the masks NAME_mask.png.")
    if lacking := [str(image) for image in images if image not in pairs and image.resolve() not in used]:
        raise UserError(f"{mask} has no mask for {name_some(lacking)}. That of NAME.jpg is NAME.png or NAME_mask.png.")
    return pairs


def _mask_of(image: Path, by_stem: dict[str, list[Path]]) -> Path | None:
    stem = image.stem.casefold()
    found = by_stem[stem + MASK_ENDING] or [file for file in by_stem[stem] if not file.samefile(image)]
    if len(found) > 1 and len(found := [file for file in found if file.parent.name == image.parent.name] or found) > 1:
        raise UserError(f"{image} has several masks: {name_some([str(file) for file in found])}.")
    return found[0] if found else None


def _read(file: Path, mask_file: Path, hole: Colour) -> tuple[np.ndarray, np.ndarray]:
    image, holes = read_image(str(file)), read_mask(mask_file, hole)
    (height, width), (mask_height, mask_width) = image.shape[:2], holes.shape
    if not math.isclose(width / height, mask_width / mask_height, rel_tol=ASPECT_TOLERANCE):
        raise UserError(f"it is {width}×{height}, but {mask_file} has other proportions: {mask_width}×{mask_height}")
    return image, resize_mask(holes, (height, width))


def _write_new(pixels: np.ndarray, folder: Path, stem: str) -> Path:
    """Writes `stem_N.png` with the first free number N."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path = next(path for number in count(1) if not (path := folder / f"{stem}_{number}.png").exists())
        with path.open("xb") as file:
            Image.fromarray(pixels).save(file, "PNG", compress_level=3)
    except OSError as error:
        raise UserError(f"--output: cannot write to {folder}: {error.strerror or error}.") from None
    return path

"""Image files and folders that a user names for prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dstrain.data.images.base import ImageSet
from dstrain.data.images.decode import IMAGE_SUFFIXES, read_image
from dstrain.data.listing import files_below
from dstrain.errors import UserError

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def image_files(paths: Sequence[str]) -> list[Path]:
    """Returns the files in `paths`, with each folder replaced by the images below it."""
    files = []
    for path in (Path(path).expanduser() for path in paths):
        below = files_below(path, IMAGE_SUFFIXES)
        if path.is_dir() and not below:
            raise UserError(f"{path} holds no images. Known: {' '.join(IMAGE_SUFFIXES)}")
        files += below or [path]
    return files


@dataclass(kw_only=True, eq=False)
class ImageFiles(ImageSet):
    files: Sequence[Path]
    grey: bool = False

    def __post_init__(self) -> None:
        self.set_up(np.zeros(len(self.files), np.int32), [])

    def name(self, index: int) -> str:
        return str(self.files[index])

    def decode(self, index: int) -> np.ndarray:
        image = read_image(self.name(index))
        return (image @ _LUMA).round().astype(np.uint8)[..., None] if self.grey else image

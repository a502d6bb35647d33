"""Small sets that are held in memory: scikit-learn's digits and Fashion-MNIST."""

import gzip
import math
import zlib
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from dstrain.data.hashing import digest
from dstrain.data.images.base import ImageSet
from dstrain.errors import UserError

DIGITS_HELD_OUT_EVERY = 5
FASHION_ROOT = Path("/usr/share/datasets/fashion-mnist")
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
MAX_IDX_BYTES = 2**31


@dataclass(kw_only=True, eq=False)
class GreyArrays(ImageSet):
    """Base class of grey images of one size that are held in one array."""

    in_memory = True

    def hold(self, images: np.ndarray, labels: np.ndarray, classes: tuple[str, ...], mean: float, std: float) -> None:
        self._images = np.ascontiguousarray(images[..., None])
        self.set_up(labels, classes, {"input_size": (1, *images.shape[1:]), "mean": (mean,), "std": (std,)})

    def decode(self, index: int) -> np.ndarray:
        return self._images[index]

    def content_hash(self) -> str:
        return digest(self._images)


@dataclass(kw_only=True, eq=False)
class Digits(GreyArrays):
    """scikit-learn's 1,797 handwritten digits of 8×8 pixels. It also takes the arguments of `ImageSet`.

    Args:
        split: "val" is every fifth image, and "train" is the rest.
    """

    split: Literal["train", "val"] = "train"

    def __post_init__(self) -> None:
        # Read from scikit-learn's folder, because importing it takes longer than a whole epoch.
        spec = find_spec("sklearn")
        if spec is None or spec.origin is None:
            raise UserError("The digits come with scikit-learn: pip install scikit-learn")
        table = np.loadtxt(Path(spec.origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
        held_out = np.arange(len(table)) % DIGITS_HELD_OUT_EVERY == 0
        table = table[held_out == (self.split == "val")]
        images = (table[:, :-1] * 255 / 16).round().astype(np.uint8).reshape(-1, 8, 8)
        self.hold(images, table[:, -1].astype(np.int64), tuple("0123456789"), mean=0.305, std=0.376)


@dataclass(kw_only=True, eq=False)
class FashionMnist(GreyArrays):
    """Fashion-MNIST. It also takes the arguments of `ImageSet`."""

    root: Path = FASHION_ROOT
    """The folder of the IDX files, which may be compressed."""
    split: Literal["train", "val", "test"] = "train"
    """"val" and "test" both mean the 10,000 test images."""
    count: PositiveInt | None = None
    """Keeps only this many images, from the start."""

    def __post_init__(self) -> None:
        prefix = "train" if self.split == "train" else "t10k"
        image_file, label_file = self._find(f"{prefix}-images-idx3-ubyte"), self._find(f"{prefix}-labels-idx1-ubyte")
        images, labels = read_idx(image_file, dimensions=3), read_idx(label_file, dimensions=1)
        if len(images) != len(labels):
            raise UserError(f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels.")
        if labels.max() >= len(FASHION_CLASSES):
            raise UserError(f"{label_file} has the label {labels.max()}; Fashion-MNIST's labels are 0 to 9.")
        self.hold(images[: self.count], labels[: self.count].astype(np.int64), FASHION_CLASSES, mean=0.286, std=0.353)

    def _find(self, name: str) -> Path:
        # Some archive tools unpack it with a dot in place of the second hyphen.
        for spelling in (name, f"{name}.gz", name.replace("-idx", ".idx")):
            if (file := Path(self.root).expanduser() / spelling).is_file():
                return file
        raise UserError(
            f"{self.root} has no file {name} or {name}.gz. "
            "Set 'root' to the folder of the IDX files, or run: apt-get install dataset-fashion-mnist"
        )


def read_idx(file: Path, dimensions: int) -> np.ndarray:
    try:
        with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as stream:
            header = stream.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
                raise UserError(f"{file} is not an IDX file of bytes in {dimensions} dimensions.")
            shape = np.frombuffer(header, ">u4", offset=4).tolist()
            count = math.prod(shape)
            if not 0 < count <= MAX_IDX_BYTES:
                raise UserError(f"{file} declares {count:,} bytes; 1 to {MAX_IDX_BYTES:,} can be read.")
            data = stream.read(count + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{file} cannot be read: {error}") from error
    if len(data) != count:
        raise UserError(f"{file} is {'shorter' if len(data) < count else 'longer'} than its shape {shape} requires.")
    return np.frombuffer(data, np.uint8).reshape(shape)

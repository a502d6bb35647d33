"""ModelNet40's three layouts, and the shapes that belong to each of OMNet's splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from dstrain.data.clouds.files import read_text, reading
from dstrain.data.listing import files_below
from dstrain.errors import UserError, needing_extra, suggest

Split = Literal["train", "val", "test"]

# The halves of the alphabet, without the eight categories whose symmetry leaves a rotation open.
SEEN = (
    "airplane", "bathtub", "bed", "bench", "bookshelf", "car", "chair", "curtain", "desk", "door", "dresser",
    "glass_box", "guitar", "keyboard",
)  # fmt: skip
UNSEEN = (
    "laptop", "mantel", "monitor", "night_stand", "person", "piano", "plant", "radio", "range_hood", "sink", "sofa",
    "stairs", "stool", "table", "toilet", "tv_stand", "wardrobe", "xbox",
)  # fmt: skip
ORIGINAL_SPLITS = {"train": "train", "val": "test", "test": "test"}
NAMES_FILE = "shape_names.txt"


@dataclass(frozen=True)
class Selection:
    """Finds the shapes of one split and some categories, in any of the three layouts."""

    root: Path
    split: Split
    categories: Literal["published", "all"] | list[str]

    def from_archives(self, archives: list[Path]) -> tuple[list[str], np.ndarray]:
        """Returns the names and clouds of the selected shapes in h5 files that have `data` and `label`."""
        with needing_extra("meshes"):
            import h5py
        splits = {file: self._split_of(file) for file in archives}
        if any(splits.values()):
            archives = [file for file in archives if splits[file] == ORIGINAL_SPLITS[self.split]]
        elif self.split != "train":
            raise UserError(
                f"No h5 file in {self.root} has either 'train' or 'test' in its name or its folder's, so the split "
                f"'{self.split}' would be the training shapes. Put the held-out ones in a file such as test0.h5."
            )
        names, clouds = [], []
        for file in archives:
            wanted, known = self._labels(file.parent), self._names(file.parent)
            with reading(file), h5py.File(file, "r") as archive:
                data, labels = archive["data"], archive["label"][:].ravel()
                if data.ndim != 3 or data.shape[2] < 3 or len(data) != len(labels):
                    raise UserError(f"'data' should have the shape [{len(labels)}, points, 3], not {list(data.shape)}")
                rows = np.arange(len(labels)) if wanted is None else np.flatnonzero(np.isin(labels, wanted))
                rows = rows[self._half(known)]
                clouds.append(data[:, :, :3][rows].astype(np.float32))
                if clouds[-1].shape[1] != clouds[0].shape[1]:
                    raise UserError(f"its clouds have {data.shape[1]} points, unlike those of {archives[0].name}")
            names += [f"{file}, shape {row}" for row in rows]
        return names, np.concatenate(clouds) if clouds else np.empty(0)

    def from_arrays(self) -> list[Path]:
        """Returns the selected .npy files. Labels come from file names, so the pickled indexes are never opened."""
        folder = self.root / self.split
        files = files_below(folder, (".npy",)) if folder.is_dir() else []
        if not files or (wanted := self._labels(self.root)) is None:
            return files
        return [file for file in files if _label_in_name(file) in wanted]

    def from_meshes(self) -> list[Path]:
        files = files_below(self.root, (".off",))
        files = [file for file in files if file.parent.name == ORIGINAL_SPLITS[self.split]]
        known = sorted({file.parents[1].name for file in files})
        wanted = self._among(known) if files else []
        return [file for file in files if file.parents[1].name in wanted][self._half(known)]

    def _split_of(self, file: Path) -> str | None:
        """Returns "train" or "test" by the file's name, or else by the nearest folder with exactly that name."""
        if len(named := [split for split in ("train", "test") if split in file.name.lower()]) == 1:
            return named[0]
        folders = [self.root.name, *file.relative_to(self.root).parent.parts]
        return next((name.lower() for name in reversed(folders) if name.lower() in ("train", "test")), None)

    def _half(self, names: Sequence[str]) -> slice:
        """Gives val and test every second original test shape each, unless their categories already differ."""
        apart = self.categories == "published" and {*SEEN, *UNSEEN} & set(names)
        return slice(None) if apart or self.split == "train" else slice(self.split == "test", None, 2)

    def _labels(self, folder: Path) -> list[int] | None:
        """Returns the labels of the selected categories, or None for all."""
        names = self._names(folder)
        return None if self.categories == "all" else [names.index(name) for name in self._among(names)]

    def _names(self, folder: Path) -> list[str]:
        if self.categories == "all":
            return []
        if not (file := folder / NAMES_FILE).is_file():
            raise UserError(f"{file} is missing. It names the labels, one a line. Without it, set 'categories: all'.")
        return [name for line in read_text(file).splitlines() if (name := line.strip())]

    def _among(self, names: Sequence[str]) -> Sequence[str]:
        if isinstance(self.categories, list):
            if unknown := [name for name in self.categories if name not in names]:
                raise UserError(f"'categories': {self.root} has no '{unknown[0]}'. {suggest(unknown[0], names)}")
            return self.categories
        if self.categories == "all" or not {*SEEN, *UNSEEN} & set(names):  # other shapes in the same layout
            return names
        return [name for name in names if name in (UNSEEN if self.split == "test" else SEEN)]


def _label_in_name(file: Path) -> int:
    fields = file.stem.split("_")
    if len(fields) < 4 or not fields[3].isdecimal():
        raise UserError(f"{file}: the name's fourth field should be the label, as in shape_12_label_3.npy.")
    return int(fields[3])

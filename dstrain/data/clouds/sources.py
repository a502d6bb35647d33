"""The shapes that pairs are made from: a folder of files, ModelNet40, and synthetic shapes."""

from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.spatial.transform import Rotation

from dstrain.config.schema import Count, Natural, Patterns
from dstrain.data.clouds import modelnet
from dstrain.data.clouds.files import (
    SHAPE_SUFFIXES,
    in_unit_sphere,
    read_points,
    read_samplings,
    require_readers,
)
from dstrain.data.clouds.pairs import PairSet
from dstrain.data.contents import CONTENTS, digest_of_files
from dstrain.data.hashing import digest
from dstrain.data.images.cache import PixelCache, cache_budget
from dstrain.data.listing import files_below
from dstrain.data.sampler import SampleRng
from dstrain.errors import UserError

POOL = 8
"""A cached shape has this many times as many points as an uncropped cloud."""


@dataclass(kw_only=True, eq=False)
class CachedShapes(PairSet):
    """Shapes that are made or parsed once, fitted into the unit sphere, and shared with the workers."""

    _cache = None

    def surface(self, number: int, count: int) -> np.ndarray:
        raise NotImplementedError

    def prepare(self, local_ranks: int) -> None:
        if self._cache is None:
            needed = len(self.names) * POOL * self.whole_points * 3 * np.float32().nbytes
            self._cache = PixelCache(len(self.names), min(needed, cache_budget(local_ranks)))

    def shape(self, number: int) -> np.ndarray:
        if self._cache and (stored := self._cache.get(number)) is not None:
            return stored.view(np.float32)
        shape = np.ascontiguousarray(in_unit_sphere(self.surface(number, POOL * self.whole_points))[None])
        if self._cache:
            self._cache.put(number, shape.view(np.uint8))
        return shape


@dataclass(kw_only=True, eq=False)
class ShapeFiles(CachedShapes):
    root: Path

    def use_files(self, files: list[Path]) -> None:
        require_readers(files)
        self.set_up([str(file) for file in files])

    def surface(self, number: int, count: int) -> np.ndarray:
        return read_points(Path(self.names[number]), count)

    def content_hash(self) -> str:
        listed = [(file.relative_to(self.root).as_posix(), file.stat().st_size) for file in map(Path, self.names)]
        return digest(ascii(listed).encode())

    def fingerprint(self) -> dict[str, str | int]:
        # Shapes that are held in memory are hashed whole.
        return super().fingerprint() | ({} if self.in_memory else {CONTENTS: digest_of_files(self.names)})


@dataclass(kw_only=True, eq=False)
class ShapeFolder(ShapeFiles):
    """Every mesh or point cloud below a folder. It also takes the arguments of `PairSet`.

    Args:
        root: The folder.
        match: Shell-style patterns for the files to use, matched against paths relative to `root`. By default all.
        exclude: Such patterns for files to leave out.
    """

    match: Patterns | None = None
    exclude: Patterns | None = None

    def __post_init__(self) -> None:
        self.root = Path(self.root).expanduser()
        if not (files := files_below(self.root, SHAPE_SUFFIXES)):
            raise UserError(f"{self.root} holds no meshes or clouds. Known: {' '.join(SHAPE_SUFFIXES)}")
        wanted = self._matching(files, "match", self.match) if self.match else set(files)
        if not (wanted := wanted - self._matching(files, "exclude", self.exclude or [])):
            raise UserError(f"'exclude' leaves none of the shapes in {self.root}.")
        self.use_files(sorted(wanted))

    def _matching(self, files: list[Path], key: str, patterns: list[str]) -> set[Path]:
        paths = {file: file.relative_to(self.root).as_posix() for file in files}
        found = {pattern: {file for file, path in paths.items() if fnmatch(path, pattern)} for pattern in patterns}
        if idle := [pattern for pattern, matches in found.items() if not matches]:
            raise UserError(
                f"'{key}': '{idle[0]}' fits no shape in {self.root}, which has paths like {paths[files[0]]}"
            )
        return set().union(*found.values())


@dataclass(kw_only=True, eq=False)
class ModelNet40(ShapeFiles):
    """ModelNet40 as h5 files, .npy files or the original OFF meshes. It also takes the arguments of `PairSet`.

    Args:
        root: The data set's folder.
        split: "train", "val" or "test".
        categories: "published" for OMNet's categories of that split, "all", or a list of names.
    """

    split: modelnet.Split = "train"
    categories: Literal["published", "all"] | list[str] = "published"

    def __post_init__(self) -> None:
        self.root = Path(self.root).expanduser()
        selection = modelnet.Selection(self.root, self.split, self.categories)
        self._clouds: np.ndarray | None = None
        if archives := files_below(self.root, (".h5", ".hdf5")):
            names, self._clouds = selection.from_archives(archives)
            self.in_memory = True
            self.set_up(names)
        else:
            self.use_files(selection.from_arrays() or selection.from_meshes())
        if not self.names:
            raise UserError(
                f"{self.root} holds no shapes of the split '{self.split}'. It should have h5 files, "
                f"{self.split}/*.npy or CATEGORY/{modelnet.ORIGINAL_SPLITS[self.split]}/*.off."
            )

    def shape(self, number: int) -> np.ndarray:
        if self._clouds is not None:
            return self._clouds[number][None]
        file = Path(self.names[number])
        return read_samplings(file) if file.suffix.lower() == ".npy" else super().shape(number)

    def content_hash(self) -> str:
        return super().content_hash() if self._clouds is None else digest(self._clouds)


@dataclass(kw_only=True, eq=False)
class SyntheticShapes(CachedShapes):
    """Random shapes, each made of a few joined boxes and ellipsoids. It also takes the arguments of `PairSet`.

    Args:
        count: The number of shapes.
        seed: Another seed gives other shapes.
    """

    count: Count = 64
    seed: Natural = 0

    in_memory = True

    def __post_init__(self) -> None:
        self.set_up([f"shape {number}" for number in range(self.count)])

    def surface(self, number: int, count: int) -> np.ndarray:
        random = np.random.default_rng(SampleRng("shape", self.seed, number).below(2**64))
        parts, centre = [], np.zeros(3)
        for directions in np.array_split(random.normal(size=(count, 3)), random.integers(3, 6)):
            unit = directions / np.linalg.norm(directions, ord=random.choice([2, np.inf]), axis=1, keepdims=True)
            part = Rotation.from_quat(random.normal(size=4)).apply(
                unit * random.uniform([0.5, 0.1, 0.1], [1, 0.5, 0.3])
            )
            parts.append(part + centre)
            centre = parts[-1][0]
        return np.concatenate(parts)

    def content_hash(self) -> str:
        return digest(f"{self.seed} {self.count}".encode())

"""Reads mesh and point cloud files as arrays of points."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dstrain.data.reading import cause_of
from dstrain.errors import UserError, needing_extra

MESH_SUFFIXES = (".off", ".obj", ".ply", ".stl")
SHAPE_SUFFIXES = (*MESH_SUFFIXES, ".npy", ".xyz")


def require_readers(files: list[Path]) -> None:
    """Raises now, and not in a worker, if `files` include meshes and trimesh is not installed."""
    if any(file.suffix.lower() in MESH_SUFFIXES for file in files):
        with needing_extra("meshes"):
            import trimesh  # noqa: F401


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turns any error into a `UserError` that names `file`, which the parsers' own errors do not."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{file} cannot be read: {cause_of(error)}") from None


def read_points(file: Path, most: int) -> np.ndarray:
    """Returns up to `most` float64 points in the file's units, sampled from a mesh's surface or from a cloud."""
    if (suffix := file.suffix.lower()) not in SHAPE_SUFFIXES:
        raise UserError(f"its name should end in one of {' '.join(SHAPE_SUFFIXES)}")
    if suffix == ".npy":
        points = np.concatenate(read_samplings(file))
    else:
        points = _read_table(file) if suffix == ".xyz" else _read_mesh(file, most)
    points = points[np.isfinite(points).all(axis=1)]  # depth cameras write NaN where they saw nothing
    if len(points) > most:
        points = points[np.random.default_rng(0).choice(len(points), most, replace=False)]
    if len(points) < 3 or (points == points[0]).all():
        raise UserError("it holds fewer than 3 points, or only copies of one")
    return points.astype(np.float64)


def read_samplings(file: Path) -> np.ndarray:
    """Maps a .npy file as an array of shape (samplings, points, 3). Mapping also rules out pickled objects."""
    array = np.lib.format.open_memmap(file, mode="r")
    if array.ndim not in (2, 3) or array.shape[-1] < 3 or array.dtype.kind not in "fiu":
        raise UserError(f"it should hold numbers of shape [points, 3], but has {array.dtype} {list(array.shape)}")
    if array.shape[-2] == 3 < array.shape[-1]:
        raise UserError(f"it has the shape {list(array.shape)}, but each point should be a row")
    return array[..., :3] if array.ndim == 3 else array[None, :, :3]


def in_unit_sphere(points: np.ndarray) -> np.ndarray:
    centred = points - points.mean(axis=0)
    return (centred / np.linalg.norm(centred, axis=1).max()).astype(np.float32)


def read_text(file: Path) -> str:
    return file.read_text("utf-8-sig", errors="replace")


def _read_table(file: Path) -> np.ndarray:
    lines = [data for line in read_text(file).splitlines() if (data := line.partition("#")[0].strip())]
    if not lines:
        return np.empty((0, 3))
    return np.loadtxt(lines, delimiter="," if "," in lines[0] else None, usecols=(0, 1, 2), ndmin=2)


def _read_mesh(file: Path, count: int) -> np.ndarray:
    with needing_extra("meshes"):
        import trimesh
    kind = file.suffix.lower().removeprefix(".")
    content = read_text(file).encode() if kind in ("obj", "off") else file.read_bytes().removeprefix(b"\xef\xbb\xbf")
    # Given bytes in place of a path, it opens none of the materials and textures that the file names.
    loaded = trimesh.load(io.BytesIO(content), kind, process=False, skip_materials=True)
    parts = list(loaded.geometry.values()) if isinstance(loaded, trimesh.Scene) else [loaded]
    if surfaces := [part.triangles for part in parts if len(getattr(part, "faces", ()))]:
        whole = trimesh.Trimesh(**trimesh.triangles.to_kwargs(np.concatenate(surfaces)), process=False)
        if not whole.area > 0:
            raise UserError("its faces have no area, or coordinates that are not finite")
        return trimesh.sample.sample_surface(whole, count, seed=0)[0]
    return np.concatenate([np.empty((0, 3)), *(np.reshape(part.vertices, (-1, 3)) for part in parts)])

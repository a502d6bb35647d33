"""Reading any range of any tensor of a checkpoint, whatever layout wrote it."""

import errno
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.manifest import DamagedError, Piece, checksum, read_manifest
from dstrain.checkpoint.tensor_file import DTYPES, as_bytes

_OPEN_SHARDS = 8


class Checkpoint:
    """Reads a checkpoint. All data is checked against the manifest, and a mismatch raises `DamagedError`."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.shapes = {name: tuple(info.shape) for name, info in self.manifest.tensors.items()}
        self._pieces: dict[str, list[tuple[str, Piece]]] = defaultdict(list)
        for file, shard in self.manifest.shards.items():
            for piece in shard.pieces:
                self._pieces[piece.tensor].append((file, piece))
        self._open = lru_cache(_OPEN_SHARDS)(lambda file: (folder / file).open())

    def dtype(self, name: str) -> torch.dtype:
        return DTYPES[self.manifest.tensors[name].dtype]

    def check_shards(self, rank: int = 0, world_size: int = 1) -> None:
        """Check the sizes and headers of this rank's share of the files."""
        for file, shard in list(self.manifest.shards.items())[rank::world_size]:
            with _reading(file):
                if (size := (self.folder / file).size()) != shard.size:
                    raise DamagedError(f"{file} has {size:,} bytes instead of {shard.size:,}")
                header = self.folder.fs.cat_file((self.folder / file).path, start=0, end=shard.header_size)
            if checksum(header) != shard.header_checksum:
                raise DamagedError(f"the header of {file} does not match its checksum")

    def read_into(self, name: str, start: int, out: torch.Tensor) -> None:
        """Fill the flat tensor `out` with the elements of `name` from `start` on."""
        missing = len(out)
        for file, piece in self._pieces[name]:
            low, high = max(start, piece.start), min(start + len(out), piece.stop)
            if low >= high:
                continue
            target = out[low - start : high - start]
            if (low, high) == (piece.start, piece.stop) and out.is_cpu and out.dtype == self.dtype(name):
                self._read(file, piece, target)
            else:
                whole = self._read(file, piece, torch.empty(piece.stop - piece.start, dtype=self.dtype(name)))
                target.copy_(whole[low - piece.start : high - piece.start])
            missing -= high - low
        if missing:
            raise DamagedError(f"the shards do not cover {name}")

    def _read(self, file: str, piece: Piece, out: torch.Tensor) -> torch.Tensor:
        memory = as_bytes(out)
        with _reading(file):
            handle = self._open(file)
            handle.seek(piece.offset)
            if handle.readinto(memory) != len(memory) or checksum(memory) != piece.checksum:
                raise DamagedError(f"{piece.tensor} in {file} does not match its checksum")
        return out


@contextmanager
def _reading(file: str) -> Iterator[None]:
    """Turns a missing file or a disk error into `DamagedError`. Others, such as an unreachable store, pass through."""
    try:
        yield
    except FileNotFoundError:
        raise DamagedError(f"{file} is missing") from None
    except OSError as error:
        if error.errno == errno.EIO and not error.__cause__:
            raise DamagedError(f"the disk cannot read {file}") from None
        raise

"""A file or folder on a disk or in an object store."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dstrain.config.secrets import hide_in_address
from dstrain.errors import UserError, needing_extra

UNFINISHED = ".partial"

Chunks = Iterable[bytes | memoryview]


class Guard(Protocol):
    """Decides which files may be replaced or removed."""

    def may_change(self, file: "Location") -> bool: ...

    def claim(self, file: "Location") -> None:
        """Called before `file` is written. Raises if it must be left alone."""


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str
    guard: Guard | None = field(default=None, compare=False, repr=False)
    """Protects the user's files in a run's folder. Every location below that folder inherits it."""

    @classmethod
    def parse(cls, address: str | Path) -> Self:
        address = str(address)
        if "://" not in address:
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(address)))
        if address.startswith("s3://"):
            with needing_extra("s3"):
                import s3fs  # noqa: F401
        try:
            # Other ranks and jobs write there too, so no listing may be remembered.
            return cls(*fsspec.url_to_fs(address, use_listings_cache=False))
        except (ImportError, ValueError) as error:
            raise UserError(f"Cannot use {hide_in_address(address)}: {error}") from None

    def __str__(self) -> str:
        return self.path if self.is_local else hide_in_address(self.fs.unstrip_protocol(self.path))

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, f"{self.path.rstrip('/')}/{name}", self.guard)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.fs, self.path.rpartition("/")[0], self.guard)

    def exists(self) -> bool:
        """Whether the path exists. Unlike fsspec's `exists`, this raises if the store cannot be reached."""
        try:
            return bool(self.fs.info(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def is_file(self) -> bool:
        return bool(self.fs.isfile(self.path))

    def size(self) -> int:
        return int(self.fs.size(self.path))

    def children(self) -> list["Location"]:
        try:
            paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)} - {self.path}
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [self / path.rpartition("/")[2] for path in sorted(paths)]

    def open(self) -> Any:
        return self.fs.open(self.path, "rb")

    def read(self) -> bytes:
        return bytes(self.fs.cat_file(self.path))

    def claim(self) -> None:
        """Call this before writing the file by other means than `write` or `replace`."""
        if self.guard:
            self.guard.claim(self)

    def write(self, chunks: Chunks) -> None:
        """Writes a new file and syncs it to disk."""
        self.claim()
        if self.is_local:
            os.makedirs(self.parent.path, exist_ok=True)
        with self.fs.open(self.path, "wb") as file:
            for chunk in chunks:
                file.write(chunk)
            if self.is_local:
                file.flush()
                os.fsync(file.fileno())

    def replace(self, content: bytes | Chunks) -> None:
        """Writes atomically: a reader finds the old content or the new, even if the writer is killed."""
        self.claim()
        if isinstance(content, bytes) and not self.is_local:
            self.fs.pipe_file(self.path, content)
            return
        draft = Location(self.fs, self.parent.path) / f".{self.name}{UNFINISHED}"
        try:
            draft.write([content] if isinstance(content, bytes) else content)
        except Exception:
            with suppress(Exception):
                draft.remove()
            raise
        draft.rename(self)

    def rename(self, target: "Location") -> None:
        if not self.is_local:
            self.fs.mv(self.path, target.path)
            return
        os.replace(self.path, target.path)
        folder = os.open(target.parent.path, os.O_RDONLY)
        with suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(folder)
        os.close(folder)

    def remove(self) -> None:
        """Removes the file or folder, unless it is missing or the guard protects it."""
        if self.guard and not self.guard.may_change(self):
            return
        with suppress(FileNotFoundError):
            self.fs.rm(self.path, recursive=True)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """Yields a local path of the file, downloading a temporary copy if needed. A mapping stays valid afterwards."""
        if self.is_local:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory(prefix="dstrain-") as folder:
            self.fs.get_file(self.path, f"{folder}/{self.name}")
            yield Path(folder, self.name)

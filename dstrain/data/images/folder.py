"""Images in one folder per class."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from dstrain.data.contents import CONTENTS, Place, contents_digest, file_sizes
from dstrain.data.hashing import digest
from dstrain.data.images.base import ImageSet
from dstrain.data.images.decode import IMAGE_SUFFIXES, flatten_alpha, read_with_alpha
from dstrain.data.images.labels import class_name
from dstrain.data.listing import Listing, cached_listing, is_stray
from dstrain.errors import UserError, suggest

SPLIT_NAMES = {"train", "val", "valid", "validation", "test"}


@dataclass(kw_only=True, eq=False)
class ListedImages(ImageSet):
    """Image files named by a listing, relative to a folder."""

    def use_listing(self, folder: Path, listing: Listing) -> None:
        self.folder, self.listing = folder, listing
        self.set_up(listing.labels, listing.classes)

    def name(self, index: int) -> str:
        return os.path.join(self.folder, self.listing.name(index))

    def location(self) -> dict[str, Path]:
        """Returns the params that locate the images. A pack stores them to find its source again."""
        return {"root": self.folder}

    def place(self, index: int) -> Place:
        return self.name(index), 0, None

    def sizes(self) -> np.ndarray:
        folder = os.fsencode(os.path.join(self.folder, ""))
        return file_sizes(name if name.startswith(b"/") else folder + name for name in self.listing.encoded_names())

    def with_alpha(self, index: int) -> np.ndarray:
        return read_with_alpha(*self.place(index))

    def decode(self, index: int) -> np.ndarray:
        return flatten_alpha(self.with_alpha(index))

    def content_hash(self) -> str:
        return digest(self.listing.text)

    @cached_property
    def contents(self) -> str:
        """A hash that changes when an image is replaced by another with the same name."""
        return contents_digest(self.sizes(), self.place)

    def fingerprint(self) -> dict[str, str | int]:
        return super().fingerprint() | {CONTENTS: self.contents}


@dataclass(kw_only=True, eq=False)
class ImageFolder(ListedImages):
    """Images in `root/<class>/**/<image>`. It also takes the arguments of `ImageSet`.

    Args:
        root: A folder with one subfolder per class. Classes are numbered in the order of their names.
    """

    root: Path

    def __post_init__(self) -> None:
        root = existing_folder(self.root)
        self.use_listing(root, cached_listing(("folder", root.resolve()), lambda: _scan(root)))


@dataclass(kw_only=True, eq=False)
class UnlabelledImages(ListedImages):
    """Images without labels. It also takes the arguments of `ImageSet`.

    Args:
        root: A folder. Every image below it is used.
    """

    root: Path

    def __post_init__(self) -> None:
        root = existing_folder(self.root)
        self.use_listing(root, cached_listing(("images", root.resolve()), lambda: _scan_unlabelled(root)))


def _scan_unlabelled(root: Path) -> tuple[Listing, list[str]]:
    visited = [str(root.resolve())]
    images, folders = _entries(str(root))
    images += [image for name in folders for image in _images_below(str(root), name, visited[:1], visited)]
    if not images:
        raise UserError(f"{root} holds no images. Known: {' '.join(IMAGE_SUFFIXES)}")
    return Listing.of(images, np.zeros(len(images), np.int32), []), visited


def existing_folder(path: Path | str) -> Path:
    folder = Path(path).expanduser().absolute()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise UserError(f"{folder} is a file, not a folder.")
    siblings = [entry.name for entry in folder.parent.glob("[!.]*/")] if folder.parent.is_dir() else []
    raise UserError(f"The folder {folder} does not exist. {suggest(folder.name, siblings)}".strip())


def _scan(root: Path) -> tuple[Listing, list[str]]:
    visited = [str(root.resolve())]
    loose, class_folders = _entries(str(root))
    found = {class_name(name): _images_below(str(root), name, visited[:1], visited) for name in class_folders}
    classes = sorted(name for name, images in found.items() if images)
    if not classes:
        hint = "Its images must lie in one folder per class." if loose else f"Known: {' '.join(IMAGE_SUFFIXES)}"
        raise UserError(f"{root} has no class folders with images. {hint}")
    if len(classes) > 1 and {name.lower() for name in classes} <= SPLIT_NAMES and "train" in classes:
        raise UserError(f"{root} holds the splits {', '.join(classes)}, not classes. Did you mean {root / 'train'}?")
    labels = np.repeat(np.arange(len(classes)), [len(found[name]) for name in classes])
    return Listing.of((image for name in classes for image in found[name]), labels, classes), visited


def _images_below(root: str, folder: str, ancestors: list[str], visited: list[str]) -> list[str]:
    path = os.path.join(root, folder)
    if (real := os.path.realpath(path)) in ancestors:
        raise UserError(f"{path} is a link to {real}, which contains it.")
    visited.append(os.path.join(ancestors[0], folder))
    files, folders = _entries(path)
    images = [f"{folder}/{name}" for name in files]
    for name in folders:
        images += _images_below(root, f"{folder}/{name}", [*ancestors, real], visited)
    return images


def _entries(folder: str) -> tuple[list[str], list[str]]:
    """The names of the images and of the folders in `folder`, sorted."""
    images, folders = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_stray(name := entry.name):
                    continue
                # The suffix comes first: telling whether a link leads to a folder costs a system call.
                if name.lower().endswith(IMAGE_SUFFIXES) and not entry.is_dir(follow_symlinks=False):
                    images.append(name)
                elif entry.is_dir():
                    folders.append(name)
    except OSError as error:
        raise UserError(f"{folder} cannot be listed: {error.strerror}.") from error
    return sorted(images), sorted(folders)

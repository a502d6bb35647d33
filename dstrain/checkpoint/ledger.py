"""The list of the files that a run has made in its folder. The run replaces or removes no others."""

import json
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from dstrain.checkpoint.export import WEIGHT_FILES, exported_step
from dstrain.checkpoint.location import Location
from dstrain.checkpoint.saved_config import ENVIRONMENT, INPUTS, SUMMARY
from dstrain.checkpoint.store import CheckpointStore
from dstrain.errors import UserError, name_some

LEDGER = "configs/dstrain_files.json"


class Ledger:
    """Records a run's files in `configs/dstrain_files.json`, and protects all other files in its folder.

    A name is recorded before its file is written, so a kill never leaves one unrecorded. A name that ends in a slash
    stands for a whole folder.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._lock = threading.Lock()  # weights are exported in the background
        try:
            self._names = set(json.loads((folder / LEDGER).read()))
        except (FileNotFoundError, ValueError):
            self._names = _unlisted_files_of_run(folder)
            if self._names:
                self._save()

    def may_change(self, file: Location) -> bool:
        return self._is_listed(file) or not file.exists()

    def claim(self, file: Location) -> None:
        """List a file that is about to be written. Raises if it exists and the run did not make it."""
        with self._lock:
            if not self.may_change(file):
                raise UserError(
                    f"The run has to write {file}, but there is a file of that name which it did not make. Move that "
                    "away and run again, with --auto_resume to keep what was trained."
                )
            if not self._is_listed(file):
                self._names.add(self._name(file))
                self._save()

    def conflict(self, patterns: Iterable[str]) -> str | None:
        """Returns an error message if shell-style `patterns` match files that the run did not make."""
        found = (file for pattern in patterns for file in _matching_files(self._folder, pattern))
        if not (names := sorted({self._name(file) for file in found if not self._is_listed(file)})):
            return None
        return (
            f"The run would overwrite {name_some(names)} in {self._folder}, which it did not make. "
            f"Move {'them' if names[1:] else 'it'} away, or choose another --name."
        )

    def _name(self, file: Location) -> str:
        return file.path.removeprefix(self._folder.path).lstrip("/")

    def _is_listed(self, file: Location) -> bool:
        name = self._name(file)
        return name in self._names or f"{name.partition('/')[0]}/" in self._names

    def _save(self) -> None:
        (self._folder / LEDGER).replace(json.dumps(sorted(self._names), indent=0).encode())


def _matching_files(folder: Location, pattern: str) -> Iterator[Location]:
    """Yields the files that match `pattern`, and any file that sits where the pattern needs a folder."""
    first, _, rest = pattern.partition("/")
    for child in folder.children():
        if fnmatchcase(child.name, first):
            yield from _matching_files(child, rest) if rest and not child.is_file() else [child]


def _unlisted_files_of_run(folder: Location) -> set[str]:
    """Infers the files of a run that has no ledger, because an earlier version made it or the ledger was removed.

    Until it has finished training, a run has written only its subfolders, its summary and its weights.
    """
    trained = bool(CheckpointStore(folder).steps())
    if not (trained or "dstrain" in _read_json(folder / ENVIRONMENT) or "preprocessing" in _read_json(folder / INPUTS)):
        return set()
    finished = exported_step(folder / "model.safetensors") is not None
    finished |= trained and _read_json(folder / SUMMARY).get("status") == "finished"
    names = set()
    for child in folder.children():
        if not child.is_file():
            names.add(f"{child.name}/")
        elif finished or child.name == SUMMARY or any(fnmatchcase(child.name, name) for name in WEIGHT_FILES):
            names.add(child.name)
    return names


def _read_json(file: Location) -> dict[str, Any]:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return dict(json.loads(file.read()))
    return {}

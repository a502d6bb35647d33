"""The `checkpoint/` folder of a run: listing, committing and removing checkpoints atomically."""

import re
from collections.abc import Collection

from dstrain.checkpoint.location import UNFINISHED, Location
from dstrain.checkpoint.manifest import MANIFEST, Manifest

_OWN_FILE = re.compile(rf"{MANIFEST}|rank\d+-\d+-\w+\.safetensors|\..*")
_DRAFT = re.compile(rf"\.(old_)?step_\d+{UNFINISHED}")


class CheckpointStore:
    """The checkpoints of one run.

    On a disk, a checkpoint is committed by renaming its folder. In an object store, and when a step is saved a second
    time, it is committed by writing the manifest last.
    """

    def __init__(self, run: Location) -> None:
        self.root = run / "checkpoint"
        self.damaged: set[int] = set()

    def folder(self, step: int) -> Location:
        return self.root / f"step_{step}"

    def steps(self) -> list[int]:
        """Returns the steps of the committed checkpoints, newest first."""
        folders = self._folders().items()
        return sorted((step for step, f in folders if f.is_local or (f / MANIFEST).exists()), reverse=True)

    def draft(self, step: int) -> Location:
        """Returns the folder into which a new checkpoint's shards are written."""
        folder = self.folder(step)
        return self.root / f".{folder.name}{UNFINISHED}" if folder.is_local and not folder.exists() else folder

    def commit(self, draft: Location, manifest: Manifest) -> None:
        (draft / MANIFEST).replace(manifest.to_bytes())
        for file in draft.children():
            if _OWN_FILE.fullmatch(file.name) and file.name != MANIFEST and file.name not in manifest.shards:
                file.remove()
        if draft != self.folder(manifest.step):
            draft.rename(self.folder(manifest.step))
        self.damaged.discard(manifest.step)

    def prune(self, newest: int, keep: int, protected: Collection[int | None]) -> None:
        """Remove old checkpoints, except those into which the user has put a file."""
        whole = [step for step in self.steps() if step <= newest and step not in self.damaged]
        for step in whole[keep:]:
            if step not in protected and _holds_only_own_files(self.folder(step)):
                self._remove(self.folder(step))

    def sweep(self) -> None:
        """Remove what an interrupted save or removal left."""
        complete = self.steps()
        unfinished = [folder for step, folder in self._folders().items() if step not in complete]
        drafts = [child for child in self.root.children() if _DRAFT.fullmatch(child.name)]
        for leftover in filter(_holds_only_own_files, unfinished + drafts):
            leftover.remove()

    def _folders(self) -> dict[int, Location]:
        return {int(m[1]): child for child in self.root.children() if (m := re.fullmatch(r"step_(\d+)", child.name))}

    def _remove(self, folder: Location) -> None:
        if folder.is_local:
            folder.rename(folder := self.root / f".old_{folder.name}{UNFINISHED}")
        else:
            (folder / MANIFEST).remove()
        folder.remove()


def _holds_only_own_files(folder: Location) -> bool:
    """Whether the user has put no file into `folder`. Hidden files are drafts or system files, and are ignored."""
    return all(_OWN_FILE.fullmatch(file.name) for file in folder.children())


def checkpoints_at(path: Location) -> list[Location]:
    """Returns the checkpoints at `path`, newest first. It may be a checkpoint, its manifest, `checkpoint/` or a run."""
    if path.name == MANIFEST:
        return [path.parent]
    if (path / MANIFEST).is_file():
        return [path]
    store = CheckpointStore(path)
    if not store.steps() and path.name == "checkpoint":
        store = CheckpointStore(path.parent)
    return [store.folder(step) for step in store.steps()]

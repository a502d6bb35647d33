"""Saving in the background. Training waits only while its state is copied into a bounded set of blocks."""

import queue
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.manifest import MANIFEST, Manifest, Piece, Shard, TensorInfo, checksum
from dstrain.checkpoint.store import CheckpointStore
from dstrain.checkpoint.tensor_file import DTYPE_CODES, Entry, as_bytes, header, in_file_order
from dstrain.distributed import ranks
from dstrain.errors import RunError, first_line

BLOCK_BYTES = 256 * 2**20
# A reader that needs part of a piece reads all of it, for the checksum.
PIECE_BYTES = 32 * 2**20
_SMALLEST_BLOCK = 4096
_SAVING = "saving"


@dataclass(frozen=True)
class Slot:
    """The part of a flattened tensor that this rank holds: `values` are its elements from `start` on."""

    name: str
    shape: Sequence[int]
    start: int
    values: torch.Tensor
    replicated: bool = False
    """Every rank holds these same elements, so each writes only a share."""


@dataclass
class _Block:
    """A buffer in host memory that becomes one shard file."""

    memory: torch.Tensor
    used: int = 0
    contents: dict[Entry, tuple[str, int, torch.Tensor]] = field(default_factory=dict)


@dataclass
class _Save:
    """One checkpoint that is being written."""

    step: int
    folder: Location
    token: str
    state: dict[str, Any]
    aliases: dict[str, str]
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    shards: dict[str, Shard] = field(default_factory=dict)
    error: str | None = None


class Saver:
    """Copies each rank's state to host memory, and writes it in a background thread.

    Args:
        store: Where the checkpoints go.
        buffer_bytes: The most host memory to use. With more state than that, `save` waits for writes.
        pin: Whether that memory is pinned, for faster copies from a GPU.
        tick: Called whenever saving makes progress.
    """

    def __init__(
        self, store: CheckpointStore, buffer_bytes: int, *, pin: bool = False, tick: Callable[[], None]
    ) -> None:
        self.store = store
        self._tick = tick
        self._pin = pin
        self._block_bytes = max(min(BLOCK_BYTES, buffer_bytes // 2), _SMALLEST_BLOCK)
        self._unallocated = max(buffer_bytes // self._block_bytes, 1)
        self._free: queue.LifoQueue[torch.Tensor] = queue.LifoQueue()
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        if ranks.world_size() > 1:
            ranks.host_group(_SAVING)

    def save(
        self,
        step: int,
        slots: Iterable[Slot],
        state: dict[str, Any],
        aliases: dict[str, str],
        *,
        before_commit: Callable[[], None] = lambda: None,
        after_commit: Callable[[], None] = lambda: None,
    ) -> None:
        """Starts a save, and returns once the slots are copied. All ranks call it. The callbacks run on rank 0."""
        self.finish()
        # Shards carry a token, so that those of a second save of this step cannot replace the first's.
        draft, token = ranks.from_first((self.store.draft(step).name, uuid.uuid4().hex[:8]))
        save = _Save(step, self.store.root / draft, token, state, aliases)
        for block in self._fill_blocks(save, slots):
            self._writer.submit(self._write, save, block)
        self._pending = self._writer.submit(self._commit, save, before_commit, after_commit)

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._pending and self._pending.done():
            self.finish()

    def finish(self) -> None:
        """Waits for the save in progress, and raises if it failed."""
        if self._pending:
            self._pending.result()
            self._pending = None

    def wait_for_save(self, seconds: float) -> None:
        """Waits up to `seconds` for the save in progress. It never raises."""
        wait([pending] if (pending := self._pending) else [], seconds)

    def close(self) -> None:
        self._writer.shutdown(wait=False)

    def _fill_blocks(self, save: _Save, slots: Iterable[Slot]) -> Iterator[_Block]:
        block = self._take_block()
        for slot in slots:
            dtype = slot.values.dtype
            save.tensors[slot.name] = TensorInfo(shape=list(slot.shape), dtype=DTYPE_CODES[dtype])
            for start, values in _own_pieces(slot, min(PIECE_BYTES, self._block_bytes) // dtype.itemsize):
                if block.used + values.nbytes > len(block.memory):
                    yield block
                    block = self._take_block()
                copy = block.memory[block.used : block.used + values.nbytes].view(dtype).copy_(values)
                block.contents[Entry(f"{slot.name}@{start}", dtype, (len(values),))] = (slot.name, start, copy)
                block.used += values.nbytes + -values.nbytes % 64
        yield block

    def _take_block(self) -> _Block:
        self._tick()
        if self._free.empty() and self._unallocated:
            self._unallocated -= 1
            return _Block(torch.empty(self._block_bytes, dtype=torch.uint8, pin_memory=self._pin))
        return _Block(self._free.get())

    def _write(self, save: _Save, block: _Block) -> None:
        try:
            if not save.error:
                name = f"rank{ranks.rank()}-{len(save.shards)}-{save.token}.safetensors"
                save.shards[name] = _write_shard(save.folder / name, block)
        except Exception as error:
            save.error = f"rank {ranks.rank()}: {first_line(error)}"
        finally:
            self._tick()
            self._free.put(block.memory)

    def _commit(self, save: _Save, before_commit: Callable[[], None], after_commit: Callable[[], None]) -> None:
        reports = ranks.gather_on_first((save.error, save.tensors, save.shards), _SAVING)
        problem = next((error for error, _, _ in reports if error), None)
        failure = None
        if ranks.rank() == 0:
            tensors = {name: info for _, infos, _ in reports for name, info in infos.items()}
            shards = {name: shard for _, _, files in reports for name, shard in files.items()}
            manifest = Manifest(step=save.step, state=save.state, aliases=save.aliases, tensors=tensors, shards=shards)
            if problem := problem or _attempt(before_commit, lambda: self.store.commit(save.folder, manifest)):
                failure = f"Saving {self.store.folder(save.step)} failed ({problem}). Earlier checkpoints are intact."
                with suppress(Exception):
                    if not (save.folder / MANIFEST).exists():
                        save.folder.remove()
            elif problem := _attempt(after_commit):
                failure = f"{self.store.folder(save.step)} is saved, but writing the weights failed ({problem})."
        if failure := ranks.from_first(failure, _SAVING):
            raise RunError(failure)


def _own_pieces(slot: Slot, longest: int) -> Iterator[tuple[int, torch.Tensor]]:
    low, high = 0, len(slot.values)
    if slot.replicated:
        share = max(-(-high // ranks.world_size()), 2**16)  # small tensors stay in one piece
        low, high = ranks.rank() * share, min((ranks.rank() + 1) * share, high)
    for begin in range(low, high, longest):
        yield slot.start + begin, slot.values[begin : min(begin + longest, high)]


def _write_shard(file: Location, block: _Block) -> Shard:
    entries = in_file_order(block.contents)
    head = header(entries, {})
    chunks: list[bytes | memoryview] = [head]
    pieces, offset = [], len(head)
    for entry in entries:
        name, start, values = block.contents[entry]
        chunks.append(as_bytes(values))
        pieces.append(Piece(name, start, start + len(values), offset, checksum(chunks[-1])))
        offset += entry.size
    file.write(chunks)
    return Shard(size=offset, header_size=len(head), header_checksum=checksum(head), pieces=pieces)


def _attempt(*actions: Callable[[], None]) -> str | None:
    """Runs the actions in order, and returns the message of the first error, if any."""
    try:
        for action in actions:
            action()
    except Exception as error:
        return first_line(error)
    return None

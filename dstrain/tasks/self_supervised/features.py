"""Computes the features of a whole data set, and writes them to files."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.tensor_file import Entry, as_bytes, header, in_file_order
from dstrain.data.images.views import Views, ViewsBatch
from dstrain.distributed import ranks
from dstrain.distributed.gather import own_run, scatter_to_all
from dstrain.errors import UserError
from dstrain.tasks.services import Services

_PIECE_ROWS = 4096

log = logging.getLogger(__name__)


class Features(NamedTuple):
    """The features, labels and indices of this rank's readable samples."""

    features: Tensor
    labels: Tensor
    indices: Tensor

    def of_all_ranks(self) -> "Features":
        if ranks.world_size() == 1:
            return self
        first, total = own_run(len(self.indices))
        rows = torch.arange(len(self.indices), device=self.indices.device) + first
        return Features(*(scatter_to_all(own.new_empty(total, *own.shape[1:]), rows, own) for own in self))


def sweep_features(
    solver: Services, encode: Callable[[Tensor], Tensor], views: Any, width: int, device: torch.device | None = None
) -> Features:
    """Returns `encode` of this rank's share of `views`, computed in evaluation mode."""

    def work(batch: ViewsBatch) -> Features:
        return Features(encode(batch.images), batch.labels, batch.indices)

    room, filled = math.ceil(len(views) / solver.dims.data_size), 0
    numbers = torch.empty(2, room, dtype=torch.int64, device=device or solver.device)
    table = Features(numbers.new_empty(room, width, dtype=torch.float32), numbers[0], numbers[1])
    with solver.bar("Features") as show:
        for found in solver.sweep(work, views):
            for column, values in zip(table, found, strict=True):
                column[filled : filled + len(values)] = values
            show(filled := filled + len(found.indices), room)
    if lost := len(views) - own_run(filled)[1]:
        if lost == len(views):
            raise UserError(f"dataloader: no sample can be read. The first is {views.name(0)}.")
        share = solver.config.dataloader.max_unreadable_share
        if lost > share * len(views):
            raise UserError(
                f"dataloader: {lost} of {len(views)} samples are unreadable, more than max_unreadable_share ({share})."
            )
        log.warning(f"{lost} of {len(views)} samples are unreadable, and have no features.")
    return Features(*(column[:filled] for column in table))


def extract(task: Any) -> None:
    """The phase that writes `features/<split>.safetensors`, with a list of the rows' names beside it."""
    solver, folder = task.solver, task.solver.output / "features"
    sets = {split: given for split, given in [("train", solver.train_set), ("val", solver.val_set)] if given}
    files = {split: folder / f"{split}.safetensors" for split in sets}
    if taken := ranks.from_first([str(file) for file in files.values() if file.exists()]):
        raise UserError(f"{taken[0]} exists already. Move it away, or choose another --name and give --load_path.")
    for split, given in sets.items():
        views = Views.plain(given)
        found = sweep_features(solver, task.features, views, task.width, torch.device("cpu"))
        indices = [index for own in ranks.gather_on_first(found.indices.tolist()) for index in own]
        if ranks.rank() == 0:
            names = "".join(f"{views.name(index)}\n" for index in indices)
            (folder / f"{split}.txt").replace(names.encode(errors="surrogateescape"))
        _write(files[split], found, solver.tick)
        log.info(f"Wrote {len(indices):,} × {task.width} features to {files[split]}")


def _write(file: Location, own: Features, tick: Callable[[], None]) -> None:
    """Writes all ranks' features to one file. They go to rank 0 in chunks, so that no rank holds them all."""
    counts, columns = ranks.gather_objects(len(own.indices)), own._asdict()
    entries = in_file_order(Entry(name, c.dtype, (sum(counts), *c.shape[1:])) for name, c in columns.items())

    def contents() -> Iterator[bytes | memoryview]:
        yield header(entries, {})
        for column in (columns[entry.name] for entry in entries):
            for source, count in enumerate(counts):
                for start in range(0, count, _PIECE_ROWS):
                    tick()
                    room = column.new_empty(min(_PIECE_ROWS, count - start), *column.shape[1:])
                    piece = column[start : start + _PIECE_ROWS] if source == ranks.rank() else room
                    yield as_bytes(ranks.broadcast(piece, source).flatten())

    if ranks.rank() == 0:
        file.replace(contents())
    else:
        deque(contents(), maxlen=0)

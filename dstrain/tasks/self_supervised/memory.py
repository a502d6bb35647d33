"""Queues and banks of unit vectors. Every rank holds a full copy, and makes the same changes to it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dstrain.distributed.gather import gather
from dstrain.tasks.base import Step
from dstrain.tasks.self_supervised.losses import unit


def random_rows(count: int, dimensions: int) -> Tensor:
    rows = torch.randn(count, dimensions)
    return rows.div_(rows.norm(dim=1, keepdim=True))


def generators(seeds: list[int], device: torch.device) -> Iterator[torch.Generator]:
    """Yields a generator for each sample, so that its random numbers do not depend on the rest of its batch."""
    generator = torch.Generator(device)
    return (generator.manual_seed(seed) for seed in seeds)


def blended(rows: Tensor, features: Tensor, momentum: float) -> Tensor:
    """Returns the bank's `rows` moved towards the new features, at unit length."""
    return unit(unit(features.detach()).lerp(rows, momentum))


def note(step: Step, *columns: Tensor) -> None:
    """Keeps a micro-batch's results for `after_update`, which a skipped update does not reach."""
    step.kept.setdefault("notes", []).append(columns)


def notes_of_all_ranks(step: Step) -> list[Tensor]:
    """Returns each column that `note` kept, for the whole global batch in order."""
    return [gather(torch.cat(column)) for column in zip(*step.kept["notes"], strict=True)]


def write_rows(table: Tensor, indices: Tensor, values: Tensor) -> None:
    """Sets `table[indices]`. Of a repeated index the first value is taken, which plain indexing leaves to chance."""
    first = (indices[:, None] == indices).byte().argmax(1)
    table[indices] = values[first]

"""Queues and banks of unit vectors, which every rank holds whole and changes alike."""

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
    """A generator for each sample in turn, so that its draws do not depend on the others in its batch."""
    generator = torch.Generator(device)
    return (generator.manual_seed(seed) for seed in seeds)


def blended(rows: Tensor, features: Tensor, momentum: float) -> Tensor:
    return unit(unit(features.detach()).lerp(rows, momentum))


def note(step: Step, *columns: Tensor) -> None:
    """Keep a micro-batch's results until the update is known to be good."""
    step.kept.setdefault("notes", []).append(columns)


def notes_of_all_ranks(step: Step) -> list[Tensor]:
    """Each noted column for the whole global batch, in the order of positions."""
    return [gather(torch.cat(column)) for column in zip(*step.kept["notes"], strict=True)]


def write_rows(table: Tensor, indices: Tensor, values: Tensor) -> None:
    """Of a sample that a batch holds twice, the first counts. Plain indexing would leave that to chance."""
    first = (indices[:, None] == indices).byte().argmax(1)
    table[indices] = values[first]

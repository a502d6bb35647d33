"""How the ranks of a job divide the work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from dstrain.distributed import ranks

T = TypeVar("T")


@dataclass(frozen=True)
class ParallelDims:
    """Code that divides a batch, or averages over one, takes its numbers from here.

    Every rank is a data-parallel rank: it computes the whole model on its own part of the batch.
    """

    data_size: int = 1
    """The number of parts into which a global batch is divided."""
    data_rank: int = 0
    """The part that this rank gets."""

    @classmethod
    def of_job(cls) -> "ParallelDims":
        return cls(ranks.world_size(), ranks.rank())

    def own_share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's consecutive part of `items`."""
        start = self.data_rank * len(items) // self.data_size
        stop = (self.data_rank + 1) * len(items) // self.data_size
        return items[start:stop]

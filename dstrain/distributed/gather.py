"""Collectives that combine the rows of all ranks."""

import torch.distributed as dist
from torch import Tensor

from dstrain.distributed import ranks


def gather(tensor: Tensor) -> Tensor:
    """Concatenates all ranks' tensors along the first dimension, without a gradient. Their shapes must be equal."""
    tensor = tensor.detach()
    if ranks.world_size() == 1:
        return tensor
    joined = tensor.new_empty(ranks.world_size(), *tensor.shape)
    dist.all_gather(list(joined), tensor.contiguous(), group=ranks.group_for(tensor))
    return joined.flatten(0, 1)


def scatter_to_all(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Fills `table` on all ranks with each rank's `values` at its `rows`, and with zeros elsewhere.

    No two ranks may give the same row.
    """
    table.zero_()[rows] = values
    return ranks.all_sum(table)


def own_run(count: int) -> tuple[int, int]:
    """Given this rank's number of rows, returns the index of its first row among all ranks' rows, and their total."""
    counts = ranks.gather_objects(count)
    return sum(counts[: ranks.rank()]), sum(counts)

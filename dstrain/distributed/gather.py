"""Joining the tensors of all ranks."""

import torch.distributed as dist
from torch import Tensor

from dstrain.distributed import ranks


def gather(tensor: Tensor) -> Tensor:
    """All ranks' tensors of one shape, joined along the first dimension, without a gradient."""
    tensor = tensor.detach()
    if ranks.world_size() == 1:
        return tensor
    joined = tensor.new_empty(ranks.world_size(), *tensor.shape)
    dist.all_gather(list(joined), tensor.contiguous(), group=ranks.group_for(tensor))
    return joined.flatten(0, 1)


def scatter_to_all(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Overwrite `table` with every rank's `values` at its `rows`, which no other rank has, and zeros elsewhere."""
    table.zero_()[rows] = values
    return ranks.all_sum(table)


def own_run(count: int) -> tuple[int, int]:
    """Where this rank's `count` rows begin among those of all ranks, and how many there are in all."""
    counts = ranks.gather_objects(count)
    return sum(counts[: ranks.rank()]), sum(counts)

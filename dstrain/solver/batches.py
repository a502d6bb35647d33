"""How a run is cut into global batches, and those into micro-batches."""

import math

from dstrain.config.schema import Config, Dataloader
from dstrain.data.loader import BatchLayout
from dstrain.errors import UserError
from dstrain.ops import ranks

_EVALUATION_BATCH = 32


def batch_layout(config: Dataloader, sample_group: int = 1, world_size: int | None = None) -> BatchLayout:
    """With `micro_batch_size: auto`, the largest micro-batch."""
    total, world_size = config.global_batch_size, world_size or ranks.world_size()
    if not total:
        raise UserError("dataloader.global_batch_size: is required.")
    micro = max(total // world_size, 1) if config.micro_batch_size == "auto" else config.micro_batch_size
    if total % (micro * world_size):
        unit = world_size * (1 if config.micro_batch_size == "auto" else micro)
        what = f"{world_size} rank{'s' * (world_size > 1)}"
        what += "" if config.micro_batch_size == "auto" else f" into a dataloader.micro_batch_size of {micro}"
        near = " or ".join(str(size) for size in (total // unit * unit, (total // unit + 1) * unit) if size)
        raise UserError(f"dataloader.global_batch_size is {total}, which cannot be divided among {what}. Try {near}.")
    if micro % sample_group:
        raise UserError(
            f"dataloader.micro_batch_size is {micro}, but this task takes its samples in groups of {sample_group}."
        )
    return BatchLayout(ranks.rank(), world_size, total, micro)


def run_length(config: Config, samples: int) -> tuple[int, int]:
    """The updates of an epoch, and of the whole run."""
    epoch, left_over = divmod(samples, config.dataloader.global_batch_size or 1)
    if config.solver.max_epochs == 1 and left_over and not config.dataloader.shuffle:  # or the last never count
        epoch += 1
    return epoch, config.solver.max_iterations or (config.solver.max_epochs or 0) * epoch


def evaluation_batch(config: Dataloader) -> int:
    if config.eval_batch_size or config.micro_batch_size != "auto":
        return config.eval_batch_size or int(config.micro_batch_size)
    return math.ceil(config.global_batch_size / ranks.world_size()) if config.global_batch_size else _EVALUATION_BATCH

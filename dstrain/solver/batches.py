"""How a run is cut into global batches, and those into micro-batches."""

import math

from dstrain.config.schema import Config, Dataloader
from dstrain.distributed.parallel_dims import ParallelDims
from dstrain.errors import UserError
from dstrain.optim.optimizers import parts_of
from dstrain.optim.schedulers import scheduler_target

_EVALUATION_BATCH = 32


def require_trainable(config: Config, dims: ParallelDims) -> None:
    """Checks what can be checked before anything is built or written."""
    solver, loader = config.solver, config.dataloader
    if not loader.train:
        raise UserError("dataloader.train: is required.")
    if not (solver.max_epochs or solver.max_iterations):
        raise UserError("solver: give max_epochs or max_iterations.")
    if solver.early_stopping and not loader.val:
        raise UserError("solver.early_stopping: needs a dataloader.val to judge by.")
    if (solver.best_metric or "").startswith("ema_") and not solver.ema:
        raise UserError(f"solver.best_metric: {solver.best_metric} needs solver.ema.")
    largest_micro_batch(loader, dims)
    for part in parts_of(solver).values():
        scheduler_target(part.key, part.settings)


def largest_micro_batch(config: Dataloader, dims: ParallelDims, sample_group: int = 1) -> int:
    """The micro-batch that the config gives, or with `auto` a rank's whole share."""
    total, count = config.global_batch_size, dims.data_size
    if not total:
        raise UserError("dataloader.global_batch_size: is required.")
    micro = max(total // count, 1) if config.micro_batch_size == "auto" else config.micro_batch_size
    if total % (micro * count):
        unit = count * (1 if config.micro_batch_size == "auto" else micro)
        what = f"{count} rank{'s' * (count > 1)}"
        what += "" if config.micro_batch_size == "auto" else f" into a dataloader.micro_batch_size of {micro}"
        near = " or ".join(str(size) for size in (total // unit * unit, (total // unit + 1) * unit) if size)
        raise UserError(f"dataloader.global_batch_size is {total}, which cannot be divided among {what}. Try {near}.")
    if micro % sample_group:
        raise UserError(
            f"dataloader.micro_batch_size is {micro}, but this task takes its samples in groups of {sample_group}."
        )
    return micro


def run_length(config: Config, samples: int) -> tuple[int, int]:
    """The updates of an epoch, and of the whole run."""
    epoch, left_over = divmod(samples, config.dataloader.global_batch_size or 1)
    if config.solver.max_epochs == 1 and left_over and not config.dataloader.shuffle:  # or the last never count
        epoch += 1
    return epoch, config.solver.max_iterations or (config.solver.max_epochs or 0) * epoch


def for_inference(config: Config, dims: ParallelDims) -> Config:
    """The config with a batch that any number of ranks can evaluate, and without what only training needs."""
    loader = config.dataloader
    share = math.ceil(loader.global_batch_size / dims.data_size) if loader.global_batch_size else _EVALUATION_BATCH
    batch = loader.eval_batch_size or (share if loader.micro_batch_size == "auto" else loader.micro_batch_size)
    batch += batch % 2  # a task may take its samples in pairs
    batches = {"dataloader.global_batch_size": batch * dims.data_size, "dataloader.micro_batch_size": "auto"}
    return config.changed(batches | {"solver.ema": None, "solver.activation_checkpointing": "none"})

"""The loaders of a run. They fork their workers, so they are made before the engine's large tensors exist."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from dstrain.config.schema import Config
from dstrain.data.loader import BatchLayout, EvalLoader, TrainLoader, Update
from dstrain.ops import ranks
from dstrain.solver.batches import run_length


def _common(config: Config, device: torch.device) -> dict[str, Any]:
    workers = config.dataloader.num_workers
    return {"seed": config.seed, "device": device, "num_workers": workers, "local_ranks": ranks.local_ranks()}


def validation_loader(
    config: Config, dataset: Any, device: torch.device, batches: BatchLayout, size: int | None = None
) -> EvalLoader:
    size = size or config.dataloader.eval_batch_size or batches.micro_batch_size
    return EvalLoader(
        dataset, rank=ranks.rank(), world_size=ranks.world_size(), batch_size=size, **_common(config, device)
    )


class Loaders:
    def __init__(
        self, config: Config, train_set: Any, val_set: Any, batches: BatchLayout, device: torch.device
    ) -> None:
        solver, self._sizes = config.solver, config.dataloader.progressive_sizes
        self.steps_per_epoch, self.total_steps = run_length(config, len(train_set))
        self.image_size: Callable[[int], int] | None = self._size_at if self._sizes else None
        common: dict[str, Any] = _common(config, device) | {"shuffle": config.dataloader.shuffle}
        common["steps_per_epoch"] = self.steps_per_epoch
        self.train = TrainLoader(train_set, batches, image_size=self.image_size, **common)
        self.val = None if val_set is None else validation_loader(config, val_set, device, batches)
        self._calibration_updates = math.ceil((solver.precise_bn_samples or 0) / batches.global_batch_size)
        self.calibration = TrainLoader(train_set, batches, **common) if self._calibration_updates else None
        self._stream: Iterator[Update] | None = None

    def rest_of_epoch(self, step: int, order: np.ndarray | None) -> Iterator[Update]:
        """The updates from `step` on. Unless the task gives the order, workers read on into the next epoch."""
        stop = min((step // self.steps_per_epoch + 1) * self.steps_per_epoch, self.total_steps)
        if order is not None:
            self._stream = None
            return self.train.updates(step, stop, order)
        self._stream = self._stream or self.train.updates(step, self.total_steps)
        return islice(self._stream, stop - step)

    def calibration_batches(self, step: int) -> Iterator[Any]:
        """Training batches at the full image size, for precise BatchNorm statistics."""
        for update in self.calibration.updates(step, step + self._calibration_updates) if self.calibration else []:
            yield from update.micro_batches

    def close(self) -> None:
        for loader in (self.train, self.val, self.calibration):
            if loader is not None:
                loader.close()

    def _size_at(self, step: int) -> int:
        return self._sizes[min(step * len(self._sizes) // self.total_steps, len(self._sizes) - 1)]

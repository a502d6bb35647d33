"""The loaders of a run. They fork their workers, so they are made before the engine's large tensors exist."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.profiler import record_function

from dstrain.config.schema import Config
from dstrain.config.sizes import in_units
from dstrain.data.images.resident import ResidentImages, ResidentReader
from dstrain.data.images.views import BuiltInImages
from dstrain.data.loader import BatchLayout, EvalLoader, MakeReader, TrainLoader, Update, auto_workers
from dstrain.data.reading import Reader
from dstrain.data.transfer import concrete
from dstrain.distributed import ranks
from dstrain.errors import UserError
from dstrain.report.folder import RunFolder
from dstrain.solver.batches import run_length
from dstrain.solver.image_loading import gpu_jpeg_share, kept_on_device, record_share, recorded_share
from dstrain.solver.state import TrainState
from dstrain.solver.task_and_data import TaskAndData

# The unreadable share is taken of at least this many samples, so that one early file cannot stop a run.
_LEAST_SAMPLES = 1000

log = logging.getLogger(__name__)


def _common(config: Config, device: torch.device) -> dict[str, Any]:
    workers = config.dataloader.num_workers
    return {"seed": config.seed, "device": device, "num_workers": workers, "local_ranks": ranks.local_ranks()}


def validation_loader(
    config: Config,
    dataset: Any,
    device: torch.device,
    batches: BatchLayout,
    size: int | None = None,
    reader: MakeReader = Reader,
) -> EvalLoader:
    size = size or config.dataloader.eval_batch_size or batches.micro_batch_size
    place: dict[str, Any] = {"data_rank": batches.data_rank, "data_size": batches.data_size}
    return EvalLoader(dataset, batch_size=size, reader=reader, **place, **_common(config, device))


def _resident_reader(config: Config, split: str, kept: BuiltInImages | None, device: torch.device) -> MakeReader:
    """The ordinary reader, unless the set is to be `kept` on the device and proves to fit."""
    if not kept:
        return Reader
    asked = config.dataloader.num_workers
    workers = auto_workers(kept.source, device, ranks.local_ranks()) if asked == "auto" else asked
    if not (resident := ResidentImages.load(kept.images, concrete(device), workers)):
        return Reader
    log.info(f"dataloader.{split} is kept on the GPU, in {in_units(len(resident.flat))}.")
    return partial(ResidentReader, kept, resident)


def _jpeg_reader(dataset: Any, share: float) -> MakeReader:
    from dstrain.data.images.gpu_jpeg import GpuJpegReader

    if not (built_in := BuiltInImages.of(dataset)):  # the set was changed with --accept_changes
        return Reader
    log.info(f"The GPU decodes {share:.0%} of the JPEG files of dataloader.train, and the workers decode the rest.")
    return partial(GpuJpegReader, built_in, share)


class Loaders:
    """`update_seconds` is the plan's time for an update, by which a new run decides where JPEGs are decoded."""

    def __init__(
        self,
        config: Config,
        data: TaskAndData,
        batches: BatchLayout,
        device: torch.device,
        update_seconds: float = 0,
        folder: RunFolder | None = None,
    ) -> None:
        self.batches, self.seconds_waited, self._config, self._folder = batches, 0.0, config, folder
        train_set, val_set, share = data.train_set, data.val_set, 0.0
        if folder and ranks.rank() == 0:
            rate = batches.global_batch_size / batches.data_size / update_seconds if update_seconds else 0
            share = (
                recorded_share(folder.location, device)
                if folder.steps
                else gpu_jpeg_share(config, train_set, device, rate)
            )
        self._jpeg_share = share = ranks.from_first(share)
        train, val = kept_on_device(config, [train_set, val_set], device)
        reader = _jpeg_reader(train_set, share) if share else _resident_reader(config, "train", train, device)
        val_reader = _resident_reader(config, "val", val, device)

        solver, self._sizes = config.solver, config.dataloader.progressive_sizes
        self.steps_per_epoch, self.total_steps = run_length(config, len(train_set))
        unread = len(train_set) - self.total_steps * batches.global_batch_size
        if solver.max_epochs and unread > 0:
            log.info(f"An epoch is whole batches, so this one leaves out {unread} samples, chosen at random.")
        self.image_size: Callable[[int], int] | None = self._size_at if self._sizes else None
        common: dict[str, Any] = _common(config, device) | {"shuffle": config.dataloader.shuffle}
        common |= {"steps_per_epoch": self.steps_per_epoch, "reader": reader}
        self.train = TrainLoader(train_set, batches, image_size=self.image_size, **common)
        self.val = None if val_set is None else validation_loader(config, val_set, device, batches, None, val_reader)
        self._calibration_updates = math.ceil((solver.precise_bn_samples or 0) / batches.global_batch_size)
        self.calibration = TrainLoader(train_set, batches, **common) if self._calibration_updates else None
        self._stream: Iterator[Update] | None = None

    def record(self) -> None:
        """Write into the run's folder what a resume must do in the same way."""
        if self._folder and not self._folder.steps and ranks.rank() == 0:
            record_share(self._folder.location, self._jpeg_share)

    def rest_of_epoch(self, step: int, order: np.ndarray | None) -> Iterator[Update]:
        """The updates from `step` on. Unless the task gives the order, workers read on into the next epoch."""
        stop = min((step // self.steps_per_epoch + 1) * self.steps_per_epoch, self.total_steps)
        if order is not None:
            self._stream = None
            return self._timed(self.train.updates(step, stop, order))
        self._stream = self._stream or self.train.updates(step, self.total_steps)
        return self._timed(islice(self._stream, stop - step))

    def report_unreadable(self, own: list[str], state: TrainState) -> None:
        """Logs the samples that any rank had to replace in this update, and stops the run if there are too many."""
        lines = [line for lines in ranks.gather_objects(own) for line in lines]
        state.unreadable += len(lines)
        for line in lines:
            log.warning(f"Unreadable training sample, replaced at step {state.step}: {line}")
        batch, allowed = self.batches.global_batch_size, self._config.dataloader.max_unreadable_share
        if state.unreadable > allowed * max(state.step * batch, min(self.steps_per_epoch * batch, _LEAST_SAMPLES)):
            raise UserError(
                f"dataloader.train: {state.unreadable} of {state.step * batch} samples were unreadable, more "
                f"than dataloader.max_unreadable_share ({allowed}) allows. The last was {lines[-1]}"
            )

    def calibration_batches(self, step: int) -> Iterator[Any]:
        """Training batches at the full image size, for precise BatchNorm statistics."""
        for update in self.calibration.updates(step, step + self._calibration_updates) if self.calibration else []:
            yield from update.micro_batches

    def close(self) -> None:
        for loader in (self.train, self.val, self.calibration):
            if loader is not None:
                loader.close()

    def _timed(self, updates: Iterator[Update]) -> Iterator[Update]:
        while True:
            began = time.perf_counter()
            with record_function("data"):
                update = next(updates, None)
            if update is None:
                return
            self.seconds_waited += time.perf_counter() - began
            yield update

    def _size_at(self, step: int) -> int:
        return self._sizes[min(step * len(self._sizes) // self.total_steps, len(self._sizes) - 1)]

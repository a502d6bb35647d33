"""What the solver offers to a task, and what `dstrain predict` asks of one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from dstrain.checkpoint.location import Location
from dstrain.config.schema import Config
from dstrain.data.images.base import Preprocessing
from dstrain.data.images.each_file import each_file
from dstrain.distributed.parallel_dims import ParallelDims

T = TypeVar("T")


class Services(Protocol):
    """What the solver offers to a task, as `self.solver`. All ranks must make the same calls in the same order."""

    config: Config
    """The run's resolved config."""
    device: torch.device
    """This rank's device."""
    dims: ParallelDims
    """The parallel layout, with the data-parallel size and rank."""
    seed: int
    sync_bn: bool
    """The value of `solver.sync_bn`."""
    folder: Location
    """The run's folder."""
    output: Location
    """The folder to write to. It is `folder`, except in a phase that trains, which has a subfolder of its own."""
    train_set: Any
    """The training set as the config describes it, before the task's `training_data`."""
    val_set: Any
    """The validation set before the task's `validation_data`, or None."""

    def infer(self, work: Callable[[], T]) -> T:
        """Calls `work` without gradients, in the run's precision. It may call the model on any ZeRO stage."""

    def sweep(self, work: Callable[[Any], T], dataset: Any, batch_size: int | None = None) -> Iterator[T]:
        """Goes through a data set once in evaluation mode, and yields `work(batch)` for each of this rank's batches.

        Each rank reads one contiguous range of the samples, in order. Unreadable samples are left out.

        Args:
            work: Takes a batch that is on the device. It runs as under `infer`.
            dataset: Any map-style data set.
            batch_size: By default that of evaluation.
        """

    def weights(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Yields the module's parameters by name, gathered in full. Each is valid until the next is asked for."""

    def set_weights(self, values: Mapping[nn.Parameter, Tensor], forget: bool = False) -> None:
        """Overwrites parameters, and their fp32 master copies, on any ZeRO stage.

        Args:
            values: The new value of each parameter, in full and the same on all ranks.
            forget: Whether to also clear the optimizer's state, such as momentum, for these parameters.
        """

    def write_run(self, folder: Location, config: Config, model: nn.Module) -> None:
        """Writes `model` and `config` to `folder` as a finished run, for `dstrain predict` and `--load_path`."""

    def tick(self) -> None:
        """Tells the watchdog that long work is progressing. After a signal, raises StopRequestedError on every rank."""

    def bar(self, description: str) -> Any:
        """Returns a context manager that shows a progress bar. It gives a function to call with (done, total)."""


@dataclass(frozen=True)
class Phase:
    """What one value of `--phase` runs. `Phase()` is ordinary training."""

    work: Callable[[Any], object] | None = None
    """Called with the task on all ranks, once the model has the weights of `--load_path` or of the run."""
    needs_weights: bool = True
    """Whether `work` needs trained weights."""
    trains: bool = False
    """Whether to train after `work`, in a subfolder of the run that is named after the phase."""


@dataclass(frozen=True)
class Inputs:
    """Describes the data that a model was built for. It is saved with the run, so predicting needs no data set."""

    classes: list[str] | None = None
    channels: int | None = None
    preprocessing: Preprocessing | None = None
    version: int = 1
    """The version of the rules that turn a config into a model. In 1, some params of `hf:` models had no effect."""


@dataclass(frozen=True)
class Prediction:
    """The request that `dstrain predict` passes to `Task.predict`."""

    inputs: list[str]
    """The command's arguments: paths, or prompts."""
    output: Path
    """The folder to write files to. It may not exist yet."""
    device: torch.device
    trained_on: Inputs

    def each_image(self, work: Callable[[Tensor], Iterable[T]], batch_size: int) -> Iterator[tuple[str, T]]:
        """Reads the images that `inputs` name in batches, prepared as for validation, and calls `work` on each batch.

        Yields each file's name with its item of the result.
        """
        preprocessing, grey = self.trained_on.preprocessing, self.trained_on.channels == 1
        return each_file(work, self.inputs, preprocessing, grey=grey, batch_size=batch_size, device=self.device)

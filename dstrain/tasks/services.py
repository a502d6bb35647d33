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
    """A task's `solver`. All ranks must make the same calls in the same order."""

    config: Config
    device: torch.device
    dims: ParallelDims
    seed: int
    sync_bn: bool
    folder: Location
    """The run's folder. A phase that trains finds the earlier run here, and its own in `output`."""
    output: Location
    train_set: Any
    """As the config describes it, before the task's `training_data`."""
    val_set: Any

    def batches(self, dataset: Any, batch_size: int | None = None) -> Iterator[tuple[Any, bool]]:
        """Each sample once, with each rank taking one run of them in order. All ranks get equally many batches, so
        some are fillers, which come with False. Unreadable samples are left out."""

    def infer(self, work: Callable[[], T]) -> T:
        """Call `work` without gradients, in the run's precision. It may call the model on any ZeRO stage."""

    def sweep(self, work: Callable[[Any], T], dataset: Any, batch_size: int | None = None) -> Iterator[T]:
        """`work` on each of this rank's `batches`, in evaluation mode."""

    def weights(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Each parameter whole, valid until the next one is asked for."""

    def set_weights(self, values: Mapping[nn.Parameter, Tensor], forget: bool = False) -> None:
        """Overwrite parameters, with their master copies, from tensors that are alike on all ranks. `forget` also
        clears the optimizer's momenta for them."""

    def write_run(self, folder: Location, config: Config, model: nn.Module) -> None:
        """Leave a plain model for this run's inputs as a folder that `dstrain predict` and `--load_path` take."""

    def tick(self) -> None:
        """Show that long work goes on. After a signal this raises StopRequestedError on every rank."""

    def bar(self, description: str) -> Any:
        """A context that gives a function to call with the amounts done and to do."""


@dataclass(frozen=True)
class Phase:
    """What `--phase` runs. Without `work` it is the ordinary training."""

    work: Callable[[Any], None] | None = None
    """Called with the task, once it has the weights of `--load_path` or of the run."""
    needs_weights: bool = True
    trains: bool = False
    """After `work`, train in the run's subfolder of the phase's name."""


@dataclass(frozen=True)
class Inputs:
    """What a model was built for. A run keeps it, so that predicting needs no data set."""

    classes: list[str] | None = None
    channels: int | None = None
    preprocessing: Preprocessing | None = None
    version: int = 1
    """Of how a config becomes a model. In version 1, some params of `hf:` models had no effect."""


@dataclass(frozen=True)
class Prediction:
    inputs: list[str]
    """The command's arguments: paths, or prompts."""
    output: Path
    """A folder for files, which may not exist yet."""
    device: torch.device
    trained_on: Inputs

    def each_image(self, work: Callable[[Tensor], Iterable[T]], batch_size: int) -> Iterator[tuple[str, T]]:
        """The name of each image that `inputs` name, with its part of what `work` gives for its batch."""
        preprocessing, grey = self.trained_on.preprocessing, self.trained_on.channels == 1
        return each_file(work, self.inputs, preprocessing, grey=grey, batch_size=batch_size, device=self.device)

"""The interface between a task and the solver."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from dstrain.checkpoint.weights import Weights
from dstrain.tasks.directions import is_higher_better
from dstrain.tasks.services import Phase, Services

MAIN = "main"

WholeWeights = Callable[[nn.Module], Iterator[tuple[str, Tensor]]]


@dataclass(frozen=True)
class Step:
    """Where training stands. All but `shared` and `kept` is the same on every rank."""

    index: int
    """The number of earlier updates."""
    epoch: int
    seed: int
    shared: dict[str, Any] = field(default_factory=dict)
    """What one pass leaves for the later passes over the same micro-batch."""
    kept: dict[str, Any] = field(default_factory=dict)
    """What lasts from `before_update` through all micro-batches to `after_update`."""
    micro_batch: int = 0
    """The number of the micro-batch within the update."""

    def random(self) -> np.random.Generator:
        """A generator that starts alike on every rank and micro-batch of this update."""
        return np.random.default_rng([self.seed, self.index])


@dataclass(frozen=True)
class Loss:
    """A sum over one micro-batch. The solver divides it by the count of `per` in the whole global batch."""

    total: Tensor
    per: str = "samples"
    terms: dict[str, Tensor] = field(default_factory=dict)
    """Further sums, divided alike and only logged."""


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass. Only the weights of `part` get gradients from it."""

    loss: Callable[[Any, Step], Loss]
    part: str = MAIN


class Task(nn.Module):
    """A task needs `loss` and, for validation, `evaluate`. Its buffers and submodules are checkpointed."""

    best_metric = "loss"
    sample_group = 1
    """A micro-batch holds a multiple of this many samples."""
    learns_classes = True
    """Whether the model's outputs stand for the training set's classes, so that evaluation must number them alike."""
    sync_bn = False
    """Whether the method itself needs BatchNorm over all ranks, whatever `solver.sync_bn` says."""
    static_graph = True
    """False if the layers that run, or their sizes, change from pass to pass. `compile: auto` then stays off."""
    phases: ClassVar[dict[str, Phase]] = {}
    solver: Services
    """There from the first hook on, but not in `loss`, `passes`, `counts` or `predict`."""
    resumed_from: Mapping[str, Any] = MappingProxyType({})
    """On resuming, the `facts` and `settings` that the checkpoint recorded. It is there from `training_data` on."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_data(self, dataset: Any) -> Any:
        """What is read in place of `dataloader.train`, such as two views of each image."""
        return dataset

    def validation_data(self, dataset: Any) -> Any:
        return dataset

    def sample_batch(self, dataset: Any, count: int) -> Any:
        """A made-up batch of the costliest kind, by which memory is planned. By default the first samples are read."""
        return None

    def starting_weights(self) -> Weights | None:
        """What a new run reads into its model, a rank's share at a time. It must hold any parameter that is on meta."""
        return None

    def adapt_weights(self, weights: Weights) -> Weights:
        """The weights of --load_path as this task's model needs them, such as with an adapter merged in."""
        return weights

    def before_training(self) -> None:
        """Called on all ranks at each start, once the model has its weights. A UserError here refuses the run."""

    def loss(self, batch: Any, step: Step) -> Loss:
        raise NotImplementedError(f"{type(self).__name__} defines neither loss() nor passes().")

    def parts(self) -> dict[str, nn.Module]:
        """What each optimizer trains. Modules outside every part stay whole and in fp32 on each rank."""
        return {MAIN: self.model}

    def passes(self, step: Step) -> list[Pass]:
        """What runs on each micro-batch. Gradients add up, and each part that had a pass is updated once."""
        return [Pass(self.loss)]

    def counts(self, batch: Any) -> dict[str, float]:
        """What a loss may be divided by besides samples, such as tokens."""
        return {}

    def evaluate(self, batch: Any) -> dict[str, Tensor | float]:
        """Sums over the batch, with the number of samples as `count`."""
        raise NotImplementedError

    def summarise(self, sums: dict[str, float]) -> dict[str, float]:
        """Metrics from the sums over the whole validation set."""
        return {name: total / sums["count"] for name, total in sums.items()} | {"count": round(sums["count"])}

    def higher_is_better(self, metric: str) -> bool | None:
        """By default the usual names are known, such as `mae` or `top1`. For None, `solver.best_mode` must say."""
        return is_higher_better(metric)

    def before_epoch(self, step: Step, weights: WholeWeights) -> None:
        """`weights(module)` yields a module's whole parameters on any ZeRO stage. All ranks must call it alike."""

    def epoch_order(self, step: Step) -> np.ndarray | None:
        """The sample at each position of this epoch, in place of the shuffle. It is asked for after `before_epoch`
        and on resuming, so it must follow from the epoch, the seed and the task's buffers."""
        return None

    def before_update(self, micro_batches: Sequence[Any], step: Step) -> None:
        """A look at this rank's whole share, for a loss that couples the samples of a global batch."""

    def after_update(self, step: Step, weights: WholeWeights) -> None:
        """The place to change the task's own state, since a skipped update does not get here."""

    def before_evaluation(self) -> None:
        """Called before each evaluation, with the weights that are evaluated."""

    def after_training(self) -> None:
        """Called on all ranks once the final weights are written, for files that belong beside them."""

    def output_files(self) -> list[str]:
        """Shell-style patterns for what the task writes to `solver.output`. A user's file that matches one stops the
        run before training."""
        return []

    def summary_entries(self) -> dict[str, Any]:
        """Further entries for the run's summary.json, such as how many records were cut short."""
        return {}

    def predict(self, request: Any) -> Iterator[str]:
        """The lines that `dstrain predict` prints for a `Prediction`. Further arguments are the command's options."""
        raise NotImplementedError

    def preview(self, batch: Any) -> dict[str, Tensor]:
        """Named batches of pictures, with values from 0 to 1."""
        return {}

    def probe(self, batch: Any) -> int:
        """Run the model on a few samples and return how many, so that its operations can be counted."""
        return 0


def outside_parts(task: Task) -> dict[str, nn.Parameter]:
    """The parameters that no optimizer has, by name."""
    inside = {parameter for part in task.parts().values() for parameter in part.parameters()}
    return {name: parameter for name, parameter in task.named_parameters() if parameter not in inside}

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
"""Called with a module, yields its parameters by name. Each is gathered in full, even under ZeRO-3."""


@dataclass(frozen=True)
class Step:
    """Describes the current update to a task's hooks.

    All fields except `shared` and `kept` are the same on every rank.
    """

    index: int
    """The number of updates before this one."""
    epoch: int
    """The current epoch, counted from 0."""
    seed: int
    """The run's seed."""
    shared: dict[str, Any] = field(default_factory=dict)
    """Storage for one micro-batch. A pass can leave tensors here for the later passes over the same batch."""
    kept: dict[str, Any] = field(default_factory=dict)
    """Storage for one update. It lasts from `before_update` through all micro-batches to `after_update`."""
    micro_batch: int = 0
    """The index of the current micro-batch within the update."""

    def random(self) -> np.random.Generator:
        """Returns a new generator that gives the same numbers on every rank and micro-batch of this update."""
        return np.random.default_rng([self.seed, self.index])


@dataclass(frozen=True)
class Loss:
    """The loss of one micro-batch, as a sum.

    The solver divides it by a count over the whole global batch, so the mean does not depend on how the batch is split
    among ranks and micro-batches.
    """

    total: Tensor
    """The sum, as a scalar tensor."""
    per: str = "samples"
    """What to divide by: "samples", or a key of what `Task.counts` returns."""
    terms: dict[str, Tensor] = field(default_factory=dict)
    """Further sums by name. They are divided by the same count and logged, but give no gradients."""


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass over a micro-batch."""

    loss: Callable[[Any, Step], Loss]
    """Computes the loss from the batch and the step."""
    part: str = MAIN
    """A key of `Task.parts`. Only the weights of this part get gradients from the pass."""


class Task(nn.Module):
    """Defines what a model learns. The solver does the rest: precision, accumulation, sharding and resuming.

    A subclass must define `loss` (or `passes`), and `evaluate` if there is a validation set. All other hooks are
    optional. The task's buffers and submodules are saved in checkpoints.

    Args:
        model: The model that the config describes. A subclass's further arguments come from `task.params`.
    """

    best_metric = "loss"
    """The validation metric that chooses `best.safetensors`, unless `solver.best_metric` names another."""
    sample_group = 1
    """The size of a micro-batch must be a multiple of this."""
    learns_classes = True
    """Whether the model's outputs are the training set's classes, which validation must then number the same."""
    sync_bn = False
    """Whether the method needs BatchNorm synchronised over all ranks, whatever `solver.sync_bn` says."""
    static_graph = True
    """False if the layers that run, or their sizes, change from pass to pass. `compile: auto` then stays off."""
    phases: ClassVar[dict[str, Phase]] = {}
    """The names that `--phase` accepts, and what each runs."""
    solver: Services
    """The solver's services. Hooks may use them, except for `loss`, `passes`, `counts` and `predict`."""
    resumed_from: Mapping[str, Any] = MappingProxyType({})
    """In a resumed run, the `facts` and `settings` that the checkpoint recorded. Set before `training_data` runs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_data(self, dataset: Any) -> Any:
        """Returns the data set to train on, given `dataloader.train`. Override it to wrap or check the data set."""
        return dataset

    def validation_data(self, dataset: Any) -> Any:
        """Returns the data set to evaluate on, given `dataloader.val`."""
        return dataset

    def sample_batch(self, dataset: Any, count: int) -> Any:
        """Returns a synthetic batch of `count` samples that needs the most memory, for the memory planner.

        With None, the planner reads the first samples of `dataset`.
        """
        return None

    def starting_weights(self) -> Weights | None:
        """Returns the weights that a new run loads into the model, or None to keep the model's own.

        Each rank reads only its shard. The weights must include every parameter that is on the meta device.
        """
        return None

    def adapt_weights(self, weights: Weights) -> Weights:
        """Converts the weights of `--load_path` for this task's model, such as by renaming them."""
        return weights

    def before_training(self) -> None:
        """Called on all ranks at each start, once the model has its weights. Raise a UserError to refuse the run."""

    def loss(self, batch: Any, step: Step) -> Loss:
        """Returns the loss of one micro-batch, summed over its samples.

        It runs under autocast, with the batch on the device. It must not change the task's state, because the memory
        planner also calls it before training.
        """
        raise NotImplementedError(f"{type(self).__name__} defines neither loss() nor passes().")

    def parts(self) -> dict[str, nn.Module]:
        """Returns the modules to train, by name. Each gets its own optimizer, with the settings in `solver.parts`.

        Modules outside every part are not trained or sharded, and stay in fp32.
        """
        return {MAIN: self.model}

    def passes(self, step: Step) -> list[Pass]:
        """Returns the passes to run on each micro-batch, in order.

        Their gradients add up, and each part that had a pass is updated once per update.
        """
        return [Pass(self.loss)]

    def counts(self, batch: Any) -> dict[str, float]:
        """Returns the batch's counts by name, such as its tokens. A `Loss` can name one of them as its `per`."""
        return {}

    def evaluate(self, batch: Any) -> dict[str, Tensor | float]:
        """Returns each metric summed over one validation batch, and the number of samples as `count`."""
        raise NotImplementedError

    def summarise(self, sums: dict[str, float]) -> dict[str, float]:
        """Turns the sums over the whole validation set into metrics. By default each is divided by `count`."""
        return {name: total / sums["count"] for name, total in sums.items()} | {"count": round(sums["count"])}

    def higher_is_better(self, metric: str) -> bool | None:
        """Returns whether a higher value of `metric` is better, or None if `solver.best_mode` must say.

        The default knows the usual names, such as `mae` and `top1`.
        """
        return is_higher_better(metric)

    def before_epoch(self, step: Step, weights: WholeWeights) -> None:
        """Called on all ranks before each epoch.

        `weights(module)` yields a module's full parameters on any ZeRO stage. All ranks must make the same calls to it.
        """

    def epoch_order(self, step: Step) -> np.ndarray | None:
        """Returns the indices of this epoch's samples in the order to read them, or None for the usual shuffle.

        It is called after `before_epoch` and again on resuming, so the order must depend only on the epoch, the seed
        and the task's buffers.
        """
        return None

    def before_update(self, micro_batches: Sequence[Any], step: Step) -> None:
        """Called before each update with all of this rank's micro-batches.

        Use it for a loss that couples the samples of a global batch, and leave the results in `step.kept`.
        """

    def after_update(self, step: Step, weights: WholeWeights) -> None:
        """Called after each update that was not skipped. Change the task's own state, such as a queue, here."""

    def before_evaluation(self) -> None:
        """Called before each evaluation, once the model has the weights to evaluate."""

    def after_training(self) -> None:
        """Called on all ranks once the final weights are written. Write any files that belong beside them here."""

    def output_files(self) -> list[str]:
        """Returns shell-style patterns for the files that the task writes to `solver.output`.

        If a file that the run did not write matches one, the run is refused before training.
        """
        return []

    def summary_entries(self) -> dict[str, Any]:
        """Returns further entries for the run's summary.json."""
        return {}

    def predict(self, request: Any) -> Iterator[str]:
        """Yields the lines that `dstrain predict` prints.

        `request` is a `Prediction`. An override may take further arguments, which become the command's options.
        """
        raise NotImplementedError

    def preview(self, batch: Any) -> dict[str, Tensor]:
        """Returns batches of pictures by name, for `images/`. Each is [n, channels, height, width], from 0 to 1."""
        return {}

    def probe(self, batch: Any) -> int:
        """Runs the model on a few samples of the batch and returns their number, so that FLOPs can be counted.

        With 0, the log shows no FLOP/s.
        """
        return 0


def outside_parts(task: Task) -> dict[str, nn.Parameter]:
    """Returns the task's parameters that no optimizer trains, by name."""
    inside = {parameter for part in task.parts().values() for parameter in part.parameters()}
    return {name: parameter for name, parameter in task.named_parameters() if parameter not in inside}

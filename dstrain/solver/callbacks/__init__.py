"""Everything that happens around an update: logging, previews, profiling, evaluation, early stopping and saving."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dstrain.solver.trainer import Trainer


class Callback:
    """Override the events that you need. Each is called on every rank, with the `Trainer`."""

    def on_train_start(self, trainer: "Trainer") -> None:
        """Called at each start, also when a run resumes."""

    def on_update_start(self, trainer: "Trainer", micro_batches: Sequence[Any]) -> None:
        """Called before each update, with this rank's micro-batches."""

    def on_update_end(self, trainer: "Trainer") -> None:
        """Called after each update, and before the evaluation and the checkpoint that may follow it."""

    def on_metrics(self, trainer: "Trainer", split: str, metrics: dict[str, float]) -> None:
        """Called with each logged point. `split` is "train" at a log step, and "val" after an evaluation."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called once the run is saved. `trainer.interrupted` tells whether a signal stopped it."""

    def state_dict(self) -> dict[str, Any]:
        """What each checkpoint keeps of this callback: rank 0's values, which must be JSON."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before `on_train_start` when a run resumes, with what `state_dict` returned."""

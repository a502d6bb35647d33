"""Saves checkpoints, and writes the weights files that follow from them."""

import json
import logging
import time
from dataclasses import asdict
from functools import partial
from typing import Any

from dstrain.checkpoint.export import export_weights, exported_step
from dstrain.checkpoint.manifest import DamagedError
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.saver import Saver
from dstrain.distributed import ranks
from dstrain.errors import RunError, UserError
from dstrain.solver.callbacks import Callback
from dstrain.solver.trainer import Trainer

SAVE_SECONDS = 30 * 60

log = logging.getLogger(__name__)


class Checkpointing(Callback):
    def __init__(self, saver: Saver, identity: dict[str, Any]) -> None:
        """`identity` describes the model and the data, so that a resume can tell whether they have changed."""
        self._saver, self._identity = saver, identity
        self._saved_at = time.monotonic()

    def on_train_start(self, trainer: Trainer) -> None:
        _callback_states(trainer)  # refuses a state that cannot be saved, before training
        self.on_update_end(trainer)  # an evaluation that a signal cut short has just been repeated

    def on_update_end(self, trainer: Trainer) -> None:
        solver, state = trainer.config.solver, trainer.state
        self._saver.check()
        is_due = trainer.every(solver.save_iterations or trainer.loaders.steps_per_epoch) or trainer.save_due
        if is_due or state.step == state.best_step:
            with trainer.paused():
                # Amid skipped updates, a new checkpoint would only push out one from before the trouble.
                if state.skipped_in_a_row and state.step != state.best_step:
                    trainer.save_requested = True
                else:
                    self.save(trainer)
        trainer.save_requested |= not solver.save_iterations and time.monotonic() - self._saved_at > SAVE_SECONDS

    def on_train_end(self, trainer: Trainer) -> None:
        self.save(trainer)
        self._saver.finish()
        if trainer.interrupted:
            return
        if ranks.rank() == 0:
            _export(trainer, trainer.state.step, "model.safetensors", ema=False)
            if trainer.engine.ema:
                _export(trainer, trainer.state.step, "ema.safetensors", ema=True)
            _export_best(trainer, trainer.state.best_step)
        ranks.barrier()
        trainer.task.after_training()

    def save(self, trainer: Trainer) -> None:
        """Copies the state, and writes it in the background."""
        if trainer.saved_position == trainer.state.position:
            return
        tensors, step, best_step = trainer.engine.state, trainer.state.step, trainer.state.best_step
        described = {
            "progress": asdict(trainer.state),
            "learners": tensors.describe_optimizers(),
            "schedules": {name: dict(scheduler.state) for name, scheduler in trainer.schedulers.items()},
            "callbacks": _callback_states(trainer),
            "identity": self._identity,
        }
        tidy = partial(_prune_and_export_best, trainer, step, best_step)
        flush_logs = trainer.folder.flush_logs
        self._saver.save(step, tensors.slots(), described, tensors.aliases, before_commit=flush_logs, after_commit=tidy)
        trainer.saved_position, self._saved_at = trainer.state.position, time.monotonic()


def _callback_states(trainer: Trainer) -> dict[str, Any]:
    """Copies, since the callbacks go on while the checkpoint is written."""
    states = {}
    for name, callback in trainer.callbacks.items():
        try:
            states[name] = json.loads(json.dumps(callback.state_dict(), default=_as_list))
        except (TypeError, ValueError) as error:
            raise UserError(f"callbacks: the state_dict() of {name} must be JSON: {error}.") from None
    return {name: state for name, state in states.items() if state}


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # as tensors and NumPy's values have
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _prune_and_export_best(trainer: Trainer, step: int, best_step: int | None) -> None:
    trainer.folder.store.prune(step, trainer.config.solver.keep_checkpoints, [best_step])
    try:
        _export_best(trainer, best_step, is_new=best_step == step)
    except RunError as error:  # a better score may still come, and otherwise the run's end reports it
        log.warning(str(error))


def _export_best(trainer: Trainer, step: int | None, is_new: bool = False) -> None:
    """The file's own step is checked, since a kill may have come between a checkpoint and its export."""
    name = "best.safetensors"
    if step is not None and (is_new or step != exported_step(trainer.folder.location / name)):
        _export(trainer, step, name, ema=(trainer.config.solver.best_metric or "").startswith("ema_"))


def _export(trainer: Trainer, step: int, name: str, *, ema: bool) -> None:
    folder, target = trainer.folder.store.folder(step), trainer.folder.location / name
    try:
        export_weights(Checkpoint(folder), target, ema=ema, progress=lambda *_: trainer.job.tick())
    except DamagedError as error:
        raise RunError(f"{name} cannot be brought up to date, because {folder} is damaged: {error}.") from None

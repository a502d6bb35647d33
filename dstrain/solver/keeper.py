"""When a run is saved, and the weights files that follow from its checkpoints."""

import copy
import logging
import time
from dataclasses import asdict
from functools import partial
from typing import Any

from dstrain.checkpoint.export import export_weights, exported_step
from dstrain.checkpoint.manifest import DamagedError
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.saver import Saver
from dstrain.config.schema import Solver
from dstrain.errors import RunError
from dstrain.job import Job
from dstrain.ops import ranks
from dstrain.report.folder import RunFolder
from dstrain.solver.progress import Progress
from dstrain.solver.schedules import Constant
from dstrain.solver.trainer import Trainer

SAVE_SECONDS = 30 * 60

log = logging.getLogger(__name__)


class Keeper:
    def __init__(
        self,
        folder: RunFolder,
        trainer: Trainer,
        schedules: dict[str, Constant],
        identity: dict[str, Any],
        solver: Solver,
        job: Job,
        planned_buffer: int,
    ) -> None:
        self.folder, self.trainer, self.schedules = folder, trainer, schedules
        self.identity, self.solver, self._job = identity, solver, job
        buffer = planned_buffer if solver.save_buffer is None else solver.save_buffer
        self.saver = Saver(folder.shelf, buffer, pin=trainer.layout.device.type == "cuda", tick=job.tick)
        self._saved_at = time.monotonic()
        self._saved = (0, 0)

    def overdue(self) -> bool:
        return not self.solver.save_iterations and time.monotonic() - self._saved_at > SAVE_SECONDS

    def resumed_at(self, progress: Progress) -> None:
        self._saved = (progress.step, progress.evaluated_step)

    def holds(self, progress: Progress) -> bool:
        return self._saved == (progress.step, progress.evaluated_step)

    def save(self, progress: Progress) -> None:
        if self.holds(progress):
            return
        state = {
            "progress": asdict(progress),
            "learners": self.trainer.state.describe_learners(),
            "schedules": {name: dict(schedule.state) for name, schedule in self.schedules.items()},
            "identity": self.identity,
        }
        self.saver.save(
            progress.step,
            self.trainer.state.slots(),
            state,
            self.trainer.state.aliases,
            before_commit=self.folder.secure_logs,
            after_commit=partial(self._tidy, copy.deepcopy(progress)),
        )
        self._saved, self._saved_at = (progress.step, progress.evaluated_step), time.monotonic()

    def export_final(self, progress: Progress) -> None:
        self.saver.finish()
        if ranks.rank() == 0:
            self._export(progress.step, "model.safetensors", ema=False)
            if self.trainer.ema:
                self._export(progress.step, "ema.safetensors", ema=True)
            self._export_best(progress.best_step)

    def _tidy(self, progress: Progress) -> None:
        self.folder.shelf.prune(progress.step, self.solver.keep_checkpoints, [progress.best_step])
        try:
            self._export_best(progress.best_step, is_new=progress.best_step == progress.step)
        except RunError as error:  # a better score may still come, and otherwise the run's end reports it
            log.warning(str(error))

    def _export_best(self, step: int | None, is_new: bool = False) -> None:
        """Checked against the file, since a kill may have come between a checkpoint and its export."""
        name = "best.safetensors"
        if step is not None and (is_new or step != exported_step(self.folder.location / name)):
            self._export(step, name, ema=(self.solver.best_metric or "").startswith("ema_"))

    def _export(self, step: int, name: str, *, ema: bool) -> None:
        folder = self.folder.shelf.folder(step)
        try:
            export_weights(
                Checkpoint(folder), self.folder.location / name, ema=ema, progress=lambda *_: self._job.tick()
            )
        except DamagedError as error:
            raise RunError(f"{name} cannot be brought up to date, because {folder} is damaged: {error}.") from None

"""What a run is asked to do, and what it has before anything is built."""

from dataclasses import dataclass

from dstrain.checkpoint.location import Location
from dstrain.config.schema import Config
from dstrain.data.loader import BatchLayout
from dstrain.engine.layout import Layout
from dstrain.job import Job
from dstrain.report.folder import RunFolder
from dstrain.report.reporter import Reporter, ReportOptions
from dstrain.solver.assembly import Assembly
from dstrain.solver.optimizers import Part
from dstrain.solver.progress import Progress
from dstrain.solver.trainer import Trainer
from dstrain.tasks.base import MAIN


@dataclass(frozen=True)
class Request:
    config: Config
    folder: Location
    load_path: Location | None = None
    resume: bool = False
    auto_resume: bool = False
    accept_changes: bool = False
    phase: str = "train"
    report: ReportOptions = ReportOptions()  # noqa: RUF009


@dataclass(frozen=True)
class Work:
    request: Request
    parts: dict[str, Part]
    layout: Layout
    folder: RunFolder
    job: Job

    def describe(self, trainer: Trainer, assembly: Assembly, progress: Progress) -> None:
        """Write the run's config and start its log, unless the task's files would replace a user's."""
        if self.request.phase != "eval":
            trace = ["logs/trace.json"] * self.request.report.profile
            self.folder.require_free(assembly.task.output_files() + trace)
        saved = self.request.config.model_copy(deep=True)
        if self.layout.user_json.derived_micro_batch:
            saved.dataloader.micro_batch_size = "auto"  # on another rank count it comes out otherwise
        deepspeed_json = trainer.learners[MAIN].deepspeed_json
        self.folder.begin(saved, deepspeed_json, assembly.inputs, progress.step, progress.evaluated_step)

    def reporter(self, batches: BatchLayout) -> Reporter:
        device, precision = self.layout.device, self.layout.precision.name
        return Reporter(self.folder, self.request.report, device, precision, batches.global_batch_size)

    def begin(self) -> None:
        """Setting up is over: from here on a signal is answered, and a stall is one."""
        self.job.stop_requests.listen()
        self.job.watch(self.request.config.solver.stall_timeout)

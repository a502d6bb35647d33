"""One run from its request to its finished folder: training, an evaluation, or a phase of the task."""

import gc
import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime

import torch

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.saved_config import CONFIG, saved_settings
from dstrain.checkpoint.store import checkpoints_at
from dstrain.checkpoint.weights import open_weights
from dstrain.config.schema import Config
from dstrain.config.secrets import hide_secrets
from dstrain.config.sizes import in_units
from dstrain.config.targets import resolve
from dstrain.distributed import ranks
from dstrain.distributed.parallel_dims import ParallelDims
from dstrain.distributed.watchdog import JobMonitor
from dstrain.engine.agreement import OutOfMemoryEverywhereError
from dstrain.engine.layout import Layout, resolve_layout
from dstrain.engine.start import this_device
from dstrain.engine.task_engine import TaskEngine
from dstrain.errors import StopRequestedError, UserError
from dstrain.heap import keep_freed_memory
from dstrain.report.folder import RunFolder
from dstrain.report.writer import MetricWriter, format_metrics, peak_memory
from dstrain.solver.batches import for_inference, require_trainable
from dstrain.solver.build import PlannedTask, build_and_plan, build_engine, build_reporting, build_trainer
from dstrain.solver.evaluator import Evaluator
from dstrain.solver.identity import describe_run, other_validation_set
from dstrain.solver.loaders import validation_loader
from dstrain.solver.planning.decision import record
from dstrain.solver.planning.options import Option
from dstrain.solver.request import Request
from dstrain.solver.restoring import load_whole, resume, start_afresh
from dstrain.solver.services import SolverServices
from dstrain.solver.state import TrainState
from dstrain.solver.task_and_data import TaskAndData
from dstrain.solver.trained_run import TrainedRun, require_known_classes
from dstrain.tasks import TASKS, Phase
from dstrain.tasks.base import MAIN

# Downloading a model or listing a large data set shows no progress.
SET_UP_SECONDS = 3600
_COMPILED = {"none": "", "blocks": ", compiled", "cuda graph": ", compiled into a CUDA graph"}

log = logging.getLogger(__name__)


def run(request: Request, config: Config, job: JobMonitor) -> tuple[Location, bool]:
    """Returns the run's folder, and False if a signal stopped the run.

    After an error nothing is cleaned up here: the ranks may be out of step, and the job ends the process.
    """
    job.watch(max(config.solver.stall_timeout, SET_UP_SECONDS))
    config, layout = resolve_layout(config, this_device(), ParallelDims.of_job(), amp=request.amp)
    _tune_kernels(request, config.solver.deterministic)
    if layout.device.type == "cpu":
        keep_freed_memory()
    home, phase = _folder_of(request), None if request.evaluate else _find_phase(config, request.phase)
    load_path = None if _has_own_weights(request, config, home, phase) else request.load_path
    if trains := phase is not None and (phase.trains or not phase.work):
        require_trainable(config, layout.dims)
        load_path = (load_path or str(home)) if phase.trains else config.load_path
    elif not (phase or config.dataloader.val):
        raise UserError("dataloader.val: is required for --evaluate.")
    folder = RunFolder(home / request.phase if phase and phase.trains else home)
    job.cleanup.callback(folder.close)
    job.on_failure(folder.record_failure)
    this = _Run(request, config, layout, job, folder, home, Location.parse(load_path) if load_path else None)
    finished = this.train(phase) if phase and trains else this.evaluate(phase)
    ranks.barrier()
    with job.cleanup:
        job.reset()
    return home, finished


@dataclass(frozen=True)
class _Run:
    request: Request
    config: Config
    layout: Layout
    job: JobMonitor
    folder: RunFolder
    home: Location
    """The run's folder. For a phase that trains, `folder` lies within it."""
    load_path: Location | None

    def train(self, phase: Phase) -> bool:
        """If the first update runs out of memory, the run starts again with a leaner plan."""
        self.folder.require_ready_to_train(self.request.auto_resume or bool(self.request.resume_name))
        plans: list[Option] = []
        while True:
            cleanup = self.job.cleanup.enter_context(ExitStack())
            try:
                return self._try_to_train(phase, plans, cleanup)
            except OutOfMemoryEverywhereError as error:
                log.warning(f"The first update ran out of memory, so the run starts again with a leaner plan: {error}")
            cleanup.close()
            gc.collect()  # the engines are full of cycles
            torch.cuda.empty_cache()

    def _try_to_train(self, phase: Phase, plans: list[Option], cleanup: ExitStack) -> bool:
        config, folder, resumed = self.config, self.folder, self.folder.location if self.folder.steps else None
        weights = open_weights(self.load_path) if self.load_path and not resumed else None
        planned = build_and_plan(config, self.layout, trains=True, resumed=resumed, failed=plans[-1] if plans else None)
        plans.append(planned.plan)
        identity = describe_run(config, planned.data)
        trainer = build_trainer(config, planned, folder, self.job, cleanup, identity)
        if resumed:
            resume(trainer, identity, self.request.accept_changes)
        else:
            start_afresh(trainer.engine, weights, whole=phase.trains, fresh=config.fresh_weights)
        del weights  # it keeps its file mapped
        trainer.task.solver = SolverServices(config, planned.data, trainer.engine, self.job, self.home, folder.location)
        trainer.task.before_training()
        if phase.work:
            phase.work(trainer.task)

        self._describe(planned, trainer.engine, trainer.state)
        record(planned.planner, planned.plan, folder.location)
        trainer.loaders.record()
        log.info(_announcement(planned, trainer.loaders.total_steps, folder))
        trainer.callbacks = build_reporting(self.request, trainer, cleanup) | trainer.callbacks
        self._watch_for_signals_and_stalls()
        trainer.train()
        return not trainer.interrupted

    def evaluate(self, phase: Phase | None) -> bool:
        """Evaluates trained weights, or hands them to a phase of the task that trains nothing."""
        config, folder, job, weights = self.config, self.folder, self.job, None
        needs_weights = not phase or phase.needs_weights
        if needs_weights and (self.load_path or folder.holds_a_run):
            weights = open_weights(self.load_path or folder.location)
        trained = weights and (TrainedRun.of(weights.origin) or (folder.holds_a_run and TrainedRun.at(folder.location)))
        classes, without_training = trained.inputs.classes if trained else None, for_inference(config, self.layout.dims)
        planned = build_and_plan(without_training, self.layout, trains=False, classes=classes)
        task = planned.data.task
        if trained:
            trained.require_same_model(config, task.model)
        if weights and not classes:
            require_known_classes(config, planned.data, weights.origin)
        weights = task.adapt_weights(weights) if weights else task.starting_weights() if needs_weights else None
        if needs_weights and not weights:
            what = f"--phase {self.request.phase}" if phase else "--evaluate"
            raise UserError(f"{what} needs weights, but {folder.location} has none and no --load_path was given.")
        if not phase:
            loader = validation_loader(config, planned.data.val_set, self.layout.device, planned.batches)
            job.cleanup.callback(loader.close)
        engine = build_engine(without_training, planned, job, job.cleanup)
        task.solver = SolverServices(config, planned.data, engine, job, folder.location, folder.location)
        if weights:
            load_whole(weights, engine.state)
        self._watch_for_signals_and_stalls()
        try:
            if phase and phase.work:
                phase.work(task)
            elif weights:
                if not folder.holds_a_run:
                    self._describe(planned, engine, TrainState())
                metrics = Evaluator(engine, job, config.dataloader.max_unreadable_share).metrics(loader)
                self._report_evaluation(metrics, weights.origin, planned.data)
        except StopRequestedError:
            log.info("Stopped by a signal.")
            return False
        return True

    def _report_evaluation(self, metrics: dict[str, float], weights: Location, data: TaskAndData) -> None:
        folder, peak = self.folder, max(ranks.gather_objects(peak_memory(self.layout.device)))
        entries = data.task.summary_entries()
        if ranks.rank():
            return
        log.info(f"val  {format_metrics(metrics)}")
        summary = folder.read_summary()
        if not folder.holds_a_run:
            writer = MetricWriter(folder, self.request.trackers)
            writer.write(0, "val", metrics)
            writer.close("finished")
            summary |= {"status": "finished", "samples_per_second": None, "peak_memory_bytes": peak}
        if folder.holds_a_run and (other := other_validation_set(self.config, data, folder.location)):
            subject = {"val": other, "weights": str(weights)}
            earlier = [one for one in summary.get("other_data", []) if one | subject != one]
            summary["other_data"] = [*earlier, entries | subject | {"metrics": metrics}]
        elif not folder.holds_a_run or str(weights).startswith(f"{folder.location}/"):
            summary = entries | summary | {"metrics": metrics, "evaluated_weights": str(weights)}
        else:
            summary.setdefault("other_weights", {})[str(weights)] = metrics
        folder.write_summary(summary | {"last_evaluate": metrics})

    def _describe(self, planned: PlannedTask, engine: TaskEngine, state: TrainState) -> None:
        """Writes the run's config and starts its log, unless the task's files would replace a user's."""
        if not self.request.evaluate:
            self.folder.require_free(engine.task.output_files())
        saved, json = self.config, engine.parts[MAIN].deepspeed_json
        if self.layout.user_json.derived_micro_batch:  # on another rank count it comes out otherwise
            saved = saved.changed({"dataloader.micro_batch_size": "auto"})
        self.folder.begin(saved, json, planned.data.inputs, state.step, state.evaluated_step)

    def _watch_for_signals_and_stalls(self) -> None:
        self.job.stop_requests.listen()
        self.job.watch(self.config.solver.stall_timeout)


def _folder_of(request: Request) -> Location:
    name = request.resume_name or request.name
    if request.timestamp or request.debug:
        now = ranks.from_first(datetime.now().strftime("%Y-%m-%d-%H-%M-%S"))
        name = f"debug/{now}-{name}" if request.debug else f"{now}-{name}"
    return Location.parse(str(request.output)) / str(name)


def _has_own_weights(request: Request, config: Config, folder: Location, phase: Phase | None) -> bool:
    """Whether the run's weights take the place of --load_path. Evaluation and phases are often started with the
    training's own command, whose --load_path only began the run."""
    if not (request.load_path and checkpoints_at(folder) and (folder / CONFIG).exists()):
        return False
    if request.auto_resume and not (phase and phase.trains):  # such a phase resumes in a folder of its own
        return True
    return bool(phase and phase.work) and saved_settings(folder).get("load_path") == hide_secrets(config.load_path)


def _find_phase(config: Config, name: str) -> Phase:
    phases = {"train": Phase()} | getattr(resolve("task", config.task, TASKS, 1).factory, "phases", {})
    if name not in phases:
        raise UserError(f"--phase: {config.task.target} has no phase '{name}'. It has eval, {', '.join(phases)}.")
    return phases[name]


def _tune_kernels(request: Request, deterministic: bool) -> None:
    torch.backends.cudnn.benchmark = not deterministic
    if request.nocudnn:
        torch.backends.cudnn.enabled = False
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def _announcement(planned: PlannedTask, total_steps: int, folder: RunFolder) -> str:
    batches, how = planned.batches, f"{planned.layout}{_COMPILED[planned.plan.compilation]}"
    parameters = sum(getattr(p, "ds_numel", p.numel()) for p in planned.data.task.model.parameters())
    return (
        f"Training {parameters:,} parameters on {how}, in {folder.location}\n"
        f"{len(planned.data.train_set):,} samples, {total_steps:,} updates of {batches.global_batch_size} "
        f"(micro-batch {batches.micro_batch_size}, accumulation {batches.accumulation}), "
        f"with a predicted peak of {in_units(planned.plan.peak)} per rank"
    )

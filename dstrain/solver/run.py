"""One run from start to end: set it up, train or evaluate, and leave its folder complete."""

import logging
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import torch

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.weights import open_weights
from dstrain.config.schema import Config
from dstrain.config.targets import resolve
from dstrain.data.loader import BatchLayout
from dstrain.engine.layout import Layout, choose_layout
from dstrain.engine.recompute.budget import in_units
from dstrain.engine.start import this_device
from dstrain.errors import StopRequestedError, UserError
from dstrain.job import Job
from dstrain.ops import ranks
from dstrain.report.folder import RunFolder
from dstrain.report.reporter import Reporter, ReportOptions
from dstrain.solver.assembly import Assembly
from dstrain.solver.batches import batch_layout, evaluation_batch
from dstrain.solver.evaluation import Evaluator
from dstrain.solver.identity import describe_run
from dstrain.solver.keeper import Keeper
from dstrain.solver.loaders import Loaders, validation_loader
from dstrain.solver.loop import Loop
from dstrain.solver.optimizers import Part, base_rate, parts_of
from dstrain.solver.planning.decision import record
from dstrain.solver.progress import Progress
from dstrain.solver.restoring import load_weights, resume, start_afresh
from dstrain.solver.schedules import SCHEDULES, Constant, Horizon
from dstrain.solver.services import SolverServices
from dstrain.solver.setup import Setup, set_up
from dstrain.solver.trainer import Trainer
from dstrain.tasks import TASKS, Phase
from dstrain.tasks.base import MAIN

# Downloading a model or listing a large data set shows no progress.
SET_UP_SECONDS = 3600

Parts = dict[str, Part]

log = logging.getLogger(__name__)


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


def run(request: Request, job: Job) -> bool:
    """Returns False if a signal stopped the run. After an error nothing is cleaned up here: the ranks may be out of
    step, and the job ends the process."""
    config = request.config
    job.watch(max(config.solver.stall_timeout, SET_UP_SECONDS))
    layout = choose_layout(config, this_device())
    phase = None if request.phase == "eval" else _find_phase(config, request.phase)
    trains = phase and (phase.trains or not phase.work)
    parts = require_trainable(config) if trains else parts_of(config.solver)
    if not phase and not config.dataloader.val:
        raise UserError("dataloader.val: is required for --evaluate.")
    _tune_kernels(config.solver.deterministic)
    cleanup = ExitStack()
    cleanup.callback(layout.close)
    job.on_failure(lambda _: layout.close())
    folder = RunFolder(request.folder / request.phase if phase and phase.trains else request.folder)
    cleanup.callback(folder.close)
    job.on_failure(folder.record_failure)
    if phase and phase.trains:
        request = replace(request, load_path=request.load_path or request.folder)
    elif trains and config.load_path:
        request = replace(request, load_path=Location.parse(config.load_path))
    finished = (_train if trains else _examine)(request, phase, parts, layout, folder, job, cleanup)
    ranks.barrier()
    job.relax()
    cleanup.close()
    return finished


def _find_phase(config: Config, name: str) -> Phase:
    phases = {"train": Phase()} | getattr(resolve("task", config.task, TASKS, 1).factory, "phases", {})
    if name not in phases:
        raise UserError(f"--phase: {config.task.target} has no phase '{name}'. It has eval, {', '.join(phases)}.")
    return phases[name]


def _train(
    request: Request, phase: Any, parts: Parts, layout: Layout, folder: RunFolder, job: Job, cleanup: ExitStack
) -> bool:
    config, solver = request.config, request.config.solver
    folder.require_fit_for_training(request.resume)
    weights = open_weights(request.load_path) if request.load_path and not folder.steps else None
    setup = set_up(config, parts, layout, folder.location if folder.steps else None, pretrained=not folder.steps)
    assembly, batches = setup.assembly, setup.batches
    loaders = Loaders(config, assembly.train_set, assembly.val_set, batches, layout.device)
    cleanup.callback(loaders.close)
    schedules = _schedules(config, parts, layout, loaders)
    identity = describe_run(config, assembly)
    trainer = cleanup.enter_context(closing(setup.trainer()))
    keeper = Keeper(folder, trainer, schedules, identity, solver, job, setup.plan.save_buffer)
    cleanup.callback(keeper.saver.close)

    progress = Progress()
    if folder.steps:
        resumed = resume(folder.shelf, folder.steps, trainer.state, identity, request.accept_changes)
        keeper.resumed_at(progress := resumed.progress)
        for name, schedule in schedules.items():
            schedule.state = resumed.schedules[name]
    else:
        start_afresh(trainer, weights, whole=phase.trains)
    del weights  # it keeps its file mapped
    assembly.task.solver = SolverServices(config, assembly, trainer, job, request.folder, folder.location)
    if phase.work:
        phase.work(assembly.task)

    _describe(folder, config, trainer, assembly, progress)
    record(setup.planner, setup.plan, folder.location)
    log.info(_announcement(setup, loaders.total_steps, folder))
    reporter = Reporter(folder, request.report, layout.device, layout.precision.name, batches.global_batch_size)
    reporter.start(progress.step, loaders.total_steps, loaders.steps_per_epoch, loaders.image_size)
    job.on_failure(lambda failure: keeper.saver.linger(failure.grace_seconds))
    job.on_failure(lambda _: reporter.close())
    _begin_work(job, solver.stall_timeout)
    if finished := Loop(config, trainer, schedules, loaders, keeper, reporter, job, progress).run():
        keeper.export_final(progress)
        ranks.barrier()
        assembly.task.after_training()
    reporter.finish(_summary("finished" if finished else "stopped", progress, batches))
    return finished


def _examine(
    request: Request, phase: Any, parts: Parts, layout: Layout, folder: RunFolder, job: Job, cleanup: ExitStack
) -> bool:
    """Evaluate given weights, or hand them to a phase of the task that trains nothing."""
    config, weights = request.config, None
    if not phase or phase.needs_weights:
        if not (request.load_path or folder.holds_a_run):
            what = f"--phase {request.phase}" if phase else "--evaluate"
            raise UserError(f"{what} needs weights, but {folder.location} has none and no --load_path was given.")
        # As in training, --auto_resume makes the run's own checkpoint win.
        own = request.auto_resume and folder.steps
        weights = open_weights(folder.location if own else request.load_path or folder.location)
    setup = set_up(_for_inference(config), parts, layout, None, pretrained=False)
    assembly, batches, solver = setup.assembly, setup.batches, config.solver
    if not phase:
        size = config.dataloader.eval_batch_size or batches.micro_batch_size
        loader = cleanup.enter_context(closing(validation_loader(config, assembly.val_set, layout.device, size)))
    trainer = cleanup.enter_context(closing(setup.trainer()))
    assembly.task.solver = SolverServices(config, assembly, trainer, job, folder.location, folder.location)
    if weights:
        load_weights(weights, trainer.state, whole=True)
    _begin_work(job, solver.stall_timeout)
    try:
        if phase and phase.work:
            phase.work(assembly.task)
        elif weights:
            if not folder.holds_a_run:
                _describe(folder, config, trainer, assembly, Progress())
            reporter = Reporter(folder, request.report, layout.device, layout.precision.name, batches.global_batch_size)
            metrics = Evaluator(trainer, loader, job, config.dataloader.max_unreadable_share).metrics()
            reporter.finish_evaluation(metrics, weights.origin)
    except StopRequestedError:
        log.info("Stopped by a signal.")
        return False
    return True


def _for_inference(config: Config) -> Config:
    """Any number of ranks can evaluate, whatever the batch of the training."""
    config = config.model_copy(deep=True)
    loader, batch = config.dataloader, evaluation_batch(config.dataloader)
    batch += batch % 2  # a task may take its samples in pairs
    loader.global_batch_size, loader.micro_batch_size = batch * ranks.world_size(), "auto"
    config.solver.ema = None
    return config


def _describe(folder: RunFolder, config: Config, trainer: Trainer, assembly: Assembly, progress: Progress) -> None:
    saved = config.model_copy(deep=True)
    if trainer.layout.user_json.derived_micro_batch:
        saved.dataloader.micro_batch_size = "auto"  # on another rank count it comes out otherwise
    deepspeed_json = trainer.learners[MAIN].deepspeed_json
    folder.begin(saved, deepspeed_json, assembly.inputs, progress.step, progress.evaluated_step)


def require_trainable(config: Config) -> Parts:
    """What can be checked before anything is built or written."""
    solver, loader = config.solver, config.dataloader
    if not loader.train:
        raise UserError("dataloader.train: is required.")
    if not (solver.max_epochs or solver.max_iterations):
        raise UserError("solver: give max_epochs or max_iterations.")
    batch_layout(loader)
    for part in (parts := parts_of(solver)).values():
        resolve(f"{part.key}.scheduler", part.settings.scheduler, SCHEDULES, positional=1)
    return parts


def _begin_work(job: Job, stall_timeout: float) -> None:
    job.stop_requests.listen()
    job.watch(stall_timeout)


def _tune_kernels(deterministic: bool) -> None:
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def _schedules(config: Config, parts: Parts, layout: Layout, loaders: Loaders) -> dict[str, Constant]:
    schedules = {}
    for name, part in parts.items():
        rate = base_rate(part.optimizer)
        if name == MAIN:
            layout.user_json.merge_schedule(config, loaders.total_steps, rate)
        recipe = resolve(f"{part.key}.scheduler", part.settings.scheduler, SCHEDULES, positional=1)
        schedules[name] = recipe.build(Horizon(loaders.total_steps, loaders.steps_per_epoch, rate))
    return schedules


def _announcement(setup: Setup, total_steps: int, folder: RunFolder) -> str:
    assembly, layout, batches = setup.assembly, setup.planner.layout, setup.batches
    parameters = sum(getattr(p, "ds_numel", p.numel()) for p in assembly.task.model.parameters())
    return (
        f"Training {parameters:,} parameters on {layout}, in {folder.location}\n"
        f"{len(assembly.train_set):,} samples, {total_steps:,} updates of {batches.global_batch_size} "
        f"(micro-batch {batches.micro_batch_size}, accumulation {batches.accumulation}), "
        f"with a predicted peak of {in_units(setup.plan.peak)} per rank"
    )


def _summary(status: str, progress: Progress, batches: BatchLayout) -> dict[str, Any]:
    return {
        "status": status,
        "step": progress.step,
        "samples_per_second": progress.step * batches.global_batch_size / progress.seconds if progress.seconds else 0.0,
        "metrics": progress.metrics,
        "best": {"step": progress.best_step, "metrics": progress.best_metrics} if progress.best_step else None,
        "skipped_updates": progress.skipped,
        "unreadable_samples": progress.unreadable,
    }

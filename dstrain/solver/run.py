"""One run from start to end: set it up, train or evaluate, and leave its folder complete."""

import gc
import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import torch

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.weights import open_weights
from dstrain.config.schema import Config
from dstrain.config.targets import resolve
from dstrain.data.loader import BatchLayout, EvalLoader, TrainLoader
from dstrain.engine.layout import Layout, choose_layout
from dstrain.engine.start import this_device
from dstrain.errors import StopRequestedError, UserError
from dstrain.job import Job
from dstrain.ops import ranks
from dstrain.report.folder import RunFolder
from dstrain.report.reporter import Reporter, ReportOptions
from dstrain.solver.assembly import Assembly, assemble, batch_layout
from dstrain.solver.evaluation import Evaluator
from dstrain.solver.identity import describe_run
from dstrain.solver.keeper import Keeper
from dstrain.solver.loop import Loop
from dstrain.solver.optimizers import base_rate, optimizer_recipe
from dstrain.solver.progress import Progress
from dstrain.solver.restoring import load_weights, resume
from dstrain.solver.schedules import SCHEDULES, Constant, Horizon
from dstrain.solver.trainer import Trainer, optimizations
from dstrain.tasks.base import MAIN

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    config: Config
    folder: Location
    load_path: Location | None = None
    resume: bool = False
    accept_changes: bool = False
    evaluate: bool = False
    report: ReportOptions = ReportOptions()  # noqa: RUF009


def run(request: Request, job: Job) -> bool:
    """Returns False if a signal stopped the run. After an error nothing is cleaned up here: the ranks may be out of
    step, and the job ends the process."""
    config = request.config
    layout = choose_layout(config, this_device())
    if not request.evaluate:
        require_trainable(config)
    elif not config.dataloader.val:
        raise UserError("dataloader.val: is required for --evaluate.")
    _tune_kernels(config.solver.deterministic)
    cleanup = ExitStack()
    cleanup.callback(layout.close)
    job.on_failure(lambda _: layout.close())
    folder = RunFolder(request.folder)
    cleanup.callback(folder.close)
    job.on_failure(folder.record_failure)
    finished = (_evaluate if request.evaluate else _train)(request, layout, folder, job, cleanup)
    ranks.barrier()
    job.relax()
    cleanup.close()
    return finished


def _train(request: Request, layout: Layout, folder: RunFolder, job: Job, cleanup: ExitStack) -> bool:
    config, solver = request.config, request.config.solver
    if folder.holds_a_run and not request.resume:
        remedy = "Continue that with --auto_resume, or choose another --name."
        raise UserError(f"{folder.location} is already in use: it holds a run. {remedy}")
    if folder.holds_a_run and not folder.steps:
        raise UserError(f"{folder.location} holds weights but no checkpoint to go on from. Choose another --name.")
    folder.require_shared()
    weights = open_weights(request.load_path) if request.load_path and not folder.steps else None
    assembly = assemble(config, pretrained=not folder.steps)
    batches = batch_layout(config.dataloader, assembly.task.sample_group)
    steps_per_epoch = len(assembly.train_set) // batches.global_batch_size
    total_steps = solver.max_iterations or (solver.max_epochs or 0) * steps_per_epoch
    image_size = _image_size(config, total_steps)
    loader = cleanup.enter_context(closing(_train_loader(config, assembly, batches, layout, image_size)))
    schedules = _schedules(config, layout, total_steps, steps_per_epoch)
    identity = describe_run(config, assembly)
    trainer = cleanup.enter_context(closing(Trainer(assembly.task, solver, layout, batches)))
    keeper = Keeper(folder, trainer, schedules, identity, solver, job)
    cleanup.callback(keeper.saver.close)
    job.on_failure(lambda failure: keeper.saver.linger(failure.grace_seconds))

    progress = Progress()
    if folder.steps:
        resumed = resume(folder.shelf, folder.steps, trainer.state, identity, request.accept_changes)
        keeper.resumed_at(progress := resumed.progress)
        for name, schedule in schedules.items():
            schedule.state = resumed.schedules[name]
    elif weights:
        load_weights(weights, trainer.state, whole=False)
    del weights  # it keeps its file mapped

    folder.begin(
        config, trainer.learners[MAIN].deepspeed_json, assembly.classes, progress.step, progress.evaluated_step
    )
    log.info(_plan(assembly, layout, batches, total_steps, folder))
    reporter = Reporter(folder, request.report, layout.device, layout.precision.name, batches.global_batch_size)
    reporter.start(progress.step, total_steps, steps_per_epoch, image_size)
    job.on_failure(lambda _: reporter.close())
    evaluator = _evaluator(config, assembly, trainer, job, cleanup)
    calibration = _calibration_batches(config, assembly, batches, layout, cleanup)
    loop = Loop(
        config, trainer, schedules, loader, total_steps, evaluator, calibration, keeper, reporter, job, progress
    )
    _begin_watching(job, solver.stall_timeout)
    if finished := loop.run():
        keeper.export_final(progress)
    reporter.finish(_summary("finished" if finished else "stopped", progress, batches))
    return finished


def _evaluate(request: Request, layout: Layout, folder: RunFolder, job: Job, cleanup: ExitStack) -> bool:
    config = request.config
    own = not request.load_path or (request.resume and folder.steps)
    if own and not folder.holds_a_run:
        raise UserError(f"--evaluate needs weights, but {folder.location} has none and no --load_path was given.")
    weights = open_weights(folder.location if own or not request.load_path else request.load_path)
    assembly = assemble(config, pretrained=False)
    batch = config.dataloader.eval_batch_size or _evaluation_batch(config)
    batches = BatchLayout(ranks.rank(), ranks.world_size(), batch * ranks.world_size(), batch)
    solver = config.solver.model_copy(update={"ema": None})
    trainer = cleanup.enter_context(closing(Trainer(assembly.task, solver, layout, batches)))
    load_weights(weights, trainer.state, whole=True)
    if not folder.holds_a_run:
        folder.begin(config, trainer.learners[MAIN].deepspeed_json, assembly.classes, 0, -1)
    reporter = Reporter(folder, request.report, layout.device, layout.precision.name, batches.global_batch_size)
    evaluator = _evaluator(config, assembly, trainer, job, cleanup)
    assert evaluator
    _begin_watching(job, solver.stall_timeout)
    try:
        reporter.finish_evaluation(evaluator.metrics(), str(weights.origin))
    except StopRequestedError:
        return False
    return True


def require_trainable(config: Config) -> None:
    """What can be checked before anything is built or written."""
    solver, loader = config.solver, config.dataloader
    if not loader.train:
        raise UserError("dataloader.train: is required.")
    if not (solver.max_epochs or solver.max_iterations):
        raise UserError("solver: give max_epochs or max_iterations.")
    batch_layout(loader)
    for key, part in optimizations(solver).values():
        optimizer_recipe(f"{key}.optimizer", part.optimizer)
        resolve(f"{key}.scheduler", part.scheduler, SCHEDULES, positional=1)


def _begin_watching(job: Job, stall_timeout: float) -> None:
    gc.freeze()  # all that has been built stays, so the collector need not go through it again and again
    gc.enable()
    job.watch(stall_timeout)


def _tune_kernels(deterministic: bool) -> None:
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def _schedules(config: Config, layout: Layout, total_steps: int, steps_per_epoch: int) -> dict[str, Constant]:
    schedules = {}
    for name, (key, part) in optimizations(config.solver).items():
        rate = base_rate(optimizer_recipe(f"{key}.optimizer", part.optimizer))
        if name == MAIN:
            layout.user_json.merge_schedule(config, total_steps, rate)
        recipe = resolve(f"{key}.scheduler", part.scheduler, SCHEDULES, positional=1)
        schedules[name] = recipe.build(Horizon(total_steps, steps_per_epoch, rate))
    return schedules


def _image_size(config: Config, total_steps: int) -> Callable[[int], int] | None:
    sizes = config.dataloader.progressive_sizes
    return (lambda step: sizes[min(step * len(sizes) // total_steps, len(sizes) - 1)]) if sizes else None


def _train_loader(
    config: Config, assembly: Assembly, batches: BatchLayout, layout: Layout, image_size: Callable[[int], int] | None
) -> TrainLoader:
    return TrainLoader(
        assembly.train_set,
        batches,
        seed=config.seed,
        device=layout.device,
        num_workers=config.dataloader.num_workers,
        local_ranks=ranks.local_ranks(),
        shuffle=config.dataloader.shuffle,
        image_size=image_size,
    )


def _calibration_batches(
    config: Config, assembly: Assembly, batches: BatchLayout, layout: Layout, cleanup: ExitStack
) -> Callable[[int], Iterator[Any]] | None:
    if not (samples := config.solver.precise_bn_samples):
        return None
    loader = cleanup.enter_context(closing(_train_loader(config, assembly, batches, layout, None)))
    count = math.ceil(samples / batches.global_batch_size)
    return lambda step: (batch for update in loader.updates(step, step + count) for batch in update.micro_batches)


def _evaluation_batch(config: Config) -> int:
    loader = config.dataloader
    if loader.micro_batch_size != "auto":
        return loader.micro_batch_size
    return math.ceil((loader.global_batch_size or 32) / ranks.world_size())


def _evaluator(config: Config, assembly: Assembly, trainer: Trainer, job: Job, cleanup: ExitStack) -> Evaluator | None:
    if assembly.val_set is None:
        return None
    loader = EvalLoader(
        assembly.val_set,
        rank=ranks.rank(),
        world_size=ranks.world_size(),
        batch_size=config.dataloader.eval_batch_size or _evaluation_batch(config),
        device=trainer.layout.device,
        num_workers=config.dataloader.num_workers,
        local_ranks=ranks.local_ranks(),
        seed=config.seed,
    )
    return Evaluator(trainer, cleanup.enter_context(closing(loader)), job, config.dataloader.max_unreadable_share)


def _plan(assembly: Assembly, layout: Layout, batches: BatchLayout, total_steps: int, folder: RunFolder) -> str:
    parameters = sum(getattr(p, "ds_numel", p.numel()) for p in assembly.task.model.parameters())
    return (
        f"Training {parameters:,} parameters on {layout}, in {folder.location}\n"
        f"{len(assembly.train_set):,} samples, {total_steps:,} updates of {batches.global_batch_size} "
        f"(micro-batch {batches.micro_batch_size}, accumulation {batches.accumulation})"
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

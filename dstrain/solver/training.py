"""Setting up a training run, and leaving its folder complete."""

import gc
import logging
from contextlib import ExitStack, closing
from typing import Any

import torch

from dstrain.checkpoint.weights import open_weights
from dstrain.config.schema import Config
from dstrain.config.sizes import in_units
from dstrain.config.targets import resolve
from dstrain.data.loader import BatchLayout
from dstrain.engine.agreement import OutOfMemoryEverywhereError
from dstrain.engine.layout import Layout
from dstrain.ops import ranks
from dstrain.report.folder import RunFolder
from dstrain.solver.evaluation import highest_is_best
from dstrain.solver.identity import describe_run
from dstrain.solver.keeper import Keeper
from dstrain.solver.loaders import Loaders
from dstrain.solver.loop import Loop
from dstrain.solver.optimizers import Part, base_rate
from dstrain.solver.planning.decision import record
from dstrain.solver.planning.options import Option
from dstrain.solver.progress import Progress
from dstrain.solver.restoring import resume, start_afresh
from dstrain.solver.schedules import SCHEDULES, Constant, Horizon
from dstrain.solver.services import SolverServices
from dstrain.solver.setup import Setup, set_up
from dstrain.solver.work import Work
from dstrain.tasks import Phase
from dstrain.tasks.base import MAIN

_COMPILED = {"none": "", "blocks": ", compiled", "cuda graph": ", compiled into a CUDA graph"}

log = logging.getLogger(__name__)


def train(work: Work, phase: Phase) -> bool:
    """Returns False if a signal stopped the run. If the first update runs out of memory, a leaner plan is tried."""
    work.folder.require_fit_for_training(work.request.resume)
    plans: list[Option] = []
    while True:
        cleanup = work.job.cleanup.enter_context(ExitStack())
        try:
            return _train(work, phase, plans, cleanup)
        except OutOfMemoryEverywhereError as error:
            log.warning(f"The first update ran out of memory, so the run starts again with a leaner plan: {error}")
        cleanup.close()
        gc.collect()  # the engines are full of cycles
        torch.cuda.empty_cache()


def _train(work: Work, phase: Phase, plans: list[Option], cleanup: ExitStack) -> bool:
    """One attempt. It adds its plan to `plans`, and all that it opens to `cleanup`."""
    request, layout, folder, job = work.request, work.layout, work.folder, work.job
    config, solver = request.config, request.config.solver
    weights = open_weights(request.load_path) if request.load_path and not folder.steps else None
    earlier, failed = folder.location if folder.steps else None, plans[-1] if plans else None
    setup = set_up(config, work.parts, layout, earlier, pretrained=not earlier, failed=failed)
    plans.append(setup.plan)
    assembly, batches = setup.assembly, setup.batches
    history: dict[str, Any] = {
        "update_seconds": setup.plan.seconds,
        "folder": folder.location,
        "resumed": bool(earlier),
    }
    loaders = Loaders(config, assembly.train_set, assembly.val_set, batches, layout.device, **history)
    cleanup.callback(loaders.close)
    schedules = _schedules(config, work.parts, layout, loaders)
    if loaders.val is not None:
        highest_is_best(assembly.task, solver)  # refuses a metric of unknown direction before training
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
        start_afresh(trainer, weights, whole=phase.trains, fresh=config.fresh_weights)
    del weights  # it keeps its file mapped
    assembly.task.solver = SolverServices(config, assembly, trainer, job, request.folder, folder.location)
    assembly.task.before_training()
    if phase.work:
        phase.work(assembly.task)

    work.describe(trainer, assembly, progress)
    record(setup.planner, setup.plan, folder.location)
    loaders.record()
    log.info(_announcement(setup, loaders.total_steps, folder))
    reporter = work.reporter(batches)
    reporter.start(progress.step, loaders.total_steps, loaders.steps_per_epoch, loaders.image_size)
    cleanup.callback(reporter.close)
    cleanup.callback(job.on_failure(lambda failure: keeper.saver.linger(failure.grace_seconds)))
    cleanup.callback(job.on_failure(lambda _: reporter.close()))
    work.begin()
    if finished := Loop(config, trainer, schedules, loaders, keeper, reporter, job, progress).run():
        keeper.export_final(progress)
        ranks.barrier()
        assembly.task.after_training()
    summary = _summary("finished" if finished else "stopped", progress, batches)
    reporter.finish(assembly.task.summary_entries() | summary)
    return finished


def _schedules(config: Config, parts: dict[str, Part], layout: Layout, loaders: Loaders) -> dict[str, Constant]:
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
        f"Training {parameters:,} parameters on {layout}{_COMPILED[setup.plan.compilation]}, in {folder.location}\n"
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

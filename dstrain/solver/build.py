"""From a config to the objects of a run: the task and its data, the plan, the engine and the trainer."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.saver import Saver
from dstrain.config.schema import Config
from dstrain.config.targets import resolve
from dstrain.data.images.base import ImageSet
from dstrain.data.loader import BatchLayout
from dstrain.distributed import ranks
from dstrain.distributed.watchdog import JobMonitor
from dstrain.engine.layout import Layout
from dstrain.engine.parameters import freeze_parts
from dstrain.engine.prepare import Preparation
from dstrain.engine.sharded_build import fill, lacks_values, sharded_build
from dstrain.engine.task_engine import TaskEngine
from dstrain.errors import UserError
from dstrain.heap import keep_freed_memory
from dstrain.optim.optimizers import base_rate, parts_of
from dstrain.optim.schedulers import Horizon, scheduler_target
from dstrain.report.folder import RunFolder
from dstrain.report.writer import MetricWriter
from dstrain.solver.batches import run_length
from dstrain.solver.callbacks import Callback
from dstrain.solver.callbacks.checkpointing import Checkpointing
from dstrain.solver.callbacks.evaluation import EarlyStopping, Evaluation, is_highest_best
from dstrain.solver.callbacks.logging import Logging, Previews
from dstrain.solver.callbacks.profiling import Profiling
from dstrain.solver.image_loading import device_bytes
from dstrain.solver.loaders import Loaders
from dstrain.solver.planning.decision import decide
from dstrain.solver.planning.hardware import this_hardware
from dstrain.solver.planning.options import Option
from dstrain.solver.planning.planner import Planner
from dstrain.solver.planning.preparation import preparation_for
from dstrain.solver.request import Request
from dstrain.solver.task_and_data import TaskAndData, build_task_and_data
from dstrain.solver.trainer import Trainer


@dataclass(frozen=True)
class PlannedTask:
    """A task that is built and planned, but not yet on its devices."""

    data: TaskAndData
    planner: Planner
    plan: Option
    layout: Layout
    batches: BatchLayout
    preparation: Preparation


def build_and_plan(
    config: Config,
    layout: Layout,
    *,
    trains: bool,
    resumed: Location | None = None,
    classes: list[str] | None = None,
    failed: Option | None = None,
) -> PlannedTask:
    """Builds the task and its data, and chooses what `auto` leaves open.

    Args:
        trains: False if the task is only evaluated.
        resumed: The folder of the run that is continued.
        classes: Those of trained weights, by which the labels are then numbered.
        failed: A plan that has just run out of memory.
    """
    limit = config.solver.memory_limit
    data = _build_sharded(config, layout, pretrained=trains and not resumed, resumed=resumed, classes=classes)
    task, never_training = data.task, freeze_parts(data.task, config.solver)
    for split, dataset in data.given_sets.items():
        # Under a limit on the process, a cache would grow into the memory that the plan gives away.
        useful = trains and _is_read_again(split, config, data) and not (limit and layout.device.type == "cpu")
        if isinstance(dataset, ImageSet) and dataset.cache == "auto" and not useful:
            dataset.cache = False
    sizes = [p.nbytes // (ranks.world_size() if lacks_values(p) else 1) for p in task.parameters() if not p.is_meta]
    hardware = this_hardware(layout.device, limit, sum(sizes) + sum(buffer.nbytes for buffer in task.buffers()))
    if trains and hardware.on_gpu:
        kept = device_bytes(config, data.train_set, data.val_set, layout.device, layout.dims)
        hardware = replace(hardware, in_use=kept)

    planner = Planner(config, data, layout, hardware)
    plan = decide(planner, resumed, failed) if trains else ranks.from_first(planner.options()[0])
    if plan.lean_heap:
        keep_freed_memory(False)
    preparation = preparation_for(planner, plan, resumed=bool(resumed)) if trains else Preparation()
    preparation = replace(preparation, sync_bn=config.solver.sync_bn or task.sync_bn, never_training=never_training)
    dims, total = layout.dims, config.dataloader.global_batch_size or 0
    batches = BatchLayout(dims.data_rank, dims.data_size, total, plan.micro_batch_size)
    return PlannedTask(data, planner, plan, planner.layout_of(plan), batches, preparation)


def build_engine(config: Config, planned: PlannedTask, job: JobMonitor, cleanup: ExitStack) -> TaskEngine:
    """Puts the task on its devices. Make any loaders first, so that their workers are forked from a small process."""
    cleanup.callback(planned.layout.close)
    cleanup.callback(job.on_failure(lambda _: planned.layout.close()))
    engine = TaskEngine(planned.data.task, config.solver, planned.layout, planned.batches, planned.preparation)
    return cleanup.enter_context(closing(engine))


def build_trainer(
    config: Config,
    planned: PlannedTask,
    folder: RunFolder,
    job: JobMonitor,
    cleanup: ExitStack,
    identity: dict[str, Any],
) -> Trainer:
    """A trainer with the user's callbacks, then evaluation and saving. All that it opens is added to `cleanup`."""
    data, layout, solver = planned.data, planned.layout, config.solver
    loaders = Loaders(config, data, planned.batches, layout.device, planned.plan.seconds, folder)
    cleanup.callback(loaders.close)
    layout.user_json.require_run_length(loaders.total_steps)
    horizon = partial(Horizon, loaders.total_steps, loaders.steps_per_epoch)
    schedulers = {
        name: scheduler_target(part.key, part.settings).build(horizon(base_rate(part.optimizer)))
        for name, part in parts_of(solver).items()
    }
    callbacks = _users_callbacks(config)
    engine = build_engine(config, planned, job, cleanup)

    buffer = planned.plan.save_buffer if solver.save_buffer is None else solver.save_buffer
    saver = cleanup.enter_context(closing(Saver(folder.store, buffer, pin=layout.device.type == "cuda", tick=job.tick)))
    cleanup.callback(job.on_failure(lambda failure: saver.wait_for_save(failure.grace_seconds)))
    checkpointing = Checkpointing(saver, identity)
    if solver.early_stopping:
        callbacks["early stopping"] = EarlyStopping(solver.early_stopping)
    callbacks |= {"evaluation": Evaluation(checkpointing.save), "checkpointing": checkpointing}
    trainer = Trainer(config, data.task, engine, loaders, schedulers, folder, job, callbacks)
    if loaders.val is not None:
        is_highest_best(trainer)  # refuses a metric of unknown direction before training
    return trainer


def build_reporting(request: Request, trainer: Trainer, cleanup: ExitStack) -> dict[str, Callback]:
    """The callbacks that write to the run's folder and the trackers, which only a run that goes ahead may open."""
    writer = MetricWriter(trainer.folder, request.trackers, request.tensorboard, trainer.state.step)
    logging = cleanup.enter_context(closing(Logging(writer, 1 if request.debug else request.log_frequency)))
    cleanup.callback(trainer.job.on_failure(lambda _: logging.close()))
    return {"logging": logging, "previews": Previews(writer)} | ({"profiling": Profiling()} if request.profile else {})


def _users_callbacks(config: Config) -> dict[str, Callback]:
    """Each is named by its target, under which its state is saved. Those of one class are numbered in their order."""
    callbacks: dict[str, Callback] = {}
    for number, given in enumerate(config.callbacks):
        if not isinstance(callback := resolve(f"callbacks.{number}", given, {}).build(), Callback):
            raise UserError(f"callbacks.{number}.target: {given.target} is not a subclass of dstrain.Callback.")
        earlier = sum(other.target == given.target for other in config.callbacks[:number])
        callbacks[f"{given.target} {earlier + 1}" if earlier else given.target] = callback
    return callbacks


def _is_read_again(split: str, config: Config, data: TaskAndData) -> bool:
    epoch, total = run_length(config, len(data.train_set))
    return total > epoch if split == "train" else bool(config.solver.ema) or total > config.solver.eval_interval(epoch)


def _build_sharded(config: Config, layout: Layout, **options: Any) -> TaskAndData:
    """Before the stage is chosen, a model is sharded only once it is too large to be held whole."""
    hardware, hollowed = this_hardware(layout.device, config.solver.memory_limit), list[Tensor]()
    whole = 0 if layout.stage == 3 else min(hardware.host_memory, hardware.memory) // 4
    if layout.stage == 3 and not hardware.on_gpu:
        keep_freed_memory(False)
    data = build_task_and_data(config, building=partial(sharded_build, whole, hollowed), **options)
    own = set(data.task.parameters())
    for parameter in hollowed:
        if parameter not in own:  # such as a teacher that is kept in a list, out of the checkpoints
            fill(parameter)
    return data

"""From a config to a task that is built and planned, and from there to its trainer."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from dstrain.checkpoint.location import Location
from dstrain.config.schema import Config
from dstrain.data.images import ImageSet
from dstrain.data.loader import BatchLayout
from dstrain.engine.heap import keep_freed_memory
from dstrain.engine.layout import Layout
from dstrain.engine.parameters import require_plain_parameters
from dstrain.engine.prepare import Preparation
from dstrain.engine.sharded_build import fill, is_hollow, sharded_build
from dstrain.errors import UserError, name_some, suggest
from dstrain.ops import ranks
from dstrain.solver.assembly import Assembly, assemble
from dstrain.solver.batches import run_length
from dstrain.solver.groups import freeze
from dstrain.solver.image_loading import device_bytes
from dstrain.solver.optimizers import Part
from dstrain.solver.planning.decision import decide
from dstrain.solver.planning.hardware import this_hardware
from dstrain.solver.planning.options import Option
from dstrain.solver.planning.planner import Planner
from dstrain.solver.planning.preparation import preparation_for
from dstrain.solver.trainer import Trainer
from dstrain.tasks import Task
from dstrain.tasks.base import outside_parts


@dataclass(frozen=True)
class Setup:
    planner: Planner
    plan: Option
    batches: BatchLayout
    never_training: list[nn.Module]
    preparation: Preparation

    @property
    def assembly(self) -> Assembly:
        return self.planner.assembly

    def trainer(self) -> Trainer:
        task, planner = self.assembly.task, self.planner
        solver, layout = planner.config.solver, planner.layout
        return Trainer(task, solver, planner.parts, layout, self.batches, self.preparation, self.never_training)


def set_up(
    config: Config,
    parts: dict[str, Part],
    layout: Layout,
    resumed: Location | None,
    pretrained: bool,
    trains: bool = True,
    classes: list[str] | None = None,
    failed: Option | None = None,
) -> Setup:
    """`layout` becomes the one that the plan chooses. `classes` are those of trained weights, and `failed` is a plan
    that has just run out of memory."""
    limit = config.solver.memory_limit
    assembly = _assemble_sharded(config, layout, pretrained=pretrained, resumed=resumed, classes=classes)
    never_training = prepare(assembly.task, parts)
    for split, dataset in assembly.given_sets.items():
        # Under a limit on the process, a cache would grow into the memory that the plan gives away.
        useful = trains and _is_read_again(split, config, assembly) and not (limit and layout.device.type == "cpu")
        if isinstance(dataset, ImageSet) and dataset.cache == "auto" and not useful:
            dataset.cache = False
    weight_bytes = sum(
        p.nbytes // ranks.world_size() if is_hollow(p) else p.nbytes
        for p in assembly.task.parameters()
        if not p.is_meta
    )
    hardware = this_hardware(layout.device, limit, weight_bytes + sum(b.nbytes for b in assembly.task.buffers()))
    if trains and hardware.on_gpu:
        hardware = replace(hardware, in_use=device_bytes(config, assembly.train_set, assembly.val_set, layout.device))
    planner = Planner(config, assembly, parts, layout, hardware)
    plan = decide(planner, resumed, failed) if trains else ranks.from_first(planner.options()[0])
    layout.become(planner.layout_of(plan))
    if plan.lean_heap:
        keep_freed_memory(False)
    total = config.dataloader.global_batch_size or 0
    batches = BatchLayout(ranks.rank(), ranks.world_size(), total, plan.micro_batch_size)
    sync_bn = config.solver.sync_bn or assembly.task.sync_bn
    preparation = replace(
        preparation_for(planner, plan, resumed=bool(resumed)) if trains else Preparation(), sync_bn=sync_bn
    )
    return Setup(planner, plan, batches, never_training, preparation)


def _is_read_again(split: str, config: Config, assembly: Assembly) -> bool:
    epoch, total = run_length(config, len(assembly.train_set))
    return total > epoch if split == "train" else bool(config.solver.ema) or total > config.solver.eval_interval(epoch)


def _assemble_sharded(config: Config, layout: Layout, **options: Any) -> Assembly:
    """Before the stage is chosen, a model is sharded only once it is too large to be held whole."""
    hardware, hollowed = this_hardware(layout.device, config.solver.memory_limit), list[Tensor]()
    whole = 0 if layout.stage == 3 else min(hardware.host_memory, hardware.memory) // 4
    if layout.stage == 3 and not hardware.on_gpu:
        keep_freed_memory(False)
    assembly = assemble(config, building=partial(sharded_build, whole, hollowed), **options)
    own = set(assembly.task.parameters())
    for parameter in hollowed:
        if parameter not in own:  # such as a teacher that is kept in a list, out of the checkpoints
            fill(parameter)
    return assembly


def prepare(task: Task, parts: dict[str, Part]) -> list[nn.Module]:
    """Settle what is trained. Returns the modules that stay in evaluation mode: frozen norm layers, and frozen modules
    that the task or the model has put into that mode, such as a teacher."""
    require_plain_parameters(task)
    modules = task.parts()
    for name in modules.keys() ^ parts.keys():
        problem = "is required by this task." if name in modules else f"unknown key. {suggest(name, modules)}"
        raise UserError(f"solver.parts.{name}: {problem}")
    norms = [
        n for name, part in parts.items() for n in freeze(f"{part.key}.freeze", modules[name], part.settings.freeze)
    ]
    if strays := [name for name, parameter in outside_parts(task).items() if parameter.requires_grad]:
        raise UserError(f"task: no optimizer trains {name_some(strays)}. Freeze them, or list them in parts().")
    set_apart = [
        child for parent in task.modules() if parent.training for child in parent.children() if not child.training
    ]
    return norms + [module for module in set_apart if not any(p.requires_grad for p in module.parameters())]

"""From a config to a task that is built and planned, and from there to its trainer."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from dstrain.checkpoint.location import Location
from dstrain.config.schema import Config
from dstrain.data.images import ImageSet
from dstrain.data.loader import BatchLayout
from dstrain.engine.heap import keep_freed_memory
from dstrain.engine.layout import Layout
from dstrain.engine.sharded_build import fill, is_hollow, sharded_build
from dstrain.errors import UserError, name_some, suggest
from dstrain.ops import accelerate, ranks
from dstrain.solver.assembly import Assembly, assemble
from dstrain.solver.batches import run_length
from dstrain.solver.groups import freeze
from dstrain.solver.optimizers import Part
from dstrain.solver.planning.decision import decide
from dstrain.solver.planning.hardware import this_hardware
from dstrain.solver.planning.options import Option
from dstrain.solver.planning.planner import Planner
from dstrain.solver.trainer import Trainer
from dstrain.tasks import Task
from dstrain.tasks.base import outside_parts


@dataclass(frozen=True)
class Setup:
    planner: Planner
    plan: Option
    batches: BatchLayout
    frozen_norms: list[nn.Module]

    @property
    def assembly(self) -> Assembly:
        return self.planner.assembly

    def trainer(self) -> Trainer:
        planner = self.planner
        solver = planner.config.solver.model_copy(
            update={"activation_checkpointing": self.plan.activation_checkpointing}
        )
        return Trainer(self.assembly.task, solver, planner.parts, planner.layout, self.batches, self.frozen_norms)


def set_up(
    config: Config,
    parts: dict[str, Part],
    layout: Layout,
    resumed: Location | None,
    pretrained: bool,
    trains: bool = True,
    classes: list[str] | None = None,
) -> Setup:
    """With `deepspeed: auto`, `layout` becomes the one that is chosen. `classes` are those of trained weights."""
    limit = config.solver.memory_limit
    assembly = _assemble_sharded(config, layout, pretrained=pretrained, resumed=resumed, classes=classes)
    frozen_norms = prepare(assembly.task, parts)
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
    planner = Planner(config, assembly, parts, layout, hardware, layout.device)
    plan = decide(planner, resumed) if trains else ranks.from_first(planner.options()[0])
    if config.deepspeed == "auto":
        layout.become(layout.as_bundled(plan.deepspeed))
    if plan.lean_heap:
        keep_freed_memory(False)
    total = config.dataloader.global_batch_size or 0
    batches = BatchLayout(ranks.rank(), ranks.world_size(), total, plan.micro_batch_size)
    return Setup(planner, plan, batches, frozen_norms)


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
    """Settle what is trained and by which operators. Returns the norm layers whose statistics stand still."""
    modules = task.parts()
    for name in modules.keys() ^ parts.keys():
        problem = "is required by this task." if name in modules else f"unknown key. {suggest(name, modules)}"
        raise UserError(f"solver.parts.{name}: {problem}")
    norms = [
        n for name, part in parts.items() for n in freeze(f"{part.key}.freeze", modules[name], part.settings.freeze)
    ]
    if strays := [name for name, parameter in outside_parts(task).items() if parameter.requires_grad]:
        raise UserError(f"task: no optimizer trains {name_some(strays)}. Freeze them, or list them in parts().")
    accelerate(task)
    return norms

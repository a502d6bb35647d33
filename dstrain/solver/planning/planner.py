"""The best option of each layout that a config allows, and the choice among them."""

import logging
import math
from dataclasses import dataclass

import torch

from dstrain.config.schema import Config
from dstrain.config.sizes import in_units
from dstrain.engine.footprint import Elements, Footprint, footprint
from dstrain.engine.layout import Layout
from dstrain.engine.sharded_build import is_hollow
from dstrain.errors import UserError, first_line
from dstrain.ops.batch_norm import batch_norms
from dstrain.solver.assembly import Assembly
from dstrain.solver.batches import batch_layout, run_length
from dstrain.solver.optimizers import Part, state_slots
from dstrain.solver.planning.hardware import Hardware
from dstrain.solver.planning.options import MARGIN, Costs, Option
from dstrain.solver.planning.workload import Workload, measure, sample_batch
from dstrain.tasks import Step
from dstrain.tasks.base import MAIN, outside_parts

# Up to here the measured pass runs on a real copy of the weights, which works for any model.
_REAL_BYTES = 2**28
_FAR_STEP = 10**9

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Planner:
    config: Config
    assembly: Assembly
    parts: dict[str, Part]
    layout: Layout
    hardware: Hardware
    device: torch.device
    """Where the pass is measured."""

    def options(self, every_layout: bool = False) -> list[Option]:
        """The chosen one first. The plain layout needs no rival if it fits as it is."""
        workload, found = self._workload(), []
        for name in self._layout_names():
            found.append(self._best(self._costs(name, workload)))
            if self.is_plain(found[0]) and not every_layout:
                break
        return sorted(found, key=_rank)

    def is_plain(self, option: Option) -> bool:
        """Whether it fits with nothing given up that the config left open."""
        recomputes = option.activation_checkpointing not in ("none", self.config.solver.activation_checkpointing)
        return option.fits and option.micro_batch_size == self._micro_batches()[0] and not recomputes

    def _layout_names(self) -> list[str]:
        """Stages 0 and 1 come first: they are right for any model, even one whose ranks take different branches."""
        if self.config.deepspeed != "auto":
            return [self.config.deepspeed if isinstance(self.config.deepspeed, str) else "given"]
        sharded = ["zero1", "zero2", "zero3"] if self.hardware.ranks > 1 else []
        return (
            [*(sharded or ["zero0"]), "zero2_offload", "zero3_offload"] if self.hardware.on_gpu else ["zero0", *sharded]
        )

    def _micro_batches(self) -> list[int]:
        loader, group = self.config.dataloader, self.assembly.task.sample_group
        largest = batch_layout(loader, group, self.hardware.ranks).micro_batch_size
        if loader.micro_batch_size != "auto":
            return [largest]
        least = 2 if batch_norms(self.assembly.task) and largest > 1 else 1
        return [size for size in range(largest, least - 1, -1) if largest % size == 0 and size % group == 0]

    def _best(self, costs: Costs) -> Option:
        solver, found = self.config.solver, []
        for micro in self._micro_batches():
            found.append(option := costs.option(micro, solver.activation_checkpointing, solver.compile))
            if option.fits and option.activation_checkpointing == "none":
                break  # a smaller one is only slower
        return min(found, key=_rank)

    def _costs(self, name: str, workload: Workload) -> Costs:
        config, task, count = self.config, self.assembly.task, self.hardware.ranks
        layout = self.layout.as_bundled(name) if config.deepspeed == "auto" else self.layout
        elements = {part: Elements.of(module) for part, module in task.parts().items()}
        state = Footprint(sum(tensor.nbytes for tensor in [*outside_parts(task).values(), *task.buffers()]))
        for part, counted in elements.items():
            slots, averaged = state_slots(self.parts[part].optimizer), part == MAIN and bool(config.solver.ema)
            state += footprint(counted, layout.zero, count, *layout.widths, slots, averaged, not self.hardware.on_gpu)
        share = (config.dataloader.global_batch_size or 0) // count
        normalises = bool(batch_norms(task))
        return Costs(
            name,
            layout,
            state,
            list(elements.values()),
            workload,
            self.hardware,
            share,
            normalises,
            self._saves_midway(),
            limited=bool(config.solver.memory_limit),
        )

    def _saves_midway(self) -> bool:
        solver, dataset = self.config.solver, self.assembly.train_set
        if not (solver.max_iterations and hasattr(dataset, "__len__")):
            return True
        epoch, total = run_length(self.config, len(dataset))
        return total > (solver.save_iterations or min(epoch, 100))

    def _workload(self) -> Workload:
        task, loader = self.assembly.task, self.config.dataloader
        dataset = self.assembly.val_set if self.assembly.train_set is None else self.assembly.train_set
        samples = min(math.lcm(2, task.sample_group), self._micro_batches()[0])
        step = Step(self.config.solver.max_iterations or _FAR_STEP, 0, self.config.seed)  # late losses have begun
        weights = list(task.parameters())
        size = math.inf if any(map(is_hollow, weights)) else sum(weight.nbytes for weight in weights)
        tries = [True] if size <= _REAL_BYTES else [False, True] if size < self.hardware.memory / 4 else [False]
        for real in tries:
            try:
                batch = sample_batch(task, dataset, samples, max(loader.progressive_sizes, default=None), self.device)
                return measure(task, batch, samples, step, self.layout.precision, self.device, real=real)
            except Exception as error:  # a real fault comes up again in the first update
                cause = first_line(error)
        if self.config.solver.memory_limit:
            raise UserError(
                f"solver.memory_limit cannot be planned for, because a trial pass failed: {cause}\nWithout it, set "
                "dataloader.micro_batch_size and a budget for solver.activation_checkpointing."
            )
        log.info(f"The plan leaves out activations, because a trial pass failed: {cause}")
        return Workload()


def _rank(option: Option) -> tuple[bool, float]:
    return not option.fits, option.seconds if option.fits else option.peak


def table(options: list[Option]) -> str:
    header = ["layout", "micro-batch", "recomputation", "model state", "activations", "peak", "host", "time"]
    rows = [header] + [
        [
            option.deepspeed,
            str(option.micro_batch_size),
            in_units(kept) if isinstance(kept := option.activation_checkpointing, int) else kept,
            *(in_units(size) for size in (option.model_state, option.activations, option.peak)),
            in_units(option.host) if option.host else "-",
            f"{option.seconds / options[0].seconds:.2f}×" if option.fits else "too large",
        ]
        for option in options
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)


def shortfall(option: Option, hardware: Hardware) -> str:
    if option.peak * MARGIN <= hardware.memory:
        return (
            f"offload needs {in_units(option.host)} of host memory per rank, and has {in_units(hardware.host_memory)}"
        )
    needed = in_units(option.peak * MARGIN, math.ceil)
    return f"the leanest layout needs {needed} per rank, with its margin, and has {in_units(hardware.memory)}"

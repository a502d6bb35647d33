"""The best option of each layout that a config allows, and the choice among them."""

import math
from dataclasses import dataclass, field, replace

from torch import nn

from dstrain.config.schema import Config
from dstrain.config.sizes import in_units
from dstrain.data.source import Source
from dstrain.distributed import ranks
from dstrain.engine.footprint import Footprint, ParameterCounts, footprint
from dstrain.engine.layout import Layout
from dstrain.engine.sharded_build import lacks_values
from dstrain.errors import first_line
from dstrain.kernels.batch_norm import batch_norms
from dstrain.models.blocks import repeated_blocks
from dstrain.optim.optimizers import parts_of, state_slots
from dstrain.solver.batches import largest_micro_batch, run_length
from dstrain.solver.planning.hardware import Hardware
from dstrain.solver.planning.options import MARGIN, Costs, Option
from dstrain.solver.planning.workload import Workload, measure, sample_batch
from dstrain.solver.task_and_data import TaskAndData
from dstrain.tasks import Step, Task
from dstrain.tasks.base import MAIN, outside_parts

# Up to here the measured pass runs on a real copy of the weights, which works for any model.
_REAL_BYTES = 2**28
_FAR_STEP = 10**9
_SECONDS_TO_COMPILE, _COMPILING_SAVES = 15, 0.25


@dataclass(frozen=True)
class Planner:
    config: Config
    data: TaskAndData
    layout: Layout
    hardware: Hardware
    _workloads: dict[bool, Workload] = field(default_factory=dict)

    def options(self, every_layout: bool = False) -> list[Option]:
        """The chosen one first. The plain layout needs no rival if it fits as it is."""
        found = []
        for name in self._layout_names():
            found.append(self._best(self._costs(name, self._layout(name))))
            if self.is_plain(found[0]) and not every_layout:
                break
        return sorted(found, key=lambda option: option.preference)

    def layout_of(self, option: Option) -> Layout:
        return self._bundled(option.deepspeed).with_half_weights(option.half_weights or self.layout.weights == "half")

    def workload(self, layout: Layout) -> Workload:
        """Measured once for each type of weights. Rank 0's holds, so that all ranks recompute the same."""
        if (half := layout.precision.half_weights) not in self._workloads:
            self._workloads[half] = ranks.from_first(self._measure(layout))
        return self._workloads[half]

    def is_plain(self, option: Option) -> bool:
        """Whether it fits with nothing given up that the config left open."""
        recomputes = option.activation_checkpointing not in ("none", self.config.solver.activation_checkpointing)
        return option.fits and option.micro_batch_size == self.micro_batches()[0] and not recomputes

    def _layout_names(self) -> list[str]:
        """In the order of preference."""
        if self.config.deepspeed != "auto":
            return [self.config.deepspeed if isinstance(self.config.deepspeed, str) else "given"]
        if self.workload(self._layout("zero0")).written:
            return ["zero0"]  # the only stage on which a change by the model itself lasts
        sharded = ["zero1", "zero2", "zero3"] if self.hardware.ranks > 1 else []
        names = (
            [*(sharded or ["zero0"]), "zero2_offload", "zero3_offload"] if self.hardware.on_gpu else ["zero0", *sharded]
        )
        has_empty_weight = not all(weight.numel() for weight in self.data.task.parameters())
        below_three = has_empty_weight or self.workload(self._layout("zero0")).gradient_order == 2
        return [name for name in names if not (below_three and name.startswith("zero3"))]

    def _bundled(self, name: str) -> Layout:
        return self.layout.as_bundled(name) if self.config.deepspeed == "auto" else self.layout

    def _layout(self, name: str) -> Layout:
        """Settles `solver.weights: auto`. A model that fails with half weights, or changes its own, keeps fp32."""
        layout = self._bundled(name)
        whole, half = layout.with_half_weights(False), layout.with_half_weights(True)
        if layout.weights != "auto":
            return layout
        if not (layout.stage == 3 or _is_from_transformers(self.data.task.model)) or self.workload(half).written:
            return whole
        return whole if self.workload(half).failure and not self.workload(whole).failure else half

    def _compiles(self, costs: Costs) -> bool:
        """`auto` compiles on GPUs if the time that it saves pays for compiling each kind of block."""
        solver, task = self.config.solver, self.data.task
        if solver.compile != "auto":
            return solver.compile
        talks = self.hardware.ranks > 1 and costs.has_batch_norm and (solver.sync_bn or task.sync_bn)
        # A user's own samples may change in shape. The kernels would then depend on the shapes seen since the start.
        unrepeatable = solver.deterministic and not isinstance(self.data.train_set, Source)
        unusual = costs.workload.written or costs.workload.gradient_order
        if not (self.hardware.on_gpu and task.static_graph) or talks or unrepeatable or unusual:
            return False
        blocks = [block for part in task.parts().values() for block in repeated_blocks(part)]
        kinds = {(type(block), *(weight.shape for weight in block.parameters())) for block in blocks}
        seconds = self._updates() * costs.option(self.micro_batches()[0], "none").seconds
        return _COMPILING_SAVES * seconds > _SECONDS_TO_COMPILE * (1 + len(kinds))

    def _updates(self) -> float:
        if not hasattr(dataset := self.data.train_set, "__len__"):
            return self.config.solver.max_iterations or math.inf
        return run_length(self.config, len(dataset))[1]

    def micro_batches(self) -> list[int]:
        loader, group = self.config.dataloader, self.data.task.sample_group
        largest = largest_micro_batch(loader, self.layout.dims, group)
        if loader.micro_batch_size != "auto":
            return [largest]
        least = 2 if batch_norms(self.data.task) and largest > 1 else 1
        return [size for size in range(largest, least - 1, -1) if largest % size == 0 and size % group == 0]

    def _best(self, costs: Costs) -> Option:
        solver, found = self.config.solver, []
        sizes = self.micro_batches()
        # A budget below what recomputation can reach takes a smaller micro-batch, unless that changes what is learned.
        if isinstance(budget := solver.activation_checkpointing, int) and not costs.has_batch_norm:
            sizes = [size for size in sizes if costs.workload.activations(size).least <= budget] or sizes[-1:]
        for micro in sizes:
            found.append(option := costs.option(micro, solver.activation_checkpointing))
            if option.fits and not option.recomputed_tenths:
                break  # a smaller one is only slower
        return min(found, key=lambda option: option.preference)

    def _costs(self, name: str, layout: Layout) -> Costs:
        config, task, count = self.config, self.data.task, self.hardware.ranks
        state = Footprint(sum(tensor.nbytes for tensor in [*outside_parts(task).values(), *task.buffers()]))
        for part, settings in parts_of(config.solver).items():
            counted = ParameterCounts.of(task.parts()[part])
            slots, averaged = state_slots(settings.optimizer), part == MAIN and bool(config.solver.ema)
            state += footprint(counted, layout.zero, count, *layout.widths, slots, averaged, not self.hardware.on_gpu)
        share = (config.dataloader.global_batch_size or 0) // count
        costs = Costs(
            name,
            layout,
            state,
            self.workload(layout),
            self.hardware,
            share,
            bool(batch_norms(task)),
            self._saves_midway(),
            limited=bool(config.solver.memory_limit),
            compiled=False,
            may_replay=False,
        )
        # A task that makes up its costliest batch has batches of many shapes.
        steady = task.static_graph and type(task).sample_batch is Task.sample_batch
        may_replay = steady and self.hardware.on_gpu and count == 1
        return replace(costs, compiled=True, may_replay=may_replay) if self._compiles(costs) else costs

    def _saves_midway(self) -> bool:
        solver, dataset = self.config.solver, self.data.train_set
        if not (solver.max_iterations and hasattr(dataset, "__len__")):
            return True
        epoch, total = run_length(self.config, len(dataset))
        return total > (solver.save_iterations or min(epoch, 100))

    def _measure(self, layout: Layout) -> Workload:
        task, loader = self.data.task, self.config.dataloader
        dataset = self.data.val_set if self.data.train_set is None else self.data.train_set
        samples = min(math.lcm(2, task.sample_group), self.micro_batches()[0])
        step = Step(self.config.solver.max_iterations or _FAR_STEP, 0, self.config.seed)  # late losses have begun
        weights = list(task.parameters())
        size = math.inf if any(map(lacks_values, weights)) else sum(weight.nbytes for weight in weights)
        tries = [True] if size <= _REAL_BYTES else [False, True] if size < self.hardware.memory / 4 else [False]
        for real in tries:
            try:
                batch = sample_batch(task, dataset, samples, max(loader.progressive_sizes, default=None), layout.device)
                return measure(task, batch, samples, replace(step, shared={}, kept={}), layout, real=real)
            except Exception as error:  # a real fault comes up again in the first update
                cause = first_line(error)
        return Workload(failure=cause)


def _is_from_transformers(model: nn.Module) -> bool:
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return any(kind.__name__ == "PreTrainedModel" for kind in kinds)


def table(options: list[Option]) -> str:
    header = ["layout", "micro-batch", "recomputation", "model state", "activations", "peak", "host", "fits"]
    rows = [header] + [
        [
            option.deepspeed,
            str(option.micro_batch_size),
            in_units(kept) if isinstance(kept := option.activation_checkpointing, int) else kept,
            *(in_units(size) for size in (option.model_state, option.activations, option.peak)),
            in_units(option.host) if option.host else "-",
            "yes" if option.fits else "no",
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

"""A task on its devices: one DeepSpeed engine for each part that it trains, and the state that the parts share."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.config.schema import Solver
from dstrain.data.loader import BatchLayout
from dstrain.distributed import ranks
from dstrain.engine.agreement import CallOrder
from dstrain.engine.buffers import Buffers, apply_in_buckets
from dstrain.engine.ema import Ema
from dstrain.engine.layout import Layout
from dstrain.engine.part_engine import PartEngine
from dstrain.engine.placement import place
from dstrain.engine.prepare import Preparation, prepare_model
from dstrain.engine.replicated import ReplicatedEngine
from dstrain.engine.sharded import ShardedEngine
from dstrain.engine.state import State
from dstrain.engine.weight_writes import WriteGuard
from dstrain.optim.optimizers import parts_of
from dstrain.tasks.base import MAIN, Step, Task, outside_parts

T = TypeVar("T")


class StepResult(NamedTuple):
    grad_norm: Tensor
    """If it is not finite, the update was skipped."""
    loss_scale: float | None


class TaskEngine:
    """Places a task on its device, and runs its optimizer steps, hooks and inference."""

    def __init__(self, task: Task, solver: Solver, layout: Layout, batches: BatchLayout, settings: Preparation) -> None:
        self.task, self.layout, self.batches = task, layout, batches
        self.unset = [name for name, parameter in task.named_parameters() if parameter.is_meta]
        """Parameters that were built without values."""
        outside, several = outside_parts(task), layout.dims.data_size > 1
        for parameter in outside.values():
            place(parameter, layout.device)
        for buffer in task.buffers():
            buffer.data = buffer.data.to(layout.device)
        if several:
            apply_in_buckets([*task.buffers(), *outside.values()], ranks.broadcast)

        self._compiler = prepare_model(task, layout, settings)
        kind, parts = ShardedEngine if layout.stage else ReplicatedEngine, parts_of(solver)
        names = {parameter: name for name, parameter in task.named_parameters()}
        self.parts: dict[str, PartEngine] = {
            name: kind(module, parts[name], names, layout, batches) for name, module in task.parts().items()
        }
        inside = {name: parameter for parameter, name in names.items() if name not in outside}
        self.writes = WriteGuard(inside, layout, settings.written)
        self._calls = CallOrder(task, solver.stall_timeout / 2) if several and layout.stage == 3 else None
        self.buffers = Buffers(task, layout.dims)
        self.ema = Ema(self.parts[MAIN], self.buffers, solver.ema.decay) if solver.ema else None
        self.state = State(task, self.parts, self.buffers, self.ema)
        task.train()
        for module in settings.never_training:
            module.eval()

    def begin_epoch(self, step: Step) -> None:
        self._seed(step)
        self._call_hook("before_epoch", step, self.state.whole_weights)

    def begin_update(self, micro_batches: Sequence[Any], step: Step) -> None:
        self._seed(step)
        if self._compiler:
            self._compiler.begin_update()
        self._call_hook("before_update", micro_batches, step)

    def step(self, step: Step, rate_factors: dict[str, float]) -> StepResult:
        """Steps the optimizer of each part in `rate_factors`, and then updates the buffers and the EMA."""
        norms = [self.parts[part].step(factor) for part, factor in rate_factors.items()]
        norm = norms[0] if len(norms) == 1 else torch.stack(norms).norm()
        # The model has moved, even if another part overflowed.
        applied = self.parts[MAIN].applied if MAIN in rate_factors else norm.isfinite()
        if self.has_hook("after_update") and applied:
            self._call_hook("after_update", step, self.state.whole_weights)
        self.buffers.synchronise()
        self.buffers.keep_if(applied)  # the forward pass may have put NaN into running statistics
        if self.ema:
            self.ema.follow_buffers(applied)
        scale = self.parts[MAIN].loss_scale
        return StepResult(norm, scale.scale if scale.window else None)

    def infer(self, function: Callable[[], T]) -> T:
        """Calls `function` without gradients, in the run's precision. It may call the model on any ZeRO stage."""
        with torch.no_grad(), self.writes.around_inference():
            return self.parts[MAIN].run(function, around=self.in_call_order("inference"))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switches to evaluation mode. Afterwards each module is in the mode in which the task had it."""
        modes = {module: module.training for module in self.task.modules()}
        self.task.eval()
        try:
            yield
        finally:
            self.task.train(modes[self.task])
            for module, training in modes.items():
                module.training = training

    @contextmanager
    def training_only(self, part: str) -> Iterator[None]:
        """Freezes the other parts, so that a loss which runs through them gives them no gradient."""
        others: list[nn.Parameter] = [p for name, other in self.parts.items() if name != part for p in other.trained]
        for parameter in others:
            parameter.requires_grad_(False)
        yield
        for parameter in others:
            parameter.requires_grad_(True)

    def in_call_order(self, kind_of_pass: int | str) -> AbstractContextManager[None]:
        """A context for a forward pass, which under ZeRO-3 checks that all ranks call the same modules."""
        return self._calls.forward_pass(kind_of_pass) if self._calls else nullcontext()

    def has_hook(self, name: str) -> bool:
        """Whether the task overrides this method of `Task`."""
        return getattr(getattr(self.task, name), "__func__", None) is not getattr(Task, name)

    def close(self) -> None:
        for part in reversed(self.parts.values()):
            part.close()

    def _call_hook(self, name: str, *arguments: Any) -> None:
        if self.has_hook(name):
            with self.writes.around_hook(name):
                getattr(self.task, name)(*arguments)

    def _seed(self, step: Step) -> None:
        """Seeds the generators from the seed and the update number, so that no generator's state needs saving.

        torch's generator differs by rank. Python's and NumPy's do not, so a model that uses them to skip layers skips
        the same ones on all ranks.
        """
        dims = self.layout.dims
        common, *own = np.random.SeedSequence([step.seed, step.index]).generate_state(1 + dims.data_size).tolist()
        random.seed(common)
        np.random.seed(common)
        torch.default_generator.manual_seed(own[dims.data_rank])
        if self.layout.device.type == "cuda":
            torch.cuda.manual_seed(own[dims.data_rank])

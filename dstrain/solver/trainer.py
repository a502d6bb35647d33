"""A task on its engines: everything that one update needs, and the update itself.

An update only queues work on the device. Its results stay there as tensors until the loop logs them.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.config.schema import Solver
from dstrain.data.loader import BatchLayout
from dstrain.engine.agreement import CallOrder
from dstrain.engine.buffers import Buffers, together
from dstrain.engine.ema import Ema
from dstrain.engine.layout import Layout
from dstrain.engine.learner import Learner
from dstrain.engine.placement import place
from dstrain.engine.prepare import Preparation, prepare_model
from dstrain.engine.replicated import ReplicatedLearner
from dstrain.engine.sharded import ShardedLearner
from dstrain.engine.state import State
from dstrain.engine.weight_writes import WriteGuard
from dstrain.ops import ranks
from dstrain.solver.optimizers import Part, follow_shards, optimizer_groups
from dstrain.tasks.base import MAIN, Loss, Pass, Step, Task, outside_parts

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    losses: dict[str, Tensor]
    """This rank's share: the sum over the ranks is the mean over the global batch."""
    grad_norm: Tensor
    """If it is not finite, the update was skipped."""
    loss_scale: float | None


class Trainer:
    def __init__(
        self,
        task: Task,
        solver: Solver,
        parts: dict[str, Part],
        layout: Layout,
        batches: BatchLayout,
        preparation: Preparation,
        never_training: list[nn.Module],
    ) -> None:
        """`never_training` are the modules that stay in evaluation mode, such as a teacher or a frozen BatchNorm."""
        self.task, self.layout, self.batches = task, layout, batches
        self.unset = [name for name, parameter in task.named_parameters() if parameter.is_meta]
        """Parameters that were built without values."""
        outside = outside_parts(task)
        _place_outside_parts(task, list(outside.values()), layout.device)
        self._compiler = prepare_model(task, layout, preparation)
        self.learners = {name: self._learner(module, parts[name]) for name, module in task.parts().items()}
        inside = {name: parameter for name, parameter in task.named_parameters() if name not in outside}
        self.writes = WriteGuard(inside, layout, preparation.written)
        gathers = layout.stage == 3 and ranks.world_size() > 1
        self._calls = CallOrder(task, solver.stall_timeout / 2) if gathers else None
        self.buffers = Buffers(task)
        self.buffers.remember()
        self.ema = Ema(self.learners[MAIN], self.buffers, solver.ema.decay) if solver.ema else None
        self.state = State(task, self.learners, self.buffers, self.ema)
        task.train()
        for module in never_training:
            module.eval()

    def accumulate(self, micro_batches: Sequence[Any], step: Step) -> tuple[dict[str, Tensor], list[str]]:
        """The first half of an update: all passes over one global batch. Returns the losses and the parts that ran."""
        self._seed(step)
        if self._compiler:
            self._compiler.begin_update()
        self._call_hook("before_update", micro_batches, step)
        passes, weights = self.task.passes(step), self._loss_weights(micro_batches)
        losses: dict[str, Tensor] = {}
        with self.writes.around_passes():
            for number, batch in enumerate(micro_batches):
                within = replace(step, shared={}, micro_batch=number)
                for place_in_batch, one in enumerate(passes):
                    for name, share in self._take_pass(one, place_in_batch, batch, within, weights).items():
                        losses[name] = losses[name] + share if name in losses else share
        return losses, list(dict.fromkeys(one.part for one in passes))

    def apply(self, losses: dict[str, Tensor], step: Step, rate_factors: dict[str, float]) -> Outcome:
        """The second half: each part in `rate_factors` takes its optimizer's step."""
        norms = [self.learners[part].step(factor) for part, factor in rate_factors.items()]
        norm = norms[0] if len(norms) == 1 else torch.stack(norms).norm()
        # The model has moved, even if another part overflowed.
        applied = self.learners[MAIN].applied if MAIN in rate_factors else norm.isfinite()
        if self._has_hook("after_update") and applied:
            self._call_hook("after_update", step, self.state.whole_weights)
        self.buffers.synchronise()
        self.buffers.keep_if(applied)  # the forward pass may have put NaN into running statistics
        if self.ema:
            self.ema.follow_buffers(applied)
        scale = self.learners[MAIN].loss_scale
        return Outcome(losses, norm, scale.scale if scale.window else None)

    def begin_epoch(self, step: Step) -> None:
        self._seed(step)
        self._call_hook("before_epoch", step, self.state.whole_weights)

    def infer(self, work: Callable[[], T]) -> T:
        with torch.no_grad(), self.writes.around_inference(), self._in_order("inference"):
            return self.learners[MAIN].run(work)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Afterwards each module is in the mode in which the task had it."""
        modes = [(module, module.training) for module in self.task.modules()]
        self.task.eval()
        try:
            yield
        finally:
            self.task.train(modes[0][1])
            for module, training in modes:
                module.training = training

    def close(self) -> None:
        for learner in reversed(self.learners.values()):
            learner.close()

    def _learner(self, module: nn.Module, part: Part) -> Learner:
        groups = optimizer_groups(part.optimizer, part.settings.optimizer, module)
        clip, names = part.settings.clip_grad_norm or 0.0, {p: name for name, p in self.task.named_parameters()}
        json = self.layout.deepspeed_json(module, self.batches.micro_batch_size, self.batches.accumulation, clip)
        kind = ShardedLearner if self.layout.stage else ReplicatedLearner
        learner = kind(module, groups, part.optimizer.build, names, self.layout, json, clip)
        follow_shards(learner.optimizer, learner.partitions)
        return learner

    def _in_order(self, kind_of_pass: int | str) -> AbstractContextManager[None]:
        return self._calls.forward_pass(kind_of_pass) if self._calls else nullcontext()

    def _has_hook(self, name: str) -> bool:
        return getattr(getattr(self.task, name), "__func__", None) is not getattr(Task, name)

    def _call_hook(self, name: str, *arguments: Any) -> None:
        if self._has_hook(name):
            with self.writes.around_hook(name):
                getattr(self.task, name)(*arguments)

    def _seed(self, step: Step) -> None:
        """Dropout follows from the position, so no generator needs saving. Python's and NumPy's generators are alike
        on all ranks, so that a model which skips layers with them skips the same ones everywhere."""
        common, *own = np.random.SeedSequence([step.seed, step.index]).generate_state(1 + ranks.world_size()).tolist()
        random.seed(common)
        np.random.seed(common)
        torch.default_generator.manual_seed(own[ranks.rank()])
        if self.layout.device.type == "cuda":
            torch.cuda.manual_seed(own[ranks.rank()])

    def _loss_weights(self, micro_batches: Sequence[Any]) -> dict[str, Any]:
        """One over each count of the global batch. Known before the first pass, they make accumulation exact."""
        counts: dict[str, Tensor] = {}
        for batch in micro_batches if self._has_hook("counts") else []:
            for name, count in self.task.counts(batch).items():
                counts[name] = counts.get(name, 0) + _on_device(count, self.layout.device)
        weights = {"samples": 1 / self.batches.global_batch_size}
        if names := sorted(counts):
            totals = ranks.all_sum(torch.stack([counts[name] for name in names]))
            weights |= zip(names, totals.where(totals != 0, 1).reciprocal().float(), strict=True)
        return weights

    def _take_pass(self, one: Pass, number: int, batch: Any, step: Step, weights: dict[str, Any]) -> dict[str, Tensor]:
        def forward() -> Loss:
            with self._in_order(number):
                return one.loss(batch, step)

        others = [p for name, learner in self.learners.items() if name != one.part for p in learner.trained]
        with _without_gradients(others):
            # Gradients are averaged over the ranks, whereas their shares should add up.
            loss = self.learners[one.part].run(
                forward, lambda loss: loss.total.float() * (weights[loss.per] * ranks.world_size())
            )
        sums = {"loss" if one.part == MAIN else f"{one.part}_loss": loss.total} | loss.terms
        return {name: total.detach().float() * weights[loss.per] for name, total in sums.items()}


@contextmanager
def _without_gradients(parameters: list[nn.Parameter]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(False)
    yield
    for parameter in parameters:
        parameter.requires_grad_(True)


def _on_device(count: Any, device: torch.device) -> Tensor:
    """A number is filled in by a kernel, since a copy from the host would wait for the device."""
    if isinstance(count, Tensor) and count.device == device:
        return count.detach().double().reshape(())
    return torch.full((), float(count), dtype=torch.float64, device=device)


def _place_outside_parts(task: Task, outside: list[nn.Parameter], device: torch.device) -> None:
    """Moves all buffers to the device, and the weights that no learner has. They start from rank 0's values."""
    for parameter in outside:
        place(parameter, device)
    for buffer in task.buffers():
        buffer.data = buffer.data.to(device)
    if ranks.world_size() > 1:
        together([*task.buffers(), *outside], ranks.broadcast)

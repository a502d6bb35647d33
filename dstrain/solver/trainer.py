"""A task on its engines: everything that one update needs, and the update itself."""

import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dstrain.config.schema import Solver
from dstrain.data.loader import BatchLayout
from dstrain.engine.buffers import Buffers, together
from dstrain.engine.ema import Ema
from dstrain.engine.layout import Layout
from dstrain.engine.learner import Learner
from dstrain.engine.placement import place
from dstrain.engine.recompute.blocks import recompute_in_backward, repeated_blocks
from dstrain.engine.recompute.budget import Budget
from dstrain.engine.state import State, whole_weights
from dstrain.ops import ranks
from dstrain.ops.batch_norm import adapt_batch_norms
from dstrain.solver.optimizers import Part, build_optimizer, follow_shards
from dstrain.tasks.base import MAIN, Loss, Pass, Step, Task, outside_parts

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    losses: dict[str, float]
    """This rank's share: the sum over the ranks is the mean over the global batch."""
    grad_norm: float

    @property
    def applied(self) -> bool:
        return math.isfinite(self.grad_norm)


class Trainer:
    def __init__(
        self,
        task: Task,
        solver: Solver,
        parts: dict[str, Part],
        layout: Layout,
        batches: BatchLayout,
        frozen_norms: list[nn.Module],
    ) -> None:
        self.task, self.layout, self.batches, self._frozen_norms = task, layout, batches, frozen_norms
        self.unset = [name for name, parameter in task.named_parameters() if parameter.is_meta]
        """Parameters that were built without values."""
        _put_on_device(task, layout)
        _adapt(task, solver, layout)
        self.learners = {name: self._learner(module, parts[name]) for name, module in task.parts().items()}
        limit, sharded = solver.activation_checkpointing, [p for p in task.parameters() if hasattr(p, "ds_id")]
        self._budget = Budget(limit, sharded) if isinstance(limit, int) else None
        self.buffers = Buffers(task)
        self.buffers.remember()
        self.ema = Ema(self.learners[MAIN], self.buffers, solver.ema.decay) if solver.ema else None
        self.state = State(task, self.learners, self.buffers, self.ema)
        if solver.compile:
            task.model.compile()
        self.set_training(True)

    def update(self, micro_batches: Sequence[Any], step: Step, rate_factors: dict[str, float]) -> Outcome:
        """Learn from one global batch."""
        self._seed(step)
        self.task.before_update(micro_batches, step)
        passes, counts = self.task.passes(step), self._count(micro_batches)
        losses: dict[str, Any] = Counter()
        for number, batch in enumerate(micro_batches):
            within = replace(step, shared={}, micro_batch=number)
            for place_in_batch, one in enumerate(passes):
                for name, share in self._take_pass(one, place_in_batch, batch, within, counts).items():
                    losses[name] += share
        active = dict.fromkeys(one.part for one in passes)
        norms = {part: self.learners[part].step(rate_factors[part]) for part in active}
        outcome = Outcome({name: float(share) for name, share in losses.items()}, math.hypot(*norms.values()))
        if math.isfinite(norms.get(MAIN, outcome.grad_norm)):  # the model has moved, even if another part overflowed
            self.task.after_update(step, whole_weights)
            self.buffers.synchronise()
            self.buffers.remember()
            if self.ema:
                self.ema.follow_buffers()
        else:
            self.buffers.roll_back()  # the forward pass may have put NaN into running statistics
        return outcome

    def begin_epoch(self, step: Step) -> None:
        self._seed(step)
        self.task.before_epoch(step, whole_weights)

    def infer(self, work: Callable[[], T]) -> T:
        with torch.no_grad():
            return self.learners[MAIN].run(work)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.task.training
        self.set_training(False)
        try:
            yield
        finally:
            self.set_training(was_training)

    def set_training(self, training: bool) -> None:
        self.task.train(training)
        for norm in self._frozen_norms:
            norm.eval()

    def close(self) -> None:
        for learner in reversed(self.learners.values()):
            learner.close()

    def _learner(self, module: nn.Module, part: Part) -> Learner:
        optimizer = build_optimizer(part.optimizer, part.settings.optimizer, module)
        clip, names = part.settings.clip_grad_norm or 0.0, {p: name for name, p in self.task.named_parameters()}
        json = self.layout.deepspeed_json(module, self.batches.micro_batch_size, self.batches.accumulation, clip)
        learner = Learner(module, optimizer, names, self.layout, json, clip)
        follow_shards(optimizer, learner.partitions)
        return learner

    def _seed(self, step: Step) -> None:
        """Dropout follows from the position, so no generator needs saving. Python's and NumPy's generators are alike
        on all ranks, so that a model which skips layers with them skips the same ones everywhere."""
        common, *own = np.random.SeedSequence([step.seed, step.index]).generate_state(1 + ranks.world_size()).tolist()
        random.seed(common)
        np.random.seed(common)
        torch.default_generator.manual_seed(own[ranks.rank()])
        if self.layout.device.type == "cuda":
            torch.cuda.manual_seed(own[ranks.rank()])

    def _count(self, micro_batches: Sequence[Any]) -> dict[str, float]:
        """Known before the first pass, the counts make accumulation exact even when micro-batches differ in them."""
        counts: dict[str, Any] = Counter()
        if type(self.task).counts is not Task.counts:
            for batch in micro_batches:
                counts.update({name: float(count) for name, count in self.task.counts(batch).items()})
            counts = ranks.sum_numbers(dict(counts))
        return {"samples": self.batches.global_batch_size, **counts}

    def _take_pass(self, one: Pass, number: int, batch: Any, step: Step, counts: dict[str, float]) -> dict[str, Tensor]:
        def weight(loss: Loss) -> float:
            return 1 / (counts[loss.per] or 1)

        others = [p for name, learner in self.learners.items() if name != one.part for p in learner.trained]
        with _without_gradients(others):
            # DeepSpeed averages over the ranks, whereas their shares should add up.
            loss = self.learners[one.part].run(
                partial(one.loss, batch, step),
                lambda loss: loss.total.float() * (weight(loss) * ranks.world_size()),
                self._budget and self._budget.forward_pass(number),
            )
        sums = {"loss" if one.part == MAIN else f"{one.part}_loss": loss.total} | loss.terms
        return {name: total.detach().float() * weight(loss) for name, total in sums.items()}


@contextmanager
def _without_gradients(parameters: list[nn.Parameter]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(False)
    yield
    for parameter in parameters:
        parameter.requires_grad_(True)


def _put_on_device(task: Task, layout: Layout) -> None:
    """But for the weights that ZeRO-3 shards, which its learners place."""
    outside = dict.fromkeys(outside_parts(task).values())
    for parameter in task.parameters():
        if parameter in outside:
            place(parameter, layout.device)
        elif layout.stage < 3:
            place(parameter, layout.device, layout.weight_type)
    for buffer in task.buffers():
        buffer.data = buffer.data.to(layout.device)
    if ranks.world_size() > 1:
        together([*task.buffers(), *outside], ranks.broadcast)


def _adapt(task: Task, solver: Solver, layout: Layout) -> None:
    half_weights = layout.precision.half_weights
    adapt_batch_norms(task, synchronise=solver.sync_bn or task.sync_bn, half_weights=half_weights)
    if half_weights:
        task.model.register_forward_pre_hook(partial(_cast_inputs, layout.precision.dtype))
    if solver.activation_checkpointing == "full":
        if not (blocks := [block for part in task.parts().values() for block in repeated_blocks(part)]):
            log.warning("solver.activation_checkpointing has no effect: the model has no repeated blocks.")
        for block in blocks:
            recompute_in_backward(block)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, inputs: tuple[Any, ...]) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, inputs)

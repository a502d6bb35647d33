"""One part of a task with its optimizer, on a DeepSpeed engine: what all ZeRO stages share."""

import os
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from typing import Any, TypeVar
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.runtime import engine as engines
from torch import Tensor, nn
from torch.profiler import record_function

from dstrain.engine.heap import return_freed_memory
from dstrain.engine.layout import Layout
from dstrain.engine.partitions import Names, Replicated
from dstrain.engine.placement import place_part, refine_masters

T = TypeVar("T")
Groups = list[dict[str, Any]]
MakeOptimizer = Callable[[Groups], torch.optim.Optimizer]

# ZeRO imports Muon, which dstrain does not offer. Its decorators would load torch's compiler, at the cost of a second.
with patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
    import deepspeed.runtime.zero.muon.muon_optimizer


class _Root(nn.Module):
    """DeepSpeed prepares each pass in its root module's forward. This one lets a task call the part as it likes."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class _Engine(deepspeed.DeepSpeedEngine):
    def _do_optimizer_sanity_check(self, optimizer: Any) -> Any:
        """For fp32 sums of bf16 gradients on stage 1, DeepSpeed would take a wrapper that has no overflow check."""
        kind = super()._do_optimizer_sanity_check(optimizer)
        return engines.ZERO_OPTIMIZATION if self.zero_optimization() else kind


def _make_dense(parameter: Any) -> None:
    """An embedding may give a sparse gradient, which has the same values but cannot be reduced or sharded."""
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()


class Learner:
    optimizer: torch.optim.Optimizer
    partitions: Replicated

    def __init__(
        self,
        module: nn.Module,
        groups: Groups,
        make_optimizer: MakeOptimizer,
        names: Names,
        layout: Layout,
        deepspeed_json: dict[str, Any],
        clip: float,
    ) -> None:
        self.module, self.layout, self.deepspeed_json = module, layout, deepspeed_json
        self.trained = [parameter for group in groups for parameter in group["params"]]
        self.loss_scale = layout.loss_scale()
        self.applied: bool | Tensor = True
        """Whether the latest step changed the weights. A tensor stays on the device until someone needs to know."""
        self._names, self._clip = names, clip
        self._base_rates = [group["lr"] for group in groups]
        with redirect_stdout(StringIO()):  # DeepSpeed prints some of its chatter past its logger
            first_values = place_part(module, layout, deepspeed_json)
            self._hooks = [parameter.register_post_accumulate_grad_hook(_make_dense) for parameter in self.trained]
            self._start(groups, make_optimizer)
        refine_masters(self.partitions, first_values, names, layout.precision.dtype)
        return_freed_memory()

    def run(self, work: Callable[[], T], loss_of: Callable[[T], Tensor] | None = None) -> T:
        """Call `work` as this part's forward pass. Given `loss_of`, add that gradient."""
        results: list[T] = []

        def forward() -> Tensor | None:
            # Autocast's cache would hold a cast copy of every weight, past ZeRO-3's release and outside a budget.
            with self.layout.precision.autocast(self.layout.device, cache=not loss_of and self.layout.stage < 3):
                results.append(work())
            return loss_of(results[0]) if loss_of else None

        with record_function("forward"):
            loss = self._engine(forward)
        if loss_of:
            with record_function("backward"):
                # A non-finite loss always gives a non-finite gradient this way, so one guard serves both.
                self._backward(loss * (1 + 0 * loss.detach()))
        return results.pop()

    def step(self, rate_factor: float) -> Tensor:
        """Update the weights and return the gradient's norm. If that is not finite, nothing was changed."""
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * rate_factor
        with record_function("optimizer"):
            norm = self._step()
        if self.loss_scale.window:
            self.loss_scale.update(overflowed=not self.applied)
        return norm

    def whole_master(self, parameter: nn.Parameter) -> Tensor:
        """A trained parameter's fp32 values. All ranks must call this alike."""
        raise NotImplementedError

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._engine.destroy()

    def _start_engine(self, optimizer: torch.optim.Optimizer) -> None:
        with patch.object(deepspeed, "DeepSpeedEngine", _Engine):
            engine = deepspeed.initialize(model=_Root(self.module), optimizer=optimizer, config=self.deepspeed_json)[0]
        self._engine = engine

    def _start(self, groups: Groups, make_optimizer: MakeOptimizer) -> None:
        """Sets `optimizer` and `partitions`, and starts the engine."""
        raise NotImplementedError

    def _backward(self, loss: Tensor) -> None:
        raise NotImplementedError

    def _step(self) -> Tensor:
        """Sets `applied`, and returns the norm."""
        raise NotImplementedError

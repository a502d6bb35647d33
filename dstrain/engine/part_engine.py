"""The base class that trains one part of a task on a DeepSpeed engine, on any ZeRO stage."""

from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from io import StringIO
from typing import Any, TypeVar

import deepspeed
import torch
from deepspeed.runtime import engine as engines
from torch import Tensor, nn
from torch.profiler import record_function

from dstrain.data.loader import BatchLayout
from dstrain.engine.layout import Layout
from dstrain.engine.partitions import Names, Replicated
from dstrain.engine.placement import place_part, refine_masters
from dstrain.heap import return_freed_memory
from dstrain.optim.optimizers import Part, optimizer_groups

T = TypeVar("T")
Groups = list[dict[str, Any]]
MakeOptimizer = Callable[[Groups], torch.optim.Optimizer]


class _Root(nn.Module):
    """The module that DeepSpeed wraps. Its forward runs a given function, so a task can call the part in any way."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class _Engine(deepspeed.DeepSpeedEngine):
    def _do_optimizer_sanity_check(self, optimizer: Any) -> Any:
        """Always uses ZeRO's optimizer. For bf16 on stage 1, DeepSpeed would pick one without an overflow check."""
        kind = super()._do_optimizer_sanity_check(optimizer)
        return engines.ZERO_OPTIMIZATION if self.zero_optimization() else kind


def _make_dense(parameter: Any) -> None:
    """Makes a sparse gradient, such as an embedding's, dense, so that it can be reduced and sharded."""
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()


class PartEngine:
    """Runs the forward pass, backward pass and optimizer step of one part of a task."""

    optimizer: torch.optim.Optimizer
    partitions: Replicated

    def __init__(self, module: nn.Module, part: Part, names: Names, layout: Layout, batches: BatchLayout) -> None:
        """`names` are the parameters' names within the whole task."""
        groups = optimizer_groups(part.optimizer, part.settings.optimizer, module)
        clip = part.settings.clip_grad_norm or 0.0
        self.module, self.layout = module, layout
        self.deepspeed_json = layout.deepspeed_json(module, batches.micro_batch_size, batches.accumulation, clip)
        self.trained = [parameter for group in groups for parameter in group["params"]]
        self.loss_scale = layout.loss_scale()
        self.applied: bool | Tensor = True
        """Whether the latest step changed the weights. A tensor stays on the device until someone needs to know."""
        self._names, self._clip = names, clip
        self._base_rates = [group["lr"] for group in groups]
        with redirect_stdout(StringIO()):  # DeepSpeed prints some of its chatter past its logger
            first_values = place_part(module, layout, self.deepspeed_json)
            self._hooks = [parameter.register_post_accumulate_grad_hook(_make_dense) for parameter in self.trained]
            self._start(groups, part.optimizer.build)
        refine_masters(self.partitions, first_values, names, layout.precision.dtype)
        return_freed_memory()

    def run(
        self,
        function: Callable[[], T],
        around: AbstractContextManager[None],
        scalar: Callable[[T], Tensor] | None = None,
    ) -> T:
        """Calls `function` as this part's forward pass, inside the context `around`, and returns its result.

        If `scalar` is given, it turns that result into the loss, and a backward pass accumulates the loss's gradient.
        """
        results: list[T] = []

        def forward() -> Tensor | None:
            # Autocast's cache would hold a cast copy of every weight, past ZeRO-3's release and outside a budget.
            with around, self.layout.precision.autocast(self.layout.device, cache=not scalar and self.layout.stage < 3):
                results.append(function())
            return scalar(results[0]) if scalar else None

        with record_function("forward"):
            loss = self._engine(forward)
        if scalar:
            with record_function("backward"):
                # A non-finite loss always gives a non-finite gradient this way, so one guard serves both.
                self._backward(loss * (1 + 0 * loss.detach()))
        return results.pop()

    def step(self, rate_factor: float) -> Tensor:
        """Updates the weights and returns the gradient's norm. If that is not finite, the update is skipped."""
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * rate_factor
        with record_function("optimizer"):
            norm = self._step()
        if self.loss_scale.window:
            self.loss_scale.update(overflowed=not self.applied)
        return norm

    def whole_master(self, parameter: nn.Parameter) -> Tensor:
        """Gathers a trained parameter's fp32 values. All ranks must call it in the same order."""
        raise NotImplementedError

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._engine.destroy()

    def _start_engine(self, optimizer: torch.optim.Optimizer) -> None:
        json, root = self.deepspeed_json, _Root(self.module)
        self._engine = _Engine(None, root, optimizer, config=json, config_class=deepspeed.DeepSpeedConfig(json))

    def _start(self, groups: Groups, make_optimizer: MakeOptimizer) -> None:
        """Sets `optimizer` and `partitions`, and starts the engine."""
        raise NotImplementedError

    def _backward(self, loss: Tensor) -> None:
        raise NotImplementedError

    def _step(self) -> Tensor:
        """Takes the optimizer's step, sets `applied`, and returns the gradient's norm."""
        raise NotImplementedError

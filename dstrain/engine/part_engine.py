"""One part of a task with its optimizer, on a DeepSpeed engine: what all ZeRO stages share."""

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
from dstrain.engine.heap import return_freed_memory
from dstrain.engine.layout import Layout
from dstrain.engine.partitions import Names, Replicated
from dstrain.engine.placement import place_part, refine_masters
from dstrain.optim.optimizers import Part, optimizer_groups

T = TypeVar("T")
Groups = list[dict[str, Any]]
MakeOptimizer = Callable[[Groups], torch.optim.Optimizer]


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


class PartEngine:
    optimizer: torch.optim.Optimizer
    partitions: Replicated

    def __init__(self, module: nn.Module, part: Part, names: Names, layout: Layout, batches: BatchLayout) -> None:
        """`names` are the parameters' names within the whole task."""
        groups, clip = (
            optimizer_groups(part.optimizer, part.settings.optimizer, module),
            part.settings.clip_grad_norm or 0.0,
        )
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
        self, work: Callable[[], T], around: AbstractContextManager[None], scalar: Callable[[T], Tensor] | None = None
    ) -> T:
        """Calls `work` as this part's forward pass, in the context `around`, and returns its result.

        Given `scalar`, which makes the loss from that result, a backward pass adds the loss's gradient.
        """
        results: list[T] = []

        def forward() -> Tensor | None:
            # Autocast's cache would hold a cast copy of every weight, past ZeRO-3's release and outside a budget.
            with around, self.layout.precision.autocast(self.layout.device, cache=not scalar and self.layout.stage < 3):
                results.append(work())
            return scalar(results[0]) if scalar else None

        with record_function("forward"):
            loss = self._engine(forward)
        if scalar:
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
        json, root = self.deepspeed_json, _Root(self.module)
        self._engine = _Engine(None, root, optimizer, config=json, config_class=deepspeed.DeepSpeedConfig(json))

    def _start(self, groups: Groups, make_optimizer: MakeOptimizer) -> None:
        """Sets `optimizer` and `partitions`, and starts the engine."""
        raise NotImplementedError

    def _backward(self, loss: Tensor) -> None:
        raise NotImplementedError

    def _step(self) -> Tensor:
        """Sets `applied`, and returns the norm."""
        raise NotImplementedError

"""One part of a task with its optimizer, on a DeepSpeed engine."""

import math
import os
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from typing import Any, TypeVar
from unittest.mock import patch

import deepspeed
import torch
from torch import Tensor, nn
from torch.profiler import record_function

from dstrain.engine.heap import return_freed_memory
from dstrain.engine.layout import Layout
from dstrain.engine.partitions import Names, find_partitions
from dstrain.engine.placement import hide_gathering, shard
from dstrain.errors import UserError, name_some
from dstrain.ops import ranks

T = TypeVar("T")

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


class Learner:
    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        names: Names,
        layout: Layout,
        deepspeed_json: dict[str, Any],
        clip: float,
    ) -> None:
        self.module, self.optimizer, self.layout, self.deepspeed_json = module, optimizer, layout, deepspeed_json
        self.trained = [p for group in optimizer.param_groups for p in group["params"]]
        self.loss_scale = layout.loss_scale()
        self._names, self._clip = names, clip
        self._base_rates = [group["lr"] for group in optimizer.param_groups]
        with redirect_stdout(StringIO()):  # it prints some of its chatter past its logger
            if layout.stage == 3:
                shard(module, layout.device, layout.weight_type, deepspeed_json)
            self._engine = deepspeed.initialize(model=_Root(module), optimizer=optimizer, config=deepspeed_json)[0]
        return_freed_memory()
        if layout.stage == 3:
            hide_gathering(self._engine.optimizer)
        if layout.stage == 0 and ranks.world_size() == 1:
            self._engine.enable_backward_allreduce = False  # it would only copy every gradient twice
        if layout.stage:
            self.optimizer = self._engine.optimizer.optimizer  # DeepSpeed builds Adagrad anew
        self.partitions = find_partitions(layout.stage, self._engine.optimizer, names)

    def run(self, work: Callable[[], T], loss_of: Callable[[T], Tensor] | None = None, around: Any = None) -> T:
        """Call `work` as this part's forward pass, in the context `around`. Given `loss_of`, add that gradient."""
        results: list[T] = []

        def forward() -> Tensor | None:
            # Autocast's cache would hold a cast copy of every weight, past ZeRO-3's release and outside a budget.
            cache = self.layout.stage < 3 and not around
            with around or nullcontext(), self.layout.precision.autocast(self.layout.device, cache):
                results.append(work())
            return loss_of(results[0]) if loss_of else None

        with record_function("forward"):
            loss = self._engine(forward)
        if loss_of:
            with record_function("backward"):
                self._backward(loss)
        return results.pop()

    def step(self, rate_factor: float) -> float:
        """Update the weights and return the gradient's norm. If that is not finite, nothing was changed."""
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * rate_factor
        if self.layout.stage < 2:
            # The higher stages treat an unused parameter as one with a zero gradient, and so must these.
            for parameter in self.trained:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        with record_function("optimizer"):
            norm = self._step_sharded() if self.layout.stage else self._step_replicated()
        self.loss_scale.update(overflowed=not math.isfinite(norm))
        return norm

    def close(self) -> None:
        self._engine.destroy()

    def _backward(self, loss: Tensor) -> None:
        if self.layout.stage >= 2 and ranks.world_size() > 1:
            self._require_same_parameters(loss)
        # A non-finite loss always gives a non-finite gradient this way, so one guard serves both.
        loss = loss * (1 + 0 * loss.detach())
        if self.layout.stage:
            self._engine.optimizer.override_loss_scale(self.loss_scale.scale)
        else:
            loss = loss * self.loss_scale.scale
        self._engine.backward(loss, scale_wrt_gas=False)

    def _step_sharded(self) -> float:
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf

    def _step_replicated(self) -> float:
        """DeepSpeed's stage 0 applies any gradient, so its step is taken apart to check the reduced one first."""
        if self._engine.enable_backward_allreduce:
            self._engine.buffered_allreduce_fallback(elements_per_buffer=2**24)
        gradients = [parameter.grad for parameter in self.trained]
        norm = nn.utils.get_total_norm(gradients, foreach=True).item() / self.loss_scale.scale
        if math.isfinite(norm):
            shrink = min(self._clip / (norm + 1e-6), 1.0) if self._clip else 1.0
            if (factor := shrink / self.loss_scale.scale) != 1:
                torch._foreach_mul_(gradients, factor)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _require_same_parameters(self, loss: Tensor) -> None:
        """Stages 2 and 3 reduce gradients in the order in which they arrive, and would mix up different ones."""
        used, seen, pending = set(), set(), [loss.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                used.add(getattr(node, "variable", None))
                pending.extend(earlier for earlier, _ in node.next_functions)
        users = ranks.all_sum(torch.tensor([parameter in used for parameter in self.trained], dtype=torch.int32))
        counted = zip(self.trained, users.tolist(), strict=True)
        if odd := [self._names[parameter] for parameter, count in counted if 0 < count < ranks.world_size()]:
            raise UserError(
                f"Only some ranks used {name_some(odd)} in this pass, which ZeRO-{self.layout.stage} cannot reduce. "
                "Use zero0 or zero1, or take the same branches on all ranks."
            )

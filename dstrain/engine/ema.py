"""An exponential moving average of the weights, in fp32 and sharded like the optimizer's state."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dstrain.engine.buffers import Buffers, copy_all
from dstrain.engine.part_engine import PartEngine
from dstrain.errors import EvaluationError, StopRequestedError


class Ema:
    """Follows the weights after each optimizer step, and the buffers when `follow_buffers` is called."""

    def __init__(self, engine: PartEngine, buffers: Buffers, decay: float) -> None:
        self.engine, self.decay = engine, decay
        self.weights: dict[Tensor, Tensor] = {}
        """The average for each master tensor."""
        self.buffers: list[Tensor] = []
        self._live_buffers = buffers.current
        self.reset()
        # Only during the optimizer's step is a partition sure to be in memory rather than on NVMe.
        engine.optimizer.register_step_post_hook(self._follow_weights)

    def reset(self) -> None:
        self.weights = {p.master: p.master.detach().clone() for p in self.engine.partitions.opened(write=False)}
        self.buffers = [buffer.clone() for buffer in self._live_buffers()]

    @torch.no_grad()
    def follow_buffers(self, applied: bool | Tensor) -> None:
        pairs = list(zip(self.buffers, self._live_buffers(), strict=True))
        self._move([pair for pair in pairs if pair[0].is_floating_point()], applied)
        counters = [pair for pair in pairs if not pair[0].is_floating_point()]
        copy_all([average for average, _ in counters], [live for _, live in counters])

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        """A context in which the model has the averaged weights and buffers."""
        self._swap()
        try:
            yield
        except (StopRequestedError, EvaluationError):
            # After any other error the ranks are out of step, and a swap would hang.
            self._swap()
            raise
        self._swap()

    @torch.no_grad()
    def _follow_weights(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        masters = [master for group in optimizer.param_groups for master in group["params"]]
        self._move([(self.weights[master], master) for master in masters], self.engine.applied)

    def _move(self, pairs: list[tuple[Tensor, Tensor]], applied: bool | Tensor) -> None:
        """Moves each average towards its live tensor. After a skipped update the share is 0, without a host sync."""
        share: Any = (1 - self.decay) * applied
        if isinstance(share, Tensor):
            shares = {dtype: share.to(dtype) for dtype in {average.dtype for average, _ in pairs}}
            share = [shares[average.dtype] for average, _ in pairs]
        if pairs:
            torch._foreach_lerp_([average for average, _ in pairs], [live for _, live in pairs], share)

    @torch.no_grad()
    def _swap(self) -> None:
        weights = ((self.weights[p.master], p.master) for p in self.engine.partitions.opened(write=True))
        for average, live in chain(weights, zip(self.buffers, self._live_buffers(), strict=True)):
            kept = live.clone()
            live.copy_(average)
            average.copy_(kept)

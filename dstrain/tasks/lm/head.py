"""Finds out how a model turns its last hidden state into logits. It does so by trial, as each family differs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.kernels.head_loss import head_loss

_TINY, _HUGE = 2.0**-10, 2.0**20


@dataclass(frozen=True)
class Head:
    """The logits are `scale * linear(body(tokens))`, soft-capped at `cap` unless that is 0."""

    body: nn.Module
    linear: nn.Linear
    scale: float
    cap: float

    def forward(self, hidden: Tensor, targets: tuple[Tensor, Tensor] | None = None, compiled: bool = False) -> Tensor:
        """Replaces the linear layer's `forward`, since under ZeRO-3 the weight is gathered only during that call.

        Given the targets and the indices of those that count, it returns their summed loss instead of the logits.
        """
        weight, bias = self.linear.weight, self.linear.bias
        if targets is None:
            return F.linear(hidden, weight, bias)
        return head_loss(hidden, weight, bias, *targets, self.scale, self.cap, compiled)


class _BodyOutput:
    """A stand-in for the body's output, in which every field except the hidden state is None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


def find_head(model: Any) -> Head | None:
    """Returns the model's head, or None if it does more than a `Head` can describe.

    No weight is read, so the weights may be sharded or on the meta device.
    """
    linear, body = model.get_output_embeddings(), model.base_model if model.config.sub_configs else model.get_decoder()
    if type(linear) is not nn.Linear or body is model or linear.out_features < 3:
        return None
    with torch.device("cpu"):
        tokens, hidden = torch.ones(1, 1, dtype=torch.long), torch.linspace(-1, 2, linear.in_features)[None, None]
        products = torch.tensor([_TINY, _HUGE, *torch.linspace(-60, 60, linear.out_features - 2).tolist()])

        def run_body(input_ids: Tensor | None = None, **others: Any) -> _BodyOutput:
            if input_ids is not tokens:
                raise ValueError("the body gets other inputs")
            return _BodyOutput(hidden.clone())

        def run_linear(given: Tensor) -> Tensor:
            if not torch.equal(given, hidden):
                raise ValueError("the linear layer gets more than the body's output")
            return products[None, None].clone()

        try:
            with torch.no_grad(), _forward_replaced(body, run_body), _forward_replaced(linear, run_linear):
                logits = model(input_ids=tokens, use_cache=False).logits.flatten()
        except Exception:  # for any failure, the model's own forward pass is used instead
            return None
    scale, limit = logits[0].item() / _TINY, logits[1].item()
    cap = limit if limit < scale * _HUGE / 2 else 0.0
    expected = cap * torch.tanh(products * scale / cap) if cap else products * scale
    fits = logits.shape == expected.shape and torch.allclose(logits, expected, rtol=1e-5, atol=1e-5)
    return Head(body, linear, scale, cap) if fits else None


@contextmanager
def _forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward

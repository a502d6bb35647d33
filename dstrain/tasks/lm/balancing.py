"""The loss that spreads the tokens of a mixture of experts over its experts, as transformers defines it.

It multiplies each expert's share of the tokens by its mean probability. Both are taken over the whole global batch,
so the loss is the same however the batch is cut up.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from dstrain.data.text.rows import Rows
from dstrain.distributed import ranks
from dstrain.errors import UserError

_USUAL_ARGUMENTS = ["gate_logits", "num_experts", "top_k", "attention_mask"]


class BalancingLoss:
    """Collects the routers' logits with forward hooks, and computes the loss from them."""

    def __init__(self, routers: list[nn.Module], index: int, top_k: int, coefficient: float) -> None:
        """A router's logits are at `index` of what it returns."""
        self._routers, self._top_k, self._coefficient = routers, top_k, coefficient
        for router in routers:
            router.register_forward_hook(partial(_keep_logits, index))

    @classmethod
    def of(cls, model: Any) -> "BalancingLoss | None":
        """Returns the model's balancing loss, or None if it has none or its `router_aux_loss_coef` is 0."""
        config = model.config.get_text_config()
        formula = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
        recorders = (getattr(module, "_can_record_outputs", None) or {} for module in model.modules())
        recorder = next((each["router_logits"] for each in recorders if "router_logits" in each), None)
        if not (formula and recorder and (coefficient := getattr(config, "router_aux_loss_coef", 0))):
            return None
        routers = [
            module
            for name, module in model.named_modules()
            if isinstance(module, recorder.target_class) and (recorder.layer_name or "") in name
        ]
        if routers and list(signature(formula).parameters) != _USUAL_ARGUMENTS:
            raise UserError(
                f"model: {config.model_type} has a balancing loss of its own kind, which lm does not compute. "
                "Set model.params.router_aux_loss_coef to 0."
            )
        return cls(routers, recorder.index, model.num_experts_per_tok, coefficient) if routers else None

    def count_ahead(self, micro_batches: Sequence[Rows], route: Callable[[Rows], Any]) -> Tensor | None:
        """Counts the tokens of each expert in the global batch, by running `route` on every micro-batch.

        With accumulation the counts must be known before the first backward pass. With one micro-batch this returns
        None, and they are taken from its own forward pass.
        """
        if len(micro_batches) == 1:
            return None
        counts = []
        for batch in micro_batches:
            route(batch)
            counts.append(self._count(self._take_logits(), batch))
        return ranks.all_sum(torch.stack(counts).sum(0))

    def __call__(self, batch: Rows, counts: Tensor | None, *, share_counts: bool) -> Tensor:
        """Returns this micro-batch's part of the loss, times the number of targets in the global batch.

        Call it after the micro-batch's forward pass.
        """
        logits = self._take_logits()
        if counts is None:
            counts = ranks.all_sum(self._count(logits, batch)) if share_counts else self._count(logits, batch)
        routed, targets, chosen = counts[0], counts[1], counts[2:]
        probabilities = (logits.float().softmax(-1) * batch.filled.view(-1, 1)).sum((0, 1))
        return (probabilities * (chosen * targets / routed**2).float()).sum() * (len(chosen) * self._coefficient)

    def _take_logits(self) -> Tensor:
        """Removes the logits that the hooks kept, and returns them as (routers, tokens, experts)."""
        return torch.stack([vars(router).pop("kept_logits").flatten(0, -2) for router in self._routers])

    def _count(self, logits: Tensor, batch: Rows) -> Tensor:
        """Returns one vector: the tokens summed over all routers, the targets, and then each expert's tokens."""
        filled = batch.filled.view(1, -1, 1)
        chosen = torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, logits.topk(self._top_k).indices, True)
        routed = filled.sum().view(1) * len(logits)
        return torch.cat([routed, torch.full_like(routed, batch.learned), (chosen & filled).sum((0, 1))]).double()


def _keep_logits(index: int, router: nn.Module, inputs: Any, output: Any) -> None:
    router.kept_logits = output[index] if isinstance(output, tuple) else output

"""Makes a transformers model take packed rows and return their summed loss."""

import logging
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation

from dstrain.data.text.rows import Rows
from dstrain.kernels.head_loss import IGNORED
from dstrain.tasks.lm.attention import PACKED
from dstrain.tasks.lm.head import find_head

_PROBED_TOKENS = 256

log = logging.getLogger(__name__)


class Scorer:
    """Makes `model(rows=batch)` return the loss. Other calls work as before."""

    def __init__(self, model: Any, packing: bool) -> None:
        _swap_slow_layers(model)
        self.head, self._packing = find_head(model), packing
        self._config, self._stock_attention = model.config, model.config._attn_implementation
        self._model, self._stock_forward = model, model.forward
        if self.head:
            self.head.linear.forward = self.head.forward  # type: ignore[method-assign, assignment]
        else:
            log.warning(f"{type(model).__name__} has no plain linear head, so all its logits are held at once.")
        model.forward = update_wrapper(partial(self._forward), model.forward)  # `generate` reads the signature

    def run_stock_operators(self, tokens: Tensor) -> None:
        """Runs a forward pass with transformers' own attention, so that FLOPs can be counted. Logits come in chunks."""
        self._choose_attention(packed=False)
        if not self.head:
            self._stock_forward(input_ids=tokens, use_cache=False)
            return
        for part in self.head.body(input_ids=tokens, use_cache=False)[0].split(_PROBED_TOKENS, dim=1):
            self.head.linear(part)

    def _forward(self, *args: Any, rows: Rows | None = None, **kwargs: Any) -> Any:
        self._choose_attention(packed=rows is not None)
        return self._stock_forward(*args, **kwargs) if rows is None else self._loss(rows)

    def route(self, rows: Rows) -> None:
        """Runs a forward pass without the head, to find out which experts the routers choose."""
        self._choose_attention(packed=True)
        (self.head.body if self.head else self._stock_forward)(**self._inputs(rows))

    def _loss(self, rows: Rows) -> Tensor:
        if self.head:
            hidden, compiled = self.head.body(**self._inputs(rows))[0], vars(self._model).get("is_compiled", False)
            return self.head.linear(hidden, (rows.targets, rows.chosen), compiled)
        logits = self._stock_forward(**self._inputs(rows)).logits.flatten(0, 1).float()
        return F.cross_entropy(logits, rows.targets.flatten(), ignore_index=IGNORED, reduction="sum")

    def _inputs(self, rows: Rows) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": rows.tokens, "use_cache": False}
        if not self._packing:
            return inputs
        torch._dynamo.maybe_mark_dynamic(rows.bounds, 0)  # one compiled block serves any number of documents
        # Given a mask, transformers does not search the positions for documents, which would stall a GPU.
        everything = torch.ones_like(rows.tokens, dtype=torch.bool)
        return inputs | {"attention_mask": everything, "position_ids": rows.positions, "document_bounds": rows.bounds}

    def _choose_attention(self, packed: bool) -> None:
        """Sets the attention implementation. It stays set after the call, since backward may recompute a layer."""
        wanted = PACKED if packed else self._stock_attention
        if self._packing and self._config._attn_implementation != wanted:
            self._config._attn_implementation = wanted


def _swap_slow_layers(model: nn.Module) -> None:
    """Replaces transformers' tanh GELUs, which take eight operators and keep four results, with torch's own."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) in (NewGELUActivation, FastGELUActivation):
                setattr(parent, name, nn.GELU(approximate="tanh"))

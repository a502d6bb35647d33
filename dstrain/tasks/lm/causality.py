"""Checks that a model's outputs do not depend on later tokens, which it is to predict."""

from typing import Any

import torch

from dstrain.errors import UserError
from dstrain.tasks.lm.generation import position_limit

_LENGTH = 12
_CUTS = (3, 5, 7)  # odd, so that none lies between blocks of tokens that see each other


@torch.compiler.set_stance("force_eager")
def require_causal(model: Any, device: torch.device) -> None:
    """Raises a UserError if changing the end of a row changes the logits before it.

    The batch also holds unchanged copies of the row. They show how much results vary by rounding alone, as they do in a
    mixture of experts.
    """
    length, vocabulary = min(_LENGTH, position_limit(model) or _LENGTH), model.config.get_text_config().vocab_size
    cuts = [cut for cut in _CUTS if cut < length] or [1]
    row = torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(0), device="cpu")
    changed = [torch.cat([row[:cut], (row[cut:] + vocabulary // 2) % vocabulary]) for cut in cuts]
    tokens = torch.stack([row, *changed, *[row] * len(cuts)]).to(device)
    first, *others = model(input_ids=tokens, use_cache=False).logits
    moved = [float((other[:cut] - first[:cut]).abs().max()) for other, cut in zip(others, cuts * 2, strict=True)]
    if min(moved[: len(cuts)]) > 4 * max(moved[len(cuts) :]) + 2e-6 * float(first.abs().max()):
        remedy = " Try is_decoder: true in model.params." if getattr(model.config, "is_decoder", None) is False else ""
        raise UserError(
            f"model: {type(model).__name__} is not causal. Its outputs depend on later tokens, so it would see what it "
            f"is to predict.{remedy}"
        )

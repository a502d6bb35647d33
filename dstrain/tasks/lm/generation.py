"""Continuing a prompt."""

from typing import Any

import numpy as np
import torch

from dstrain.errors import UserError
from dstrain.ops import ranks

_OPENING_TOKENS = 16


def position_limit(model: Any) -> int | None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def encode_prompt(tokenizer: Any, prompt: str, chat: bool | None = None, system: str | None = None) -> list[int]:
    """By default a prompt is a user's message if the tokenizer has a chat template."""
    if not (chat or system or (chat is None and tokenizer.chat_template)):
        tokens = tokenizer(prompt, verbose=False).input_ids
        if tokenizer("a").input_ids[-1] == tokenizer.eos_token_id:
            tokens = tokens[:-1]
        return tokens or [tokenizer.eos_token_id or 0]
    if not tokenizer.chat_template:
        raise UserError("The tokenizer has no chat template, so a prompt can only be continued.")
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))


def opening_of(document: np.ndarray) -> list[int]:
    """A stored chat up to its first reply, or the first words of a text."""
    size = int(np.argmax(document >= 0)) or min(_OPENING_TOKENS, len(document) // 2)
    return list(np.maximum(document, ~document)[:size].tolist())


def room_after(model: Any, prompt: list[int], wanted: int) -> int:
    if (limit := position_limit(model)) and len(prompt) > limit:
        raise UserError(f"A prompt has {len(prompt):,} tokens, but the model takes at most {limit:,}.")
    return min(wanted, limit + 1 - len(prompt)) if limit else wanted


@torch.compiler.set_stance("force_eager")  # each new length would be compiled anew
def generate(model: Any, tokenizer: Any, prompt: list[int], device: torch.device, most: int, **sampling: Any) -> str:
    """Greedy unless `sampling` is given. All ranks must call it alike."""
    tokens = torch.tensor([prompt], device=device)
    output = model.generate(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=room_after(model, prompt, most),
        max_length=None,
        use_cache=True,
        pad_token_id=tokenizer.eos_token_id,
        synced_gpus=ranks.world_size() > 1,
        do_sample=bool(sampling),
        **sampling or dict.fromkeys(["temperature", "top_p", "top_k"]),
    )
    # Decoded alone, the first new token could lose its leading space.
    before, after = (tokenizer.decode(part, skip_special_tokens=True) for part in (prompt, output[0].tolist()))
    return str(after[len(before) :])

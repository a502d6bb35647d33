"""Generates text from prompts."""

from functools import lru_cache, partial
from itertools import groupby, takewhile
from typing import Any

import numpy as np
import torch

from dstrain.data.text.encoding import Encoder
from dstrain.data.text.template import FAILURES
from dstrain.distributed import ranks
from dstrain.errors import UserError

_OPENING_TOKENS = 16
_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_encoder = lru_cache(maxsize=1)(Encoder)


def position_limit(model: Any) -> int | None:
    """Returns the most tokens that the model takes in a row, or None if it has no limit."""
    config = model.config.get_text_config()
    limit = next(filter(None, (getattr(config, name, None) for name in _LIMITS)), None)
    if not (isinstance(limit, int) and limit > 0):
        return None
    embeddings = getattr(model.base_model, "embeddings", None)
    if hasattr(embeddings, "create_position_ids_from_input_ids"):  # as in RoBERTa, positions start after the pad token
        return limit - int(getattr(embeddings, "padding_idx", None) or 0) - 1
    return limit


def stop_tokens(model: Any) -> list[int]:
    tokens = model.generation_config.eos_token_id
    return [tokens] if isinstance(tokens, int) else list(tokens or [])


def encode_prompt(tokenizer: Any, prompt: str, chat: bool | None = None, system: str | None = None) -> list[int]:
    """Returns a prompt's tokens. By default it is a user's message if the tokenizer has a chat template."""
    encoder = _encoder(tokenizer)
    if not (chat or system or (chat is None and tokenizer.chat_template)):
        return encoder.opening(prompt) + encoder.ids(prompt) or [tokenizer.eos_token_id or 0]
    if not tokenizer.chat_template:
        raise UserError("The tokenizer has no chat template, so a prompt can only be continued.")
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
    try:
        return encoder.ids(encoder.chats.template().prompt(messages))
    except FAILURES as error:
        raise UserError(f"The chat template fails on a prompt: {error}") from None


def opening_of(document: np.ndarray) -> list[int]:
    """Returns a prompt from a stored document: a chat up to its first reply, or the first words of a text."""
    size = int(np.argmax(document >= 0)) or min(_OPENING_TOKENS, len(document) // 2)
    return list(np.maximum(document, ~document)[:size].tolist())


def room_after(model: Any, prompt: list[int], wanted: int) -> int:
    """Returns how many of the `wanted` new tokens fit after the prompt."""
    if (limit := position_limit(model)) and len(prompt) > limit:
        raise UserError(f"A prompt has {len(prompt):,} tokens, but the model takes at most {limit:,}.")
    return min(wanted, limit + 1 - len(prompt)) if limit else wanted


def in_batches(model: Any, prompts: list[list[int]], wanted: int, size: int) -> list[list[list[int]]]:
    """Splits the prompts into batches, in order. Those of one batch have the same room for new tokens."""
    runs = [list(run) for _, run in groupby(prompts, lambda prompt: room_after(model, prompt, wanted))]
    return [run[start : start + size] for run in runs for start in range(0, len(run), size)]


@torch.compiler.set_stance("force_eager")  # each new length would be compiled anew
def generate(
    model: Any, tokenizer: Any, prompts: list[list[int]], device: torch.device, most: int, **sampling: Any
) -> list[str]:
    """Continues each prompt by up to `most` tokens, greedily unless `sampling` is given. All ranks must call it."""
    longest = max(prompts, key=len)
    gaps = [len(longest) - len(prompt) for prompt in prompts]
    # Each prompt is padded with its own first token, so that a repetition penalty sees no new ones.
    tokens = [prompt[:1] * gap + prompt for prompt, gap in zip(prompts, gaps, strict=True)]
    output = model.generate(
        input_ids=torch.tensor(tokens, device=device),
        attention_mask=torch.tensor([[0] * gap + [1] * (len(longest) - gap) for gap in gaps], device=device),
        max_new_tokens=room_after(model, longest, most),
        max_length=None,
        use_cache=True,
        pad_token_id=tokenizer.eos_token_id,
        synced_gpus=ranks.world_size() > 1,
        do_sample=bool(sampling),
        **sampling or dict.fromkeys(["temperature", "top_p", "top_k"]),
    )
    decode = partial(tokenizer.decode, skip_special_tokens=True)
    stops = stop_tokens(model)
    written = [list(takewhile(lambda token: token not in stops, new)) for new in output[:, len(longest) :].tolist()]
    pairs = zip(prompts, written, strict=True)
    # Decoded alone, the first new token could lose its leading space.
    return [decode(prompt + new)[len(decode(prompt)) :] for prompt, new in pairs]

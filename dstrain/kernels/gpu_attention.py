"""`document_attention` on a GPU, through torch's own kernels. Nothing here synchronises with the device.

The arguments are those of `document_attention`.
"""

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

# Up to torch 2.11, fewer heads of keys than of queries need no switch.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}
_TO_ROWS = "(row token) head width -> row head token width"
_TO_TOKENS = "row head token width -> (row token) head width"


def gpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    length: int,
    scale: float,
    dropout: float,
    window: int,
    cap: float,
) -> Tensor:
    """Uses FlashAttention where it applies, FlexAttention for soft-capped scores, and otherwise an explicit mask."""
    width, capability = query.shape[-1], torch.cuda.get_device_capability(query.device)
    widest = 256 if capability in ((8, 0), (9, 0)) else 192  # the others lack shared memory for backward
    suits_flash = query.dtype.itemsize == 2 and width == value.shape[-1] and width % 8 == 0 and width <= widest
    if capability >= (8, 0) and not dropout:
        if suits_flash and not cap:
            return by_varlen(query, key, value, bounds, length, scale, window)
        if cap and width >= 16:
            attend = by_flex if torch.compiler.is_compiling() else _compiled_flex()
            return attend(query, key, value, bounds, length, scale, window, cap)
    return by_mask(query, key, value, bounds, length, scale, dropout, window, cap)


def by_varlen(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, length: int, scale: float, window: int) -> Any:
    reach = (window - 1 if window else -1, 0)
    return varlen_attn(query, key, value, bounds, bounds, length, length, scale=scale, window_size=reach, **_GROUPED)


def by_flex(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, length: int, scale: float, window: int, cap: float
) -> Tensor:
    def capped(score: Tensor, *indices: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    q, k, v = (rearrange(each, _TO_ROWS, token=length) for each in (query, key, value))
    mask = create_block_mask(_mask_function(bounds, len(q), length, window), len(q), None, length, length, query.device)
    with torch.autocast(query.device.type, enabled=False):
        output: Any = flex_attention(q, k, v, capped, mask, scale, enable_gqa=True)
    return rearrange(output, _TO_TOKENS)


def by_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    length: int,
    scale: float,
    dropout: float,
    window: int,
    cap: float,
) -> Tensor:
    # torch's kernel for masks needs as many heads of keys as of queries.
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    q, k, v = (rearrange(each, _TO_ROWS, token=length) for each in (query, key, value))
    rows, places = (torch.arange(count, device=query.device) for count in (len(q), length))
    mask = _mask_function(bounds, len(q), length, window)(rows[:, None, None, None], None, places[:, None], places)
    if not cap:
        return rearrange(F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale), _TO_TOKENS)
    scores = (cap * torch.tanh((q @ k.mT).float() * (scale / cap))).masked_fill(~mask, -torch.inf)
    return rearrange(F.dropout(scores.softmax(-1), dropout).to(v.dtype) @ v, _TO_TOKENS)


def _mask_function(bounds: Tensor, rows: int, length: int, window: int) -> Callable[..., Tensor]:
    """Returns a function that says whether a query may see a key, in the form of FlexAttention's `mask_mod`."""
    tokens = torch.arange(rows * length, dtype=bounds.dtype, device=bounds.device)
    documents = torch.bucketize(tokens, bounds, right=True).view(rows, length)

    def may_see(row: Tensor, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (documents[row, query] == documents[row, key]) & (query >= key) & (query - key < (window or length))

    return may_see


@cache
def _compiled_flex() -> Any:
    """Compiles FlexAttention, which would otherwise store all scores. Each window and row count needs a graph."""
    return torch._dynamo.config.patch(recompile_limit=64)(torch.compile(by_flex, dynamic=False))

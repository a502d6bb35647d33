"""Causal attention within the documents of packed rows. It is one operator, however many documents there are."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.flop_counter import register_flop_formula

from dstrain.kernels.gpu_attention import gpu_attention
from dstrain.tensors import product_type

_QUERY_BLOCK = 128
aten = torch.ops.aten


def document_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    length: int,
    scale: float,
    dropout: float = 0.0,
    window: int = 0,
    cap: float = 0.0,
) -> Tensor:
    """Computes causal attention in which each token sees only its own document.

    Args:
        query: Shape (tokens, heads, width).
        key: Shape (tokens, heads, width), perhaps with fewer heads than `query`.
        value: Like `key`.
        bounds: The index of each document's first token, and then the number of tokens, as int32.
        length: The tokens in a row. No document crosses from one row into the next.
        scale: The factor on the scores.
        dropout: The share of attention weights to drop.
        window: How many tokens a query sees, itself included, or 0 for no limit.
        cap: The limit of soft-capped scores, or 0 for none.
    """
    dtype = product_type(value)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    window = window if window < length else 0
    # The memory plan watches its trial pass through a dispatch mode, in which this operator stands in for any kernel.
    if query.is_cuda and (torch.compiler.is_compiling() or not is_in_torch_dispatch_mode()):
        return gpu_attention(query, key, value, bounds, length, scale, dropout, window, cap)
    # With its seed as an input, the operator drops the same weights in backward and whenever it is recomputed.
    seed = torch.randint(2**62, (), device="cpu") if dropout else None
    return _attend(query, key, value, bounds, seed, scale, dropout, window, cap, length)[0]


def _suits_cpu_kernel(query: Tensor, value: Tensor, *options: float) -> bool:
    return query.is_cpu and query.shape[-1] == value.shape[-1] and not any(options)


def _each_document(bounds: Tensor, *tensors: Tensor) -> Iterator[list[Tensor]]:
    for start, stop in pairwise(bounds.tolist()):
        yield [tensor[start:stop].transpose(0, 1)[None] for tensor in tensors]


@torch.library.custom_op("dstrain::document_attention", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    seed: Tensor | None,
    scale: float,
    dropout: float,
    window: int,
    cap: float,
    length: int,
) -> tuple[Tensor, Tensor]:
    output, log_sums = _empty_results(query, key, value)
    if _suits_cpu_kernel(query, value, dropout, window, cap):
        for q, k, v, *places in _each_document(bounds, query, key, value, output, log_sums):
            results = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True, scale=scale)
            torch._foreach_copy_(places, results)
        return output, log_sums
    with torch.autocast(query.device.type, enabled=False):
        q, k, v, out, sums = _grouped(key.shape[1], query, key, value, output, log_sums[..., None])
        for rows, columns, scores, kept in _blocks(q, k, bounds, seed, scale, dropout, window, cap):
            sums[:, :, rows] = scores.logsumexp(-1, keepdim=True)
            out[:, :, rows] = scores.softmax(-1).mul_(kept).to(v.dtype) @ v[:, :, columns]
    return output, log_sums


@_attend.register_fake
def _empty_results(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(*query.shape[:2], value.shape[-1]), query.new_empty(query.shape[:2], dtype=torch.float32)


@register_flop_formula(torch.ops.dstrain.document_attention)
def _flops(query: torch.Size, *rest: Any, **others: Any) -> int:
    """Counts as if each row were one document. Without a formula, the compiler would think recomputing is free."""
    return 2 * query.numel() * rest[-1]


@torch.library.custom_op("dstrain::document_attention_backward", mutates_args=())
def _attend_backward(
    gradient: Tensor,
    output: Tensor,
    log_sums: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    seed: Tensor | None,
    scale: float,
    dropout: float,
    window: int,
    cap: float,
) -> list[Tensor]:
    if _suits_cpu_kernel(query, value, dropout, window, cap):
        gradients = _empty_gradients(gradient, output, log_sums, query, key, value)
        for parts in _each_document(bounds, gradient, query, key, value, output, log_sums, *gradients):
            results = aten._scaled_dot_product_flash_attention_for_cpu_backward(*parts[:6], 0.0, True, scale=scale)
            torch._foreach_copy_(parts[6:], results)
        return gradients
    gradients = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (query, key, value)]
    with torch.autocast(query.device.type, enabled=False):
        expected = (gradient.float() * output).sum(-1, keepdim=True)
        tensors = (query, key, value, gradient, log_sums[..., None], expected, *gradients)
        q, k, v, d_out, sums, expected, d_q, d_k, d_v = _grouped(key.shape[1], *tensors)
        for rows, columns, scores, kept in _blocks(q, k, bounds, seed, scale, dropout, window, cap):
            slope = (1 - (scores / cap).square()).clamp_(min=0) * scale if cap else scale
            weights = scores.sub_(sums[:, :, rows]).exp_()
            d_v[:, :, columns] += ((weights * kept).to(v.dtype).mT @ d_out[:, :, rows]).sum(1, keepdim=True)
            d_weights = (d_out[:, :, rows] @ v[:, :, columns].mT).float().mul_(kept)
            d_scores = d_weights.sub_(expected[:, :, rows]).mul_(weights).mul_(slope).to(q.dtype)
            d_q[:, :, rows] = d_scores @ k[:, :, columns]
            d_k[:, :, columns] += (d_scores.mT @ q[:, :, rows]).sum(1, keepdim=True)
    return [each.to(query.dtype) for each in gradients]


@_attend_backward.register_fake
def _empty_gradients(gradient: Tensor, output: Tensor, log_sums: Tensor, *inputs: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs[:3]]


def _grouped(groups: int, *tensors: Tensor) -> list[Tensor]:
    return [rearrange(each, "token (group head) width -> group head token width", group=groups) for each in tensors]


def _blocks(
    q: Tensor, k: Tensor, bounds: Tensor, seed: Tensor | None, scale: float, dropout: float, window: int, cap: float
) -> Iterator[tuple[slice, slice, Tensor, Tensor | float]]:
    """Yields blocks of queries, as their slice, the slice of keys in reach, the masked scores and dropout's factors."""
    generator = None if seed is None else torch.Generator(q.device).manual_seed(int(seed))
    for start, stop in pairwise(bounds.tolist()):
        for first in range(start, stop, _QUERY_BLOCK):
            rows = slice(first, min(first + _QUERY_BLOCK, stop))
            columns = slice(max(start, first - window + 1) if window else start, rows.stop)
            scores = ((q[:, :, rows] * scale) @ k[:, :, columns].mT).float()
            if cap:
                scores.div_(cap).tanh_().mul_(cap)
            barred, diagonal = scores.new_full(scores.shape[-2:], -torch.inf), first - columns.start
            scores += barred.triu(diagonal + 1) + (barred.tril(diagonal - window) if window else 0)
            yield rows, columns, scores, _dropout_factors(scores, dropout, generator) if dropout else 1.0


def _dropout_factors(scores: Tensor, share: float, generator: torch.Generator | None) -> Tensor:
    return torch.empty_like(scores).bernoulli_(1 - share, generator=generator).div_((1 - share) or 1)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.options = inputs[5:-1]


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return (*_attend_backward(gradient.contiguous(), *ctx.saved_tensors, *ctx.options), *[None] * 7)


_attend.register_autograd(_backward, setup_context=_save_for_backward)

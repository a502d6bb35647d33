"""Unmasked attention in bf16 on a CPU without AMX, where matrix products are twice as fast as torch's fused kernel.

As in that kernel, the backward pass computes the weights again. Unlike there, the scores are rounded to bf16.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.kernels.rerouting import needs_stock_operators, replace_function
from dstrain.tensors import product_type

_SCORES_OF_A_HEAD = range(2**10, 2**21)
_SCORES_AT_ONCE = 2**21


def accelerate_attention(model: nn.Module) -> list[str]:
    """Changes timm's attention layers, in place, and returns their names."""
    changed = []
    for name, layer in model.named_modules() if _gains_here() else []:
        if getattr(layer, "fused_attn", False) and "forward" not in vars(layer):
            replace_function(layer, F.scaled_dot_product_attention, attention)
            changed.append(name)
    return changed


def _gains_here() -> bool:
    suits = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    return suits and not torch.cuda.is_available()


def attention(query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> Tensor:
    """`F.scaled_dot_product_attention`, which still serves any other case."""
    given = {name for name, option in options.items() if isinstance(option, Tensor) or option}
    if (
        others
        or given - {"scale"}
        or not (query.is_cpu and product_type(query) == torch.bfloat16)
        or not (query.dim() == 4 and query.shape[:2] == key.shape[:-2] == value.shape[:-2] and query.numel())
        or query.shape[2] * key.shape[2] not in _SCORES_OF_A_HEAD
        or needs_stock_operators()
    ):
        return F.scaled_dot_product_attention(query, key, value, *others, **options)
    scale = query.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
    return product_attention(query.bfloat16(), key.bfloat16(), value.bfloat16(), scale)


def _pieces(scale: float, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """For a few heads at a time: the weights, and those heads of each tensor. The first two are queries and keys."""
    step = _SCORES_AT_ONCE // (tensors[0].shape[2] * tensors[1].shape[2])
    for query, key, *others in zip(*(each.flatten(0, 1).split(step) for each in tensors), strict=True):
        yield ((query * scale) @ key.mT).softmax(-1), query, key, *others


@torch.library.custom_op("dstrain::attention", mutates_args=())
def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    output = _empty_output(query, key, value, scale)
    for weights, _, _, v, out in _pieces(scale, query, key, value, output):
        torch.bmm(weights, v, out=out)
    return output


@_attend.register_fake
def _empty_output(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    return query.new_empty(*query.shape[:3], value.shape[3])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.scale = inputs[3]


@torch.autograd.function.once_differentiable
def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs = ctx.saved_tensors
    d_query, d_key, d_value = gradients = [each.new_empty(each.shape) for each in inputs]
    for weights, q, k, v, d_out, d_q, d_k, d_v in _pieces(ctx.scale, *inputs, grad, *gradients):
        d_scores = torch._softmax_backward_data(d_out @ v.mT, weights, -1, weights.dtype)
        torch.bmm(d_scores, k, out=d_q)
        torch.bmm(d_scores.mT, q, out=d_k)
        torch.bmm(weights.mT, d_out, out=d_v)
    return d_query.mul_(ctx.scale), d_key.mul_(ctx.scale), d_value, None


_attend.register_autograd(_backward, setup_context=_remember)
product_attention = torch.ops.dstrain.attention.default

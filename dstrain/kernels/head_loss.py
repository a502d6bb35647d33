"""A linear output layer fused with cross-entropy, which holds only one chunk of logits at a time.

Each chunk's gradients are computed in the forward pass, while its logits exist, so no product is computed twice.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from dstrain.tensors import product_type

IGNORED = -100
# The logits of one chunk. Each chunk reads the whole head three times, so small ones are slow.
CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**29}
_IN_CACHE = 3 * 2**19


@torch.compiler.disable
def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    chosen: Tensor,
    scale: float = 1.0,
    cap: float = 0.0,
    compiled: bool = False,
) -> Tensor:
    """Returns the summed cross-entropy of `scale * linear(hidden, weight, bias)`, soft-capped at `cap` if given.

    Only the tokens at the flat indices `chosen` count. The caller finds them on the host, to avoid waiting for the GPU.
    With `compiled`, the softmax is compiled on a GPU.
    """
    dtype = product_type(weight)
    wanted = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in (hidden, weight, bias)]
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    return _HeadLoss.apply(hidden, weight, bias, targets, chosen, wanted, dtype, scale, cap, compiled)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        # Not `save_for_backward`: these are no activations, and are handed on as soon as backward begins.
        total, *ctx.gradients = _loss_and_gradients(*arguments)
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        gradients = zip(vars(ctx).pop("gradients"), ctx.needs_input_grad, strict=False)
        return (*(gradient.mul_(factor) if needed else None for gradient, needed in gradients), *[None] * 7)


@torch.library.custom_op("dstrain::head_loss", mutates_args=())
def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    chosen: Tensor,
    wanted: list[bool],
    dtype: torch.dtype,
    scale: float,
    cap: float,
    compiled: bool,
) -> list[Tensor]:
    total, d_hidden, d_weight, d_bias = results = _zeros(hidden, weight, bias, targets, chosen, wanted)
    score = _score_in_pieces if hidden.is_cpu and dtype != torch.float32 else _score
    score = _score_compiled if compiled and hidden.is_cuda else score
    with torch.autocast(hidden.device.type, enabled=False):
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        chunks = -(-len(chosen) * len(weight) // CHUNK_LOGITS["cuda" if hidden.is_cuda else "cpu"])
        for rows in chosen.tensor_split(chunks) if chunks else []:
            inputs = hidden[rows].to(dtype)
            loss, d_logits = score(_products(inputs, weight, bias), targets[rows, None], scale, cap)
            total += loss
            if wanted[0]:
                d_hidden[rows] = (d_logits @ weight).float()
            if wanted[1]:
                _add_product(d_weight, d_logits.T, inputs)
            if wanted[2]:
                d_bias += d_logits.sum(0, dtype=torch.float32)
            del d_logits  # before the next chunk's are made
    return results


@_loss_and_gradients.register_fake
def _zeros(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, chosen: Tensor, wanted: list[bool], *rest: Any
) -> list[Tensor]:
    full_shapes = (hidden.shape, weight.shape, weight.shape[:1])
    shapes = [shape if needed else (0,) for shape, needed in zip(full_shapes, wanted, strict=True)]
    return [hidden.new_zeros(shape, dtype=torch.float32) for shape in [(), *shapes]]


@register_flop_formula(torch.ops.dstrain.head_loss)
def _forward_flops(hidden: torch.Size, weight: torch.Size, *rest: Any, **others: Any) -> int:
    return 2 * hidden.numel() * weight[0]


def _products(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if inputs.is_cuda or inputs.dtype != torch.float32:
        return F.linear(inputs, weight, bias)
    # MKL writes rows as long as a vocabulary at well under its full speed, so the result is laid out transposed.
    return (weight @ inputs.T if bias is None else torch.addmm(bias[:, None], weight, inputs.T)).T


def _score(products: Tensor, targets: Tensor, scale: float, cap: float) -> tuple[Tensor, Tensor]:
    """Returns the loss and its gradient with respect to `products`, which may be overwritten."""
    logits = products.float()
    if scale != 1:
        logits *= scale
    if cap:
        slope = (1 - logits.div_(cap).tanh_().square()).mul_(scale)
        logits *= cap
    logits -= logits.amax(1, keepdim=True)
    right = logits.gather(1, targets)
    sums = logits.exp_().sum(1, keepdim=True)
    gradient = logits.div_(sums)
    if torch.compiler.is_compiling():  # a comparison joins the kernel before it, and a scatter would not
        gradient = gradient - (torch.arange(logits.shape[1], device=logits.device) == targets).float()
    else:
        gradient.scatter_add_(1, targets, torch.full_like(right, -1))
    if cap or scale != 1:
        gradient *= slope if cap else scale
    return (sums.log() - right).sum(), gradient.to(products.dtype)


def _score_in_pieces(products: Tensor, targets: Tensor, scale: float, cap: float) -> tuple[Tensor, Tensor]:
    """Runs `_score` on a few rows at a time, so that their fp32 copy stays in the CPU's cache."""
    total, step = products.new_zeros((), dtype=torch.float32), max(_IN_CACHE // products.shape[1], 1)
    for rows, wanted in zip(products.split(step), targets.split(step), strict=True):
        loss, rows[:] = _score(rows, wanted, scale, cap)
        total += loss
    return total, products


def _score_compiled(products: Tensor, targets: Tensor, scale: float, cap: float) -> tuple[Tensor, Tensor]:
    for tensor in (products, targets):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)  # each batch has another number of targets
    return _compiled_score()(products, targets, scale, cap)


@cache
def _compiled_score() -> Any:
    return torch.compile(_score, dynamic=False, options={"deterministic": torch.are_deterministic_algorithms_enabled()})


def _add_product(total: Tensor, first: Tensor, second: Tensor) -> None:
    """Adds `first @ second` to the fp32 tensor `total`, in place."""
    if first.dtype == total.dtype:
        total.addmm_(first, second)
    elif total.is_cuda and torch.cuda.get_device_capability(total.device) >= (8, 0):
        torch.addmm(total, first, second, out_dtype=total.dtype, out=total)
    elif first.dtype == torch.float16:  # no loss scale could cure an overflow here
        total.addmm_(first.float(), second.float())
    else:
        step = max(_IN_CACHE // total.shape[1], 1) if total.is_cpu else len(total)
        for rows, factor in zip(total.split(step), first.split(step), strict=True):
            rows += factor @ second

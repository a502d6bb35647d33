"""BatchNorm over the batches of all ranks, and with half-precision weights, on any device."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules._functions import SyncBatchNorm as CudaSyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm

from dstrain.distributed import ranks
from dstrain.kernels.rerouting import replace_function


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


@contextmanager
def averaging_statistics(norms: Sequence[_BatchNorm]) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each batch's weight, before its forward pass. The running statistics become the
    weighted mean of the batches', and nothing else about the layers changes."""
    before = [(norm.training, norm.momentum, copy.deepcopy(norm.num_batches_tracked)) for norm in norms]
    seen = 0

    def weigh(weight: int) -> None:
        nonlocal seen
        seen += weight
        for norm in norms:
            norm.train().momentum = weight / seen

    try:
        yield weigh
    finally:
        for norm, (training, momentum, updates) in zip(norms, before, strict=True):
            norm.train(training).momentum = momentum
            if norm.num_batches_tracked is not None and updates is not None:
                norm.num_batches_tracked.copy_(updates)


def adapt_batch_norms(model: nn.Module, data_size: int, *, synchronise: bool, half_weights: bool) -> None:
    """Reroute the model's calls of `F.batch_norm`, which also reaches subclasses with a forward of their own."""
    for module in batch_norms(model):
        asks_for_sync = isinstance(module, nn.SyncBatchNorm)
        sharing = data_size if synchronise or asks_for_sync else 1
        vars(module)["sharing_ranks"] = sharing  # for subclasses that never call F.batch_norm
        if sharing > 1 or half_weights:
            if type(module) is nn.SyncBatchNorm:
                vars(module)["forward"] = partial(_BatchNorm.forward, module)  # its own refuses CPU tensors
            replace_function(module, F.batch_norm, partial(_batch_norm, sharing))


def _batch_norm(
    sharing_ranks: int,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    # The statistics stay fp32, in which alone they keep moving, and the kernels want weights of the same type.
    weight, bias = (None if tensor is None else tensor.float() for tensor in (weight, bias))
    if not (sharing_ranks > 1 and training):
        return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    if x.is_cuda:
        group = torch.distributed.group.WORLD
        return CudaSyncBatchNorm.apply(x, weight, bias, running_mean, running_var, eps, momentum, group, sharing_ranks)
    y = _Normalise.apply(x.float(), running_mean, running_var, momentum, eps)
    if weight is not None:
        y = y * _per_channel(weight, x)
    if bias is not None:
        y = y + _per_channel(bias, x)
    return y.to(x.dtype)


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))


class _Normalise(torch.autograd.Function):
    """Zero mean and unit variance per channel, over the samples of all ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, running_mean: Any, running_var: Any, momentum: float, eps: float) -> Tensor:
        ctx.dims = [0, *range(2, x.ndim)]
        var, mean = (moment.double() for moment in torch.var_mean(x, ctx.dims, correction=0))
        sums = ranks.all_sum(torch.stack([torch.ones_like(mean), mean, var + mean**2]) * (x.numel() / x.shape[1]))
        ctx.count = sums[0, 0].item()
        mean = sums[1] / ctx.count
        var = (sums[2] / ctx.count - mean**2).clamp(min=0)
        if running_mean is not None:
            running_mean.lerp_(mean.float(), momentum)
            running_var.lerp_((var * ctx.count / (ctx.count - 1)).float(), momentum)
        inverse_std = _per_channel((var + eps).rsqrt().float(), x)
        y = (x - _per_channel(mean.float(), x)) * inverse_std
        ctx.save_for_backward(x, _per_channel(mean.float(), x), inverse_std)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, inverse_std = ctx.saved_tensors
        y = (x - mean) * inverse_std
        shift, tilt = ranks.all_sum(torch.stack([grad.sum(ctx.dims), (grad * y).sum(ctx.dims)])) / ctx.count
        return (grad - _per_channel(shift, x) - y * _per_channel(tilt, x)) * inverse_std, None, None, None, None

"""OMNet's layers over clouds of shape (clouds, points, channels), rearranged to need less arithmetic.

A mask has the shape (clouds, points) and is True for the points that count. None stands for all of them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from dstrain.distributed import ranks


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask[..., None].to(x.dtype)


def argmax_over_points(x: Tensor) -> Tensor:
    if not x.is_cpu:
        return x.argmax(dim=1)
    # On a CPU only the pooling kernel is vectorised along the channels.
    column = rearrange(x, "cloud point (one channel) -> cloud channel point one", one=1)
    return F.max_pool2d(column, (x.shape[1], 1), return_indices=True)[1].flatten(1)


def max_over_points(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """The maximum of x × mask, without keeping that product for backward."""
    winners = argmax_over_points(masked(x.detach(), mask))
    largest = x.gather(1, winners[:, None])[:, 0]
    return largest if mask is None else largest * mask.gather(1, winners)


class MomentNorm(nn.BatchNorm1d):
    """A BatchNorm that takes a batch's mean, variance and count, and returns the scale and shift to apply."""

    sharing_ranks = 1
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, moments: tuple[Tensor, Tensor, int] | None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        mean, var = self._track(*moments) if moments else (self.running_mean, self.running_var)
        scale = self.weight * (var + self.eps).rsqrt()
        return scale, self.bias - mean * scale

    def _track(self, mean: Tensor, var: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if self.sharing_ranks > 1:
            first, second = _SumOverRanks.apply(
                torch.stack([mean.double(), var + mean.double() ** 2]) / self.sharing_ranks
            )
            mean, var, count = first.to(mean.dtype), (second - first**2).to(var.dtype), count * self.sharing_ranks
        self.running_mean.lerp_(mean.detach(), self.momentum)
        self.running_var.lerp_(var.detach() * (count / (count - 1)), self.momentum)
        self.num_batches_tracked += 1
        return mean, var


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return ranks.all_sum(x.clone())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ranks.all_sum(grad.clone(memory_format=torch.contiguous_format))


class _WideningLayer(nn.Linear):
    """Linear, BatchNorm and ReLU for an output much wider than each point's input.

    The output's statistics follow from the input's covariance, so the norm is folded into the weights even in training.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.norm = MomentNorm(outputs)

    def _folded(self, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the weight and bias with the norm folded in. `bias` may have a row for each cloud."""
        scale, shift = self.norm(self._moments(x, weight, bias) if self.norm.training else None)
        return weight * scale[:, None], bias * scale + shift

    def _moments(self, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, int]:
        with torch.autocast(x.device.type, enabled=False):
            x, weight = (tensor.to(self.norm.running_mean.dtype) for tensor in (x, weight))
            centres = x.mean(dim=1)
            rows = (x - centres.detach()[:, None]).flatten(0, 1)  # a covariance's derivative by the mean is zero
            within_clouds = ((weight @ (rows.T @ rows / len(rows))) * weight).sum(dim=1).clamp(min=0)
            means = centres @ weight.T + bias
            mean = means.mean(dim=0)
            return mean, within_clouds + (means - mean).square().mean(dim=0), len(rows)


class JoinedLayer(_WideningLayer):
    """A layer over each point's features joined to its cloud's. The cloud's part is multiplied only once."""

    def forward(self, own: Tensor, common: Tensor) -> Tensor:  # type: ignore[override]
        # Zeros for the own features are cheaper than splitting the weight, whose gradient would have to be joined.
        per_cloud = F.linear(F.pad(common, (own.shape[-1], 0)), self.weight, self.bias)
        weight, bias = self._folded(own, self.weight[:, : own.shape[-1]], per_cloud)
        return torch.baddbmm(bias[:, None], own, weight.T.expand(len(own), -1, -1)).relu_()


class PooledLayer(_WideningLayer):
    """A layer followed by the mask and the maximum over points.

    The wide activations are used only to find each channel's largest point. They are not kept for backward, which runs
    on those points alone.
    """

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:  # type: ignore[override]
        weight, bias = self._folded(x, self.weight, self.bias)
        wide = F.linear(x.detach(), weight.detach())
        if mask is not None:
            wide += torch.zeros_like(wide[..., :1]).masked_fill_(~mask[..., None], -torch.inf)
        winners = repeat(argmax_over_points(wide), "cloud output -> cloud output input", input=self.in_features)
        largest = ((x.gather(1, winners) * weight).sum(dim=2) + bias).relu()
        return largest if mask is None else largest * mask.any(dim=1, keepdim=True)

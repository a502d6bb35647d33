"""Dropout's draws on a CPU, where torch's take one slow call of the generator for each element."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_LEVELS = 2**16


def dropout_factors(
    shape: Sequence[int], share: float, like: Tensor, generator: torch.Generator | None = None
) -> Tensor:
    """Zero for about that share of the elements, and for the others what keeps the mean at 1.

    Each random number serves four elements, so the share is rounded to 65,536ths.
    """
    count, dropped = math.prod(shape), round(share * _LEVELS)
    if dropped == _LEVELS:
        return like.new_zeros(shape)
    numbers = like.new_empty(-(-count // 4), dtype=torch.int64).random_(-(2**63), None, generator=generator)
    kept = numbers.view(torch.int16)[:count].view(shape).ge(dropped - _LEVELS // 2)
    return kept.view(torch.uint8).to(like.dtype).mul_(_LEVELS / (_LEVELS - dropped))  # bytes convert faster than bools


class QuickDropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu) or torch.compiler.is_compiling():
            return super().forward(x)
        return x * dropout_factors(x.shape, self.p, x)

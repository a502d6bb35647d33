"""The contrastive losses, one value for each sample. They take fp32 unit vectors, and compute in fp32."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Up to this many bank rows for each negative, a CPU is faster multiplying with all rows than gathering some.
_DENSE_ROWS = 8
_SMALL_BANK = 2**15
_CACHED_VALUES = 2**19
# From this temperature on, the exponential of any logit fits fp32.
_NO_OVERFLOW = 0.02


def in_fp32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Turns autocast off for a function. In bf16, a cosine divided by 0.07 would be wrong by up to 0.03."""

    @wraps(function)
    def wrapper(first: Tensor, *others: Any) -> Tensor:
        with torch.autocast(first.device.type, enabled=False):
            return function(first, *others)

    return wrapper


def unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=1)


def _info_nce(positive: Tensor, negatives: Tensor) -> Tensor:
    """The cross-entropy of the positive's logit, given the log-sum-exp of the others."""
    return torch.logaddexp(positive, negatives) - positive


@in_fp32
def queue_loss(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """MoCo's loss: a query's positive is its own key, and its negatives are the whole queue."""
    scaled = queries / temperature
    return _info_nce((scaled * keys).sum(1), (scaled @ queue.T).logsumexp(1))


@in_fp32
def pair_loss(embeddings: Tensor, temperature: float) -> Tensor:
    """SimCLR's loss. Rows 2i and 2i + 1 are the two views of sample i, and all other rows are their negatives."""
    logits = (embeddings / temperature) @ embeddings.T
    logits.diagonal().fill_(-torch.inf)
    partners = torch.arange(len(embeddings), device=embeddings.device) ^ 1
    return F.cross_entropy(logits, partners, reduction="none").view(-1, 2).mean(1)


@in_fp32
def bank_loss(queries: Tensor, indices: Tensor, negatives: Tensor, bank: Tensor, temperature: float) -> Tensor:
    """NPID's loss: a query's positive is the bank's row at its index, and its row of `negatives` names the others."""
    scaled = queries / temperature
    large = len(bank) > max(_DENSE_ROWS * negatives.shape[1], _SMALL_BANK)
    if bank.is_cpu and large and temperature >= _NO_OVERFLOW:
        others = _streamed_logsumexp(scaled, negatives, bank)
    else:
        others = (scaled @ bank.T).gather(1, negatives).logsumexp(1)
    return _info_nce((scaled * bank[indices]).sum(1), others)


def _streamed_logsumexp(queries: Tensor, negatives: Tensor, bank: Tensor) -> Tensor:
    """Computes the log-sum-exp of the negatives' logits on a CPU, in chunks that fit its cache.

    The gradient is the softmax-weighted mean of the bank's rows, so it is computed in the same pass.
    """
    length = max(_CACHED_VALUES // bank.shape[1], 1)
    starts, totals, sums = torch.arange(length), torch.zeros(len(queries)), torch.zeros(queries.shape)
    for query, own, total, weighted in zip(queries.detach(), negatives, totals, sums, strict=True):
        for piece in own.split(length):
            # Bags of one row each: unlike indexing, this kernel prefetches.
            rows = torch.embedding_bag(bank, piece, starts[: len(piece)])[0]
            weights = (rows @ query).exp_()
            total += weights.sum()
            weighted += weights @ rows
    return totals.log() + ((queries - queries.detach()) * (sums / totals[:, None])).sum(1)

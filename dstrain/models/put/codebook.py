"""Two codebooks that follow moving averages of the features assigned to them."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

SMOOTHING = 1e-5
# The distance from a split code to its twin, in deviations per dimension of the features that it had.
SPLIT_DISTANCE = 0.2
CANDIDATES = 3


class Usage(NamedTuple):
    """For each code, sums over the features assigned to it. They add up over batches."""

    counts: Tensor
    features: Tensor
    squared_errors: Tensor

    def plus(self, other: "Usage | None") -> "Usage":
        return self if other is None else Usage._make(map(torch.add, self, other))


class DualCodebook(nn.Module):
    """Whole patches choose among the first `size` codes, and patches with a hole among the others."""

    codes: Tensor
    counts: Tensor
    sums: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("codes", torch.randn(2 * size, width))
        self.register_buffer("counts", torch.zeros(2 * size))
        self.register_buffer("sums", self.codes.clone())

    @torch.no_grad()
    def nearest(self, features: Tensor, whole: Tensor | None = None) -> Tensor:
        """Returns the token of each of `features`, [b, patches, width].

        `whole` says which patches have no hole. By default all count as whole.
        """
        codes, features = self.codes[: self.size] if whole is None else self.codes, features.float()
        with torch.autocast(features.device.type, enabled=False):  # half precision cannot tell near codes apart
            closeness = F.linear(features, codes, codes.square().sum(dim=1) / -2)
        books = rearrange(closeness, "b n (book code) -> book b n code", code=self.size)
        closeness = books[0] if whole is None else torch.where(whole[..., None], books[0], books[1])
        candidates = closeness.topk(min(CANDIDATES, self.size)).indices
        if whole is not None:
            candidates += self.size * ~whole[..., None]
        # The product's rounding, which varies with the batch's size, is too coarse to choose between a code and its
        # twin. Differences are exact enough.
        distances = codes[candidates].sub_(features[:, :, None]).square_().sum(dim=3)
        return candidates.gather(2, distances.argmin(dim=2, keepdim=True))[..., 0]

    @torch.no_grad()
    def usage(self, features: Tensor, tokens: Tensor) -> Usage:
        features, tokens = features.float().flatten(0, 1), tokens.flatten()
        errors = (features - self.codes[tokens]).square().sum(dim=1)
        return Usage._make(
            values.new_zeros(len(self.codes), *values.shape[1:]).index_add_(0, tokens, values)
            for values in (torch.ones_like(errors), features, errors)
        )

    @torch.no_grad()
    def follow(self, usage: Usage, decay: float) -> None:
        """Updates the moving averages and the codes from one update's usage."""
        self.counts.lerp_(usage.counts, 1 - decay)
        # A book that no patch has used yet stays as it is. All its codes would be divided by next to nothing.
        begun = self.counts.view(2, -1).any(dim=1).repeat_interleave(self.size)[:, None]
        self.sums.lerp_(usage.features, begun * (1 - decay))
        total = self.counts.sum()
        smoothed = (self.counts + SMOOTHING) / (total + len(self.counts) * SMOOTHING) * total
        self.codes.copy_(torch.where(begun, self.sums / smoothed[:, None], self.codes))

    @torch.no_grad()
    def revive(self, usage: Usage, below: float, random: np.random.Generator) -> None:
        """Replaces codes that have under `below` of their book's mean count, by splitting those with the most error.

        This needs only sums, so unlike a restart from sampled features it is the same however a batch is divided.
        """
        for first in (0, self.size):
            counts = self.counts[first : first + self.size]
            is_dead = counts < below * counts.mean()
            errors = usage.squared_errors[first : first + self.size].masked_fill(is_dead, 0)
            dead = first + is_dead.nonzero()[: int(errors.count_nonzero()), 0]
            # In the order of their numbers, or two nearly equal errors would let rounding decide who gets which twin.
            split = first + errors.argsort(descending=True, stable=True)[: len(dead)].sort().values
            directions = torch.from_numpy(random.standard_normal((len(dead), self.codes.shape[1]))).to(self.codes)
            deviations = (usage.squared_errors[split] / usage.counts[split] / self.codes.shape[1]).sqrt()
            self.codes[dead] = self.codes[split] + SPLIT_DISTANCE * deviations[:, None] * F.normalize(directions)
            self.counts[split] /= 2
            self.sums[split] /= 2
            self.counts[dead] = self.counts[split]
            self.sums[dead] = self.codes[dead] * self.counts[dead, None]

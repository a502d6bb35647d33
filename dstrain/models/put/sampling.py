"""Fills holes with tokens: the most confident patches first, each drawn from a few candidates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from dstrain.models.put.codec import black_out
from dstrain.models.put.transformer import UqTransformer

Candidates = Literal["likeliest", "central"]


@dataclass(frozen=True)
class Sampling:
    rounds: int
    """The most passes through the transformer. Each fills an equal share of an image's missing patches."""
    top_k: int
    temperature: float = 1.0
    candidates: Candidates = "likeliest"
    """Which `top_k` tokens may be drawn. The central ones lie nearest to the expected code: where the model is unsure,
    they are closer to the truth on average, and blander."""


@torch.no_grad()
def complete(
    model: UqTransformer,
    images: Tensor,
    known: Tensor,
    chances: Tensor,
    sampling: Sampling,
    agree: Callable[[int], int] = lambda rounds: rounds,
) -> Tensor:
    """Returns `images` with their holes filled. The pixels in the holes are never read.

    `chances` holds a uniform number for each patch, so an image's result does not depend on the rest of its batch.
    `agree` may raise the number of rounds, for ranks that must all make the same calls.
    """
    codec, codes = model.codec, model.codec.codebook.codes
    features, hole_shares = codec.encoder(black_out(images, known)), codec.hole_shares(known)
    tokens, missing = codec.codebook.nearest(features), hole_shares > 0
    counts = missing.sum(dim=1).tolist()
    quotas = [max(math.ceil(count / sampling.rounds), 1) for count in counts]
    rounds = max(math.ceil(count / quota) for count, quota in zip(counts, quotas, strict=True))
    in_quota = (torch.arange(max(quotas)) < torch.tensor(quotas)[:, None]).to(images.device)
    for _ in range(agree(rounds)):
        logits = model.predictor(features, hole_shares * missing).float()
        surest = logits.amax(dim=2).masked_fill(~missing, -math.inf).topk(max(quotas)).indices
        drawn = draw(logits.take_along_dim(surest[..., None], dim=1), chances.gather(1, surest), codes, sampling)
        filled = missing & torch.zeros_like(missing).scatter(1, surest, in_quota)
        tokens = torch.where(filled, tokens.scatter(1, surest, drawn), tokens)
        features = torch.where(filled[..., None], codes[tokens], features)
        missing &= ~filled
    return torch.where(known, images, codec.decoder(codes[tokens], images, known).float().clamp(-1, 1))


def draw(logits: Tensor, chances: Tensor, codes: Tensor, sampling: Sampling) -> Tensor:
    """Samples a token for each row of `logits`, by inverting the candidates' cumulative distribution at `chances`."""
    scores, codes = logits, codes[: logits.shape[-1]]
    if sampling.candidates == "central":
        scores = -torch.cdist(logits.softmax(dim=-1) @ codes, codes)
    candidates = scores.topk(min(sampling.top_k, len(codes))).indices
    running = (logits.gather(-1, candidates) / sampling.temperature).softmax(dim=-1).cumsum(dim=-1)
    place = (running[..., :-1] <= chances[..., None]).sum(dim=-1, keepdim=True)
    return candidates.gather(-1, place)[..., 0]

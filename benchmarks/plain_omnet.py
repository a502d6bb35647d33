"""OMNet in its straightforward form: every layer runs on every point, and features are joined before they are used.

The timing and the tests compare dstrain's form with it. The two share no code.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, per_point: bool = True) -> None:
        super().__init__()
        self.linear = nn.Conv1d(inputs, outputs, 1) if per_point else nn.Linear(inputs, outputs)
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.norm(self.linear(x)), inplace=True)


def blocks(*widths: int, per_point: bool = True) -> nn.Sequential:
    return nn.Sequential(*(Block(inputs, outputs, per_point) for inputs, outputs in pairwise(widths)))


class Iteration(nn.Module):
    def __init__(
        self,
        encoder: Sequence[int] = (64, 64, 64, 128, 1024),
        fusion: Sequence[int] = (1024, 1024, 512),
        decoder: Sequence[int] = (512, 256, 256),
        regressor: Sequence[int] = (2048, 1024, 512, 256),
    ) -> None:
        super().__init__()
        self.encoder, self.pool = blocks(3, *encoder[:-1]), Block(*encoder[-2:])
        self.join, self.fusion = Block(encoder[1] + 2 * encoder[-1], fusion[0]), blocks(*fusion)
        self.decoder, self.overlap = blocks(fusion[-1], *decoder), nn.Conv1d(decoder[-1], 2, 1)
        self.regressor = blocks(2 * (fusion[-1] + sum(decoder)), *regressor, per_point=False)
        self.regressor.append(nn.Linear(regressor[-1], 7))

    def forward(self, clouds: list[Tensor], masks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        own, whole, features, logits = [], [], [], []
        for cloud, mask in zip(clouds, masks, strict=True):
            second = self.encoder[:2](cloud.mT)
            own.append(second * mask)
            whole.append((self.pool(self.encoder[2:](second)) * mask).max(dim=2, keepdim=True).values)
        for this, other in [(0, 1), (1, 0)]:
            spread = [whole[side].expand(-1, -1, own[this].shape[2]) for side in (this, other)]
            x = fused = self.fusion(self.join(torch.cat([own[this], *spread], dim=1))) * masks[this]
            hidden = [x := block(x) for block in self.decoder]
            features += [fused, torch.cat(hidden, dim=1) * masks[this]]
            logits.append(self.overlap(x))
        return self.regressor(torch.cat(features, dim=1).max(dim=2).values), logits


class PlainOmNet(nn.Module):
    def __init__(self, iterations: int = 4, **widths: Sequence[int]) -> None:
        super().__init__()
        self.iterations = nn.ModuleList(Iteration(**widths) for _ in range(iterations))

    def named_as_dstrain(self) -> dict[str, Tensor]:
        tensors = self.state_dict(keep_vars=True)
        return {re.sub(r"(pool|join)\.linear", r"\1", name): tensor for name, tensor in tensors.items()}

    @torch.no_grad()
    def take(self, weights: dict[str, Tensor]) -> None:
        for name, tensor in self.named_as_dstrain().items():
            tensor.copy_(weights[name].view_as(tensor))

    def forward(self, source: Tensor, reference: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """The mean loss and the last pose."""
        masks = [torch.ones_like(cloud.mT[:, :1]) for cloud in (source, reference)]
        turn, shift = F.pad(torch.ones_like(truth[:, :1]), (0, 3)), torch.zeros_like(truth[:, 4:])
        current, aligned = source, turned(truth[:, :4], source) + truth[:, None, 4:]
        loss, class_weights = truth.new_zeros(()), truth.new_tensor([0.7, 0.3])
        for number, iteration in enumerate(self.iterations):
            output, logits = iteration([current.detach(), reference], masks)
            with torch.autocast(source.device.type, enabled=False):
                q, t = F.normalize(output[:, :4].to(truth.dtype)), output[:, 4:].to(truth.dtype)
                current = turned(q, current) + t[:, None]
                turn, shift = hamilton(q, turn.detach()), turned(q, shift.detach()[:, None])[:, 0] + t
                near = (torch.cdist(aligned, reference) < 0.1) & masks[0].mT.bool() & masks[1].bool()
                for scores, labels in zip(logits, [near.any(dim=2).long(), near.any(dim=1).long()], strict=True):
                    weighted = F.cross_entropy(scores.to(truth.dtype), labels, class_weights, reduction="none")
                    loss = loss + (weighted.sum(dim=1) / class_weights[labels].sum(dim=1)).mean() / 2
                loss = loss + F.l1_loss(turn, truth[:, :4]) + 4 * F.mse_loss(shift, truth[:, 4:])
            if number >= 1:
                masks = [scores.max(dim=1, keepdim=True).indices.to(scores.dtype) for scores in logits]
        return loss, torch.cat([turn, shift], dim=1)


def hamilton(p: Tensor, q: Tensor) -> Tensor:
    (a, b, c, d), (w, x, y, z) = p.unbind(-1), q.unbind(-1)
    parts = [
        a * w - b * x - c * y - d * z,
        a * x + b * w + c * z - d * y,
        a * y - b * z + c * w + d * x,
        a * z + b * y - c * x + d * w,
    ]
    return torch.stack(parts, dim=-1)


def turned(q: Tensor, points: Tensor) -> Tensor:
    conjugate = torch.cat([q[:, :1], -q[:, 1:]], dim=1)
    return hamilton(hamilton(q[:, None], F.pad(points, (1, 0))), conjugate[:, None])[..., 1:]

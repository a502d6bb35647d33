"""LARS and LAMB. They use the norms of whole tensors, even where ZeRO gives the optimizer flat shards."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from dstrain.config.schema import Fraction, NonNegative, Positive, Rule
from dstrain.distributed import ranks


class TrustRatioOptimizer(torch.optim.Optimizer):
    """The base of optimizers that scale each tensor's update by a ratio of norms."""

    default_rules: ClassVar[list[Rule]] = []

    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        super().__init__(params, defaults | {"trust_ratio": True})
        self.places: dict[Tensor, list[slice]] | None = None
        """Under ZeRO, each shard's slices, one for each parameter and in the same order on all ranks."""

    def pieces(self, parameter: Tensor, values: Tensor) -> list[Tensor]:
        return [values[place] for place in self.places[parameter]] if self.places else [values]

    def norms(self, parameter: Tensor, other: Tensor) -> Tensor:
        """Returns the norm of each tensor in `parameter` and in `other`, with shape [2, tensors]."""
        pieces = self.pieces(parameter, parameter) + self.pieces(parameter, other)
        norms = torch.stack([torch.linalg.vector_norm(piece) for piece in pieces]).view(2, -1)
        return ranks.all_sum(norms.square()).sqrt() if self.places else norms

    def scale(self, parameter: Tensor, update: Tensor, ratios: Tensor) -> None:
        torch._foreach_mul_(self.pieces(parameter, update), list(ratios))

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self.update(parameter, parameter.grad, self.state[parameter], group)

    def update(self, weight: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        raise NotImplementedError


class Lars(TrustRatioOptimizer):
    """SGD with layer-wise adaptive rate scaling. By default, biases and norm layers get no decay and no scaling.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate.
        momentum: The momentum factor.
        weight_decay: The L2 penalty, which is added to the gradient.
        trust_coefficient: The norm of a tensor's step relative to its own norm, at a rate of 1.
    """

    default_rules: ClassVar[list[Rule]] = [Rule(max_ndim=1, weight_decay=0, trust_ratio=False)]

    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegative,
        momentum: Fraction = 0.9,
        weight_decay: NonNegative = 0.0,
        trust_coefficient: Positive = 0.001,
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay, trust=trust_coefficient)

    def update(self, weight: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        update = grad.add(weight, alpha=group["weight_decay"])
        if group["trust_ratio"]:
            weight_norm, grad_norm = norms = self.norms(weight, grad)
            ratios = group["trust"] * weight_norm / (grad_norm + group["weight_decay"] * weight_norm)
            self.scale(weight, update, ratios.where(norms.all(dim=0), 1.0))
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        weight.sub_(state["momentum_buffer"].mul_(group["momentum"]).add_(update, alpha=group["lr"]))


class Lamb(TrustRatioOptimizer):
    """Adam with each tensor's step scaled to the tensor's norm.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates of the gradient's first and second moments.
        eps: Added to the root of the second moment.
        weight_decay: The decoupled decay, which is added to the step before it is scaled.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegative = 1e-3,
        betas: tuple[Fraction, Fraction] = (0.9, 0.999),
        eps: Positive = 1e-6,
        weight_decay: NonNegative = 0.0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def update(self, weight: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        beta1, beta2 = group["betas"]
        mean = state["exp_avg"].lerp_(grad, 1 - beta1) / (1 - beta1 ** state["step"])
        square = state["exp_avg_sq"].lerp_(grad.square(), 1 - beta2) / (1 - beta2 ** state["step"])
        update = mean.div_(square.sqrt_().add_(group["eps"])).add_(weight, alpha=group["weight_decay"])
        if group["trust_ratio"]:
            weight_norm, update_norm = norms = self.norms(weight, update)
            self.scale(weight, update, (weight_norm / update_norm).where(norms.all(dim=0), 1.0))
        weight.sub_(update, alpha=group["lr"])

"""Builds the optimizer that `solver.optimizer` names, and checks that it works on ZeRO's flat shards."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dstrain.config.schema import Optimization, Optimizer, Solver
from dstrain.config.targets import Target, resolve
from dstrain.errors import UserError
from dstrain.optim.groups import parameter_groups
from dstrain.tasks.base import MAIN

OPTIMIZERS = {
    "sgd": "torch.optim.SGD",
    "adam": "torch.optim.Adam",
    "adamw": "torch.optim.AdamW",
    "lars": "dstrain.optim.trust_ratio.Lars",
    "lamb": "dstrain.optim.trust_ratio.Lamb",
}


@dataclass(frozen=True)
class Part:
    """The optimizer and settings of one part of a task. `key` is its place in the config."""

    key: str
    settings: Optimization
    optimizer: Target


def parts_of(solver: Solver) -> dict[str, Part]:
    given = {MAIN: ("solver", solver)} | {name: (f"solver.parts.{name}", part) for name, part in solver.parts.items()}
    return {
        name: Part(key, settings, optimizer_target(f"{key}.optimizer", settings.optimizer))
        for name, (key, settings) in given.items()
    }


def optimizer_target(key: str, config: Optimizer) -> Target:
    target = resolve(key, config, OPTIMIZERS, positional=1)
    if config.target in OPTIMIZERS and "fused" in inspect.signature(target.factory).parameters:
        target = replace(target, params={"fused": not target.params.get("foreach")} | target.params)
    try:
        _trial_optimizer(target)
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        raise UserError(f"{key}.params: {error}") from None
    if config.target not in OPTIMIZERS and not _is_element_wise(target.build):
        raise UserError(
            f"{key}.target: {config.target} does not treat each element alike, so it would learn something else on "
            f"each ZeRO stage. Use an element-wise optimizer, or one of {', '.join(OPTIMIZERS)}."
        )
    return target


def base_rate(target: Target) -> float:
    return float(_trial_optimizer(target).defaults["lr"])


def state_slots(target: Target) -> int:
    """How many numbers the optimizer keeps for each parameter."""
    parameter = nn.Parameter(torch.ones(2, 2))
    parameter.grad = torch.ones(2, 2)
    optimizer = target.build([parameter])
    optimizer.step()
    return sum(isinstance(kept, Tensor) and kept.shape == (2, 2) for kept in optimizer.state[parameter].values())


def optimizer_groups(target: Target, config: Optimizer, module: nn.Module) -> list[dict[str, Any]]:
    rules = getattr(target.factory, "default_rules", [])
    return parameter_groups(target.key, module, config, _trial_optimizer(target).defaults, rules)


def _trial_optimizer(target: Target) -> torch.optim.Optimizer:
    return target.build([nn.Parameter(torch.zeros(1))])


def _is_element_wise(build: Callable[[list[nn.Parameter]], Any]) -> bool:
    """Whether the optimizer takes the same steps on a matrix as on the same numbers cut into two flat shards."""
    numbers = torch.randn(4, 128, 128, generator=torch.Generator().manual_seed(0))
    numbers *= torch.linspace(0.1, 2, 128)[:, None]

    def trained(cut: Callable[[Tensor], Any]) -> Tensor:
        parameters = [nn.Parameter(piece.clone()) for piece in cut(numbers[0])]
        optimizer = build(parameters)
        for gradient in numbers[1:]:
            for parameter, piece in zip(parameters, cut(gradient), strict=True):
                parameter.grad = piece.clone()
            optimizer.step()
        return torch.cat([parameter.detach().flatten() for parameter in parameters]) - numbers[0].flatten()

    whole = trained(lambda matrix: [matrix])
    try:
        sharded = trained(lambda matrix: matrix.flatten().tensor_split([4096]))
    except (ValueError, RuntimeError):
        return False  # it insists on matrices
    return bool((whole - sharded).norm() <= 1e-4 * whole.norm())

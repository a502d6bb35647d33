"""Decides which parameters are trained, and refuses any that would learn differently than in a plain loop."""

from collections import defaultdict
from itertools import pairwise

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from dstrain.config.schema import Solver
from dstrain.engine.sharded_build import lacks_values
from dstrain.engine.weight_writes import storage_of
from dstrain.errors import UserError, name_some, suggest
from dstrain.optim.groups import freeze
from dstrain.optim.optimizers import parts_of
from dstrain.tasks.base import Task, outside_parts


def freeze_parts(task: Task, solver: Solver) -> list[nn.Module]:
    """Applies the `freeze` patterns, and returns the modules that must stay in evaluation mode.

    Those are frozen norm layers, and frozen modules that are already in that mode, such as a teacher.
    """
    _require_plain_parameters(task)
    modules, parts = task.parts(), parts_of(solver)
    for name in modules.keys() ^ parts.keys():
        problem = "is required by this task." if name in modules else f"unknown key. {suggest(name, modules)}"
        raise UserError(f"solver.parts.{name}: {problem}")
    norms = [
        n for name, part in parts.items() for n in freeze(f"{part.key}.freeze", modules[name], part.settings.freeze)
    ]
    if strays := [name for name, parameter in outside_parts(task).items() if parameter.requires_grad]:
        raise UserError(f"task: no optimizer trains {name_some(strays)}. Freeze them, or list them in parts().")
    set_apart = [
        child for parent in task.modules() if parent.training for child in parent.children() if not child.training
    ]
    return norms + [module for module in set_apart if not any(p.requires_grad for p in module.parameters())]


def _require_plain_parameters(task: nn.Module) -> None:
    """Refuses parameters that are lazy, sparse or complex, or that share memory with another parameter."""
    spans = defaultdict(list)
    for name, parameter in task.named_parameters():
        if is_lazy(parameter):
            raise UserError(f"{name} belongs to a lazy layer, and has no shape yet. Give the layer its input size.")
        if parameter.layout != torch.strided or (parameter.is_complex() and parameter.requires_grad):
            remedy = "its torch.view_as_real()" if parameter.is_complex() else "a dense tensor"
            raise UserError(f"{name} is not a dense tensor of real numbers, which ZeRO needs. Store {remedy}.")
        if parameter.requires_grad and parameter.numel() and not lacks_values(parameter):
            length = 1 + sum((size - 1) * step for size, step in zip(parameter.shape, parameter.stride(), strict=True))
            spans[storage_of(parameter)].append((parameter.storage_offset(), length, length == parameter.numel(), name))
    for sharers in spans.values():
        for (start, length, dense, name), (later, _, also_dense, other) in pairwise(sorted(sharers)):
            if later < start + length and dense and also_dense:
                raise UserError(
                    f"{name} and {other} are two parameters in the same memory, which they would not go on sharing. "
                    "To tie them, use one nn.Parameter in both places."
                )

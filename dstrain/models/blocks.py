"""Finds the pieces of a model that are compiled, gathered and recomputed as one."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any

from torch import nn

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns a model's repeated blocks, such as its residual or attention blocks.

    They are the innermost modules with layers of their own, of which some parent holds several of one class.
    """
    composite = {m for m in model.modules() if m is not model and _is_composite(m)}
    # Plain sequences, and modules outside lists, are mostly parts of blocks. They count where nothing else is found.
    tiers: list[tuple[Any, set[nn.Module]]] = [
        (_LISTS, {m for m in composite if not isinstance(m, nn.Sequential)}),
        (nn.Module, composite),
    ]
    for parents, candidates in tiers:
        repeated: set[type] = set()
        for parent in model.modules():
            if isinstance(parent, parents):
                kinds = Counter(type(child) for child in parent.children() if child in candidates)
                repeated |= {kind for kind, count in kinds.items() if count > 1}
        if blocks := {m for m in candidates if type(m) in repeated}:
            return [m for m in model.modules() if m in blocks and sum(inner in blocks for inner in m.modules()) == 1]
    return []


def _is_composite(module: nn.Module) -> bool:
    can_be_called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    return can_be_called and any(list(child.parameters()) for child in module.children())


def split_into_regions(root: nn.Module, parts: list[nn.Module]) -> dict[str, nn.Module]:
    """Returns what can be recomputed, by its name below `root`: the repeated blocks, and what lies between them.

    Between the blocks, a region is a module with layers of its own, or a stretch of a plain `nn.Sequential`. Such a
    sequence is changed in place to call its stretches, which are not registered as its children.
    """
    names = {module: name for name, module in root.named_modules()}
    blocks = {block for part in parts for block in repeated_blocks(part)}

    def holds_block(module: nn.Module) -> bool:
        return not blocks.isdisjoint(module.modules())

    def below(parent: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        own_forward = vars(parent).get("forward")
        if type(parent) is nn.Sequential and (own_forward is None or getattr(own_forward, "func", None) is _in_turn):
            steps: list[nn.Module] = []
            for has_blocks, layers in groupby(parent, holds_block):
                for step in layers if has_blocks else _stretches(list(layers)):
                    steps.append(step)
                    yield from within(step) if has_blocks else [(f"{names[parent]}[{len(steps) - 1}]", step)]
            vars(parent)["forward"] = partial(_in_turn, steps)
        else:
            for child in parent.children():
                yield from within(child)

    def within(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        splits = holds_block(module) or isinstance(module, _LISTS)
        if module in blocks or (_is_composite(module) and not splits):
            yield names[module], module
        elif splits:
            yield from below(module)

    found = {module: name for part in parts for name, module in below(part)}
    return {name: module for module, name in found.items()}


def _stretches(layers: list[nn.Module]) -> list[nn.Module]:
    """Splits n layers into about √n stretches, which keeps the fewest activations.

    Only a layer with parameters may start one, since any other might work in place.
    """
    stretches: list[list[nn.Module]] = []
    for layer in layers:
        is_full = not stretches or len(stretches[-1]) >= math.isqrt(len(layers)) + (len(layers) > 1)
        if not stretches or (is_full and list(layer.parameters())):
            stretches.append([])
        stretches[-1].append(layer)
    return [nn.Sequential(*stretch) for stretch in stretches]


def _in_turn(steps: list[nn.Module], input: Any) -> Any:
    for step in steps:
        input = step(input)
    return input

"""What recording has to know about each of torch's operators."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

_ALLOCATORS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_FILLERS = ("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full")
_WRITERS = ("copy_", "fill_", "zero_", "bernoulli_", "uniform_", "normal_", "random_", "exponential_")


@dataclass(frozen=True)
class Traits:
    only_views: bool
    writes: tuple[tuple[int, str], ...]
    """The place and name of each argument that it changes."""
    statistics: tuple[int, ...]
    """BatchNorm's running statistics, which it changes without saying so."""
    repeatable: bool
    random: bool
    allocates: bool
    blank: bool
    """Its result is a buffer that a kernel from outside torch may fill unseen."""
    overwrites: bool
    """It does not read what it writes to."""


@cache
def traits_of(operator: Any) -> Traits:
    name, arguments = operator.overloadpacket.__name__, list(enumerate(operator._schema.arguments))
    communicates = "c10d" in operator.namespace
    return Traits(
        only_views=operator.is_view or (torch.Tag.inplace_view in operator.tags and "resize" not in name),
        writes=tuple((at, a.name) for at, a in arguments if communicates or (a.alias_info and a.alias_info.is_write)),
        statistics=tuple(at for at, a in arguments if "batch_norm" in name and a.name.startswith("running_")),
        repeatable=not (communicates or "rnn" in name),  # cuDNN's recurrent layers hide the state of their dropout
        random=torch.Tag.nondeterministic_seeded in operator.tags,
        allocates=name in _ALLOCATORS,
        blank=name in _ALLOCATORS + _FILLERS,
        overwrites=name in _WRITERS or any(argument.is_out for _, argument in arguments),
    )

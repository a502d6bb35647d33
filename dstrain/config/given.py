"""Makes the objects that were passed to `dstrain.train` importable as targets, such as `dstrain.config.given.model`."""

from collections.abc import Callable
from typing import Any

from dstrain.errors import UserError

KEYS = {"task": "task", "model": "model", "train_set": "dataloader.train", "val_set": "dataloader.val"}
FACTORIES: dict[str, Callable[..., Any]] = {}


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in KEYS:
        raise AttributeError(name)
    if name not in FACTORIES:
        raise UserError(f"{KEYS[name]}: it was a Python object. Pass it as {name}= again, or name it as a target.")
    return FACTORIES[name]

"""A training engine for large models, built on DeepSpeed."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dstrain.api import Result, evaluate, load_model, train
    from dstrain.solver.callbacks import Callback

__version__ = "0.1.0"
__all__ = ["Callback", "Result", "evaluate", "load_model", "train"]


def __getattr__(name: str) -> Any:
    """The API is imported on first use, so that the command starts without torch."""
    if name not in __all__:
        raise AttributeError(f"module 'dstrain' has no attribute '{name}'")
    return getattr(importlib.import_module("dstrain.solver.callbacks" if name == "Callback" else "dstrain.api"), name)

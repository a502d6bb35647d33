"""Training from a script or a notebook: `dstrain.train`, `dstrain.evaluate` and `dstrain.load_model`."""

import argparse
import copy
import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.weights import open_weights
from dstrain.cli.embedded import embedded_job
from dstrain.cli.flags import find_targets_here
from dstrain.cli.request import read_config, read_flags
from dstrain.cli.train import request_for
from dstrain.config import given
from dstrain.config.loading import finish_config, with_bases
from dstrain.errors import RunError, StopRequestedError, UserError, name_some
from dstrain.ops import ranks
from dstrain.report.console import LOGGER
from dstrain.report.folder import METRICS, SUMMARY
from dstrain.solver.prediction import open_run

_LAUNCH_FLAGS = ("num_gpus", "num_node", "node_rank", "dist_url", "port", "gpu", "test_gpu")

ConfigSource = str | Path | Mapping[str, Any] | None


@dataclass(frozen=True)
class Result:
    folder: str
    summary: dict[str, Any]
    """The run's summary.json."""
    metrics: dict[str, float]
    """Of the last evaluation."""

    def history(self) -> list[dict[str, Any]]:
        """The logged points, as in metrics.jsonl."""
        return [json.loads(line) for line in (Location.parse(self.folder) / METRICS).read().splitlines()]


def train(
    config: ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    model: nn.Module | None = None,
    train_set: Any = None,
    val_set: Any = None,
    task: Callable[..., Any] | None = None,
    **flags: Any,
) -> Result:
    """Do what `dstrain train` does, in this process, and raise its errors.

    `config` is a path, a URL, a recipe's name or a mapping, and `overrides` has dotted keys. `model`, the data sets and
    the `task` class replace the config's. A copy of `model` is trained, and `model` gets the final weights. Further
    keywords are the command's flags, such as `name="first"` or `auto_resume=True`.
    """
    parsed, from_flags = read_flags(_words(flags))
    factories = _factories(model, train_set, val_set, task)
    targets = {given.KEYS[name]: f"{given.__name__}.{name}" for name in factories}
    # A class is called with the config's params, whereas an object is complete.
    settings = [("task.target", path) if key == "task" else (key, {"target": path}) for key, path in targets.items()]
    settings += [*_plain(dict(overrides or {})).items(), *from_flags]
    named = parsed.name or parsed.auto_resume or parsed.resume_name or parsed.timestamp or parsed.debug
    if isinstance(config, Mapping) or not (config or parsed.config_file or parsed.resume_name):
        tree = with_bases(_plain(config or {}))
        checked = finish_config(tree, settings, "the config", trusted=parsed.trust_config)
        parsed.name = parsed.name or "run"
    else:
        parsed.config_file = os.fspath(config) if config else parsed.config_file
        checked = read_config(parsed, settings)
    with embedded_job(factories) as job:
        from dstrain.solver.run import run  # it imports DeepSpeed, which must first be told the device

        examines = parsed.evaluate or parsed.phase != "train"
        if not named and (not examines or (parsed.evaluate and parsed.load_path)):
            parsed.name = ranks.from_first(_free_name(parsed))
        request = request_for(parsed, checked)
        if not run(request, job):
            raise StopRequestedError(f"Stopped by a signal. Continue {request.folder} with auto_resume=True.")
        if model is not None and not examines:
            _take_weights(model, request.folder)
    return _result(request.folder, request.phase, parsed.evaluate or request.phase == "eval")


def evaluate(run: str | Path, overrides: Mapping[str, Any] | None = None, **keywords: Any) -> dict[str, float]:
    """The metrics of a run's newest weights, or of `load_path`. The keywords are those of `train`."""
    folder = Location.parse(run)
    return train(None, overrides, output=folder.parent, resume_name=folder.name, evaluate=True, **keywords).metrics


def load_model(run: str | Path, load_path: str | Path | None = None, *, trust_config: bool = False) -> nn.Module:
    """A run's model as a plain module on the CPU, in evaluation mode."""
    with ExitStack() as undo:
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        find_targets_here()
        return open_run(str(run), str(load_path) if load_path else None, trust_config)[1].model


def _words(flags: dict[str, Any]) -> list[str]:
    if launching := [name for name in flags if name in _LAUNCH_FLAGS]:
        raise UserError(f"{launching[0]}: dstrain.train runs in this process. For several ranks, start it by torchrun.")
    given_flags = {name: value for name, value in flags.items() if value is not None and value is not False}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given_flags.items()]


def _factories(model: Any, train_set: Any, val_set: Any, task: Any) -> dict[str, Callable[..., Any]]:
    if not (model is None or isinstance(model, nn.Module)):
        raise UserError(f"model should be an nn.Module, not a {type(model).__name__}.")
    if isinstance(task, nn.Module):
        raise UserError("task should be the class, which is then called with the model and task.params.")
    factories = {
        "task": (task, task),
        # The engines shard a model and put hooks into it, which the user's own must not keep.
        "model": (model, lambda: copy.deepcopy(model)),
        "train_set": (train_set, lambda: train_set),
        "val_set": (val_set, lambda: val_set),
    }
    return {name: factory for name, (value, factory) in factories.items() if value is not None}


def _plain(value: Any) -> Any:
    """A copy, in the types that a file would give."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value.item() if hasattr(value, "item") else value


def _free_name(flags: argparse.Namespace) -> str:
    """A cell that is run again starts run-2, run-3 and so on."""
    names = (f"{flags.name}-{number}" if number > 1 else flags.name for number in count(1))
    return next(name for name in names if not (Location.parse(flags.output) / name / SUMMARY).exists())


def _take_weights(model: nn.Module, folder: Location) -> None:
    """A task may have taken layers from its copy, such as a classifier, or added some. Those of `model` that were
    trained get their weights."""
    weights, own = open_weights(folder / "model.safetensors"), model.state_dict()
    shared = {name: tensor for name, tensor in own.items() if weights.shapes.get(name) == tuple(tensor.shape)}
    lacking, added = (
        [name for name in own if name not in shared],
        [name for name in weights.shapes if name not in shared],
    )
    if lacking and added:
        raise RunError(
            f"The run has finished, and its weights are in {folder}. They do not fit your model, which is left as it "
            f"was: the task has put {name_some(added)} in place of {name_some(lacking)}."
        )
    for name, tensor in shared.items():
        weights.read_into(name, 0, values := torch.empty(tensor.numel(), dtype=tensor.dtype))
        tensor.copy_(values.view_as(tensor))
    if lacking:
        LOGGER.info(f"The task does not train {name_some(lacking)}, so your model keeps its values for them.")


def _result(folder: Location, phase: str, evaluated: bool) -> Result:
    """A phase that trains has a folder of its own."""
    folder = folder / phase if (folder / phase / SUMMARY).exists() else folder
    summary = json.loads((folder / SUMMARY).read()) if (folder / SUMMARY).exists() else {}
    return Result(str(folder), summary, summary.get("last_evaluate" if evaluated else "metrics", {}))

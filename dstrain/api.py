"""Training from a script or a notebook: `dstrain.train`, `dstrain.evaluate` and `dstrain.load_model`."""

import copy
import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.weights import open_weights
from dstrain.cli.embedded import embedded_job
from dstrain.cli.flags import add_cwd_to_path
from dstrain.cli.request import Overrides, complete, read_config
from dstrain.compat.flags import translate_keywords
from dstrain.config import given
from dstrain.config.problems import describe
from dstrain.distributed import ranks
from dstrain.errors import RunError, StopRequestedError, UserError, name_some, suggest
from dstrain.inference.prediction import open_run
from dstrain.report.console import LOGGER
from dstrain.report.folder import METRICS, SUMMARY
from dstrain.solver.request import Request

_LAUNCH_FLAGS = ("num_gpus", "num_node", "node_rank", "dist_url", "port", "gpu", "test_gpu")

ConfigSource = str | Path | Mapping[str, Any] | None


@dataclass(frozen=True)
class Result:
    """What `train` returns. `folder` is the run's folder."""

    folder: str
    summary: dict[str, Any]
    """The run's summary.json."""
    metrics: dict[str, float]
    """The metrics of the last evaluation."""

    def history(self) -> list[dict[str, Any]]:
        """Returns the logged rows of metrics.jsonl."""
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
    """Trains in this process, as `dstrain train` would. A mistake in the arguments or the data raises `UserError`.

    Args:
        config: A path, a URL, a recipe's name or a mapping.
        overrides: Settings by dotted key, such as `{"solver.max_epochs": 2}`.
        model: Replaces the config's model. A copy is trained, and `model` gets the final weights.
        train_set: Replaces the config's training set.
        val_set: Replaces the config's validation set.
        task: A task class, which replaces the config's.
        **flags: The command's flags, such as `name="first"` or `auto_resume=True`.
    """
    request, implied = _request(flags | ({"config_file": config} if isinstance(config, str | Path) else {}))
    factories = _factories(model, train_set, val_set, task)
    targets = {given.KEYS[name]: f"{given.__name__}.{name}" for name in factories}
    # A class is called with the config's params, whereas an object is complete.
    settings = [("task.target", path) if key == "task" else (key, {"target": path}) for key, path in targets.items()]
    settings += [*_plain(dict(overrides or {})).items(), *implied]
    named = request.name or request.auto_resume or request.resume_name or request.timestamp or request.debug
    has_file = (request.config_file or request.resume_name) and not isinstance(config, Mapping)
    request, checked = read_config(request, settings, None if has_file else _plain(config or {}))
    with embedded_job(factories) as job:
        from dstrain.solver.run import run  # it imports DeepSpeed, which must first be told the device

        trains = request.phase == "train" and not request.evaluate
        if not named and (trains or (request.evaluate and request.load_path)):
            request = replace(request, name=ranks.from_first(_free_name(request)))
        folder, finished = run(request, checked, job)
        if not finished:
            raise StopRequestedError(f"Stopped by a signal. Continue {folder} with auto_resume=True.")
        if model is not None and trains:
            _take_weights(model, folder)
    return _result(folder, request)


def evaluate(run: str | Path, overrides: Mapping[str, Any] | None = None, **keywords: Any) -> dict[str, float]:
    """Evaluates a run's newest weights, and returns the metrics.

    Args:
        run: The run's folder.
        overrides: Settings by dotted key, which replace those that the run saved.
        **keywords: The keywords of `train`. `load_path` chooses other weights.
    """
    folder = Location.parse(run)
    return train(None, overrides, output=str(folder.parent), resume_name=folder.name, evaluate=True, **keywords).metrics


def load_model(run: str | Path, load_path: str | Path | None = None, *, trust_config: bool = False) -> nn.Module:
    """Returns a run's model as a plain module on the CPU, in evaluation mode.

    Args:
        run: The run's folder, or a config file if `load_path` is given.
        load_path: Other weights than the run's newest.
        trust_config: Lets a run in an object store name any Python target.
    """
    with ExitStack() as undo:
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        add_cwd_to_path()
        return open_run(str(run), str(load_path) if load_path else None, trust_config)[1].model


def _request(flags: dict[str, Any]) -> tuple[Request, Overrides]:
    """Returns the request for these flags, and the overrides that other trainers' flags stand for."""
    plain = {name: _plain(value) for name, value in flags.items() if value is not None and value is not False}
    keywords, overrides = translate_keywords(plain)
    keywords.pop("local_rank", None)  # a script may pass on what its launcher gave it
    if keywords.get("num_gpus") == 1:
        del keywords["num_gpus"]
    known = [field.name for field in fields(Request)]
    for name in keywords.keys() - known:
        if name in _LAUNCH_FLAGS:
            raise UserError(f"{name}: dstrain.train runs in this process. For several ranks, start it by torchrun.")
        raise UserError(f"there is no keyword {name}. {suggest(name, known)}")
    try:
        request = TypeAdapter(Request).validate_python(keywords)
    except ValidationError as error:
        raise UserError(describe(error, None, keywords).strip()) from None
    if request.log_frequency < 1:
        raise UserError("log_frequency: should be a positive whole number.")
    return complete(request), overrides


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
    """Returns a copy with only the types that a YAML file would give."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value.item() if hasattr(value, "item") else value


def _free_name(request: Request) -> str:
    """Returns the first unused name of run, run-2, run-3 and so on."""
    names = (f"{request.name}-{number}" if number > 1 else str(request.name) for number in count(1))
    return next(name for name in names if not (Location.parse(str(request.output)) / name / SUMMARY).exists())


def _take_weights(model: nn.Module, folder: Location) -> None:
    """Copies the trained weights into the user's model. The task may have dropped or added layers in its copy."""
    weights, own = open_weights(folder / "model.safetensors"), model.state_dict()
    shared = {name: tensor for name, tensor in own.items() if weights.shapes.get(name) == tuple(tensor.shape)}
    lacking = [name for name in own if name not in shared]
    added = [name for name in weights.shapes if name not in shared]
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


def _result(folder: Location, request: Request) -> Result:
    """Reads the run's summary. A phase that trains keeps its own in a subfolder."""
    folder = folder / request.phase if (folder / request.phase / SUMMARY).exists() else folder
    summary = json.loads((folder / SUMMARY).read()) if (folder / SUMMARY).exists() else {}
    return Result(str(folder), summary, summary.get("last_evaluate" if request.evaluate else "metrics", {}))

"""Loads a finished run as a plain model on one device, and predicts with it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.matching import fill_module
from dstrain.checkpoint.saved_config import CONFIG, saved_settings
from dstrain.checkpoint.weights import open_weights
from dstrain.config.loading import Overrides, finish_config, load_config
from dstrain.config.remote import marked
from dstrain.config.schema import Component, Config
from dstrain.config.secrets import has_hidden
from dstrain.config.targets import check_params
from dstrain.data.images.base import ImageSet
from dstrain.data.images.synthetic import AbsentPhotos
from dstrain.errors import UserError
from dstrain.ops import accelerate
from dstrain.report.folder import INPUTS
from dstrain.solver.task_and_data import build_task, build_task_and_data
from dstrain.solver.trained_run import TrainedRun
from dstrain.tasks import Task
from dstrain.tasks.services import Inputs, Prediction

_FILE_SOURCES = ("image_folder", "image_list", "webdataset", "packed")

log = logging.getLogger(__name__)


def open_run(
    run: str, load_path: str | None, trusted: bool = False, overrides: Overrides | None = None
) -> tuple[Config, Task, Inputs]:
    """Builds the task of a run, in evaluation mode and with the model's weights.

    Args:
        run: A run's folder or a config file.
        load_path: The weights to load. By default the run's newest.
        trusted: Whether a config in an object store may name code to import.
        overrides: Changes to the config. None says that only the model will be used, so task params with hidden
            credentials may be left out. A caller that uses the task gives a list, even an empty one.
    """
    place = Location.parse(run)
    if place.is_file():
        if not load_path:
            raise UserError(f"{place} is a file. Give a run's folder, or a config together with --load_path.")
        config = load_config(run, overrides or [], trusted=trusted)
    elif (place / CONFIG).exists():
        config = _saved_config(place, trusted, overrides)
    else:
        raise UserError(f"{place} {f'is no run: it has no {CONFIG}' if place.exists() else 'does not exist'}.")
    weights = open_weights(Location.parse(load_path) if load_path else place)
    trained = TrainedRun.of(weights.origin) or (None if place.is_file() else TrainedRun.at(place))
    classes = trained.inputs.classes if trained else None
    if (place / INPUTS).exists() and (own := TrainedRun.at(place)):
        inputs = replace(own.inputs, classes=classes or own.inputs.classes)
        task = build_task(config, inputs, pretrained=False)
    else:
        task, inputs = _from_data_settings(config, classes)
    if trained:
        trained.require_same_model(config, task.model)
    fill_module(task.model, task.adapt_weights(weights))
    return config, task.eval(), inputs


def _from_data_settings(config: Config, classes: list[str] | None) -> tuple[Task, Inputs]:
    """Builds the task of a run that has no record of its inputs.

    If the classes are known, only the data sets' settings are used, so their files may be gone.
    """
    if classes:
        given = {"dataloader.train": config.dataloader.train, "dataloader.val": config.dataloader.val}
        config = config.changed({key: _without_files(dataset, classes) for key, dataset in given.items()})
    data = build_task_and_data(config, pretrained=False, classes=classes)
    return data.task, data.inputs


def _without_files(given: Component | None, classes: list[str]) -> Component | None:
    if not given or given.target not in _FILE_SOURCES:
        return given
    settings = {field.name: given.params[field.name] for field in fields(ImageSet) if field.name in given.params}
    return Component(target=f"{__name__}.{_StandIn.__name__}", params=settings | {"names": classes})


@dataclass(kw_only=True, eq=False)
class _StandIn(AbsentPhotos):
    """Stands in for an image set whose files may be gone. It has only the settings and the class names."""

    names: list[str]

    def __post_init__(self) -> None:
        self.set_up(np.arange(len(self.names)), self.names)


def _saved_config(run: Location, trusted: bool, overrides: Overrides | None) -> Config:
    origin, tree = str(run / CONFIG), saved_settings(run)
    if isinstance(tree, dict) and (run / INPUTS).exists():
        # Only the task and the model are built, so credentials that were hidden elsewhere are not missed.
        tree = {key: tree[key] for key in ("seed", "task", "model") if key in tree} | {"dataloader": {}}
        if overrides is None and isinstance(task := tree.get("task"), dict):
            for name in [name for name, value in task.get("params", {}).items() if has_hidden(value)]:
                del task["params"][name]
                log.info(f"task.params.{name} was not saved. Only the model is needed, so it is left out.")
    if not (run.is_local or trusted):
        tree = marked(tree, origin)
    return finish_config(tree, overrides or [], origin, trusted=trusted)


def predict(
    run: str, load_path: str | None, inputs: list[str], output: Path, options: dict[str, Any], trusted: bool = False
) -> Iterator[str]:
    """Yields the lines of `dstrain predict`. Options with dotted names override the config; the rest go to the task."""
    config, task, trained_on = open_run(run, load_path, trusted, [item for item in options.items() if "." in item[0]])
    options = {name: value for name, value in options.items() if "." not in name}
    if type(task).predict is Task.predict:
        raise UserError(f"The task {config.task.target} has no predict().")
    try:
        options = check_params("", task.predict, options, positional=1)
    except UserError as error:
        raise UserError(str(error).replace(".params.", "--").replace("unknown key", "no such option")) from None
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    accelerate(task.to(device))
    torch.manual_seed(config.seed)
    with torch.no_grad():
        yield from task.predict(Prediction(inputs, output, device, trained_on), **options)

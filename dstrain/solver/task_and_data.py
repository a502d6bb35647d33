"""Builds the task, its model and its data sets. This needs no DeepSpeed, so `predict` and `inspect` use it too."""

import logging
import random
from collections.abc import Callable, Sequence, Sized
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.manifest import DamagedError, read_manifest
from dstrain.checkpoint.store import checkpoints_at
from dstrain.config.schema import Config
from dstrain.config.targets import Target, resolve
from dstrain.data import DATASETS
from dstrain.data.images.base import ImageSet
from dstrain.data.source import Source
from dstrain.errors import UserError
from dstrain.models import MODELS
from dstrain.tasks import TASKS, Task
from dstrain.tasks.services import Inputs

INPUTS_VERSION = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskAndData:
    task: Task
    train_set: Any
    val_set: Any
    given_sets: dict[str, Any]
    """The sets as the config describes them, before the task's `training_data` and `validation_data`."""
    inputs: Inputs


def resolve_targets(config: Config, *, pretrained: bool) -> dict[str, Target]:
    """Check every target before anything is built. Without `pretrained`, no weights are downloaded."""
    splits = {"train": config.dataloader.train, "val": config.dataloader.val}
    targets = {split: resolve(f"dataloader.{split}", given, DATASETS) for split, given in splits.items() if given}
    return targets | {"task": resolve("task", config.task, TASKS, 1), "model": _model_target(config, pretrained)}


def build_task_and_data(
    config: Config,
    *,
    pretrained: bool,
    building: Callable[[], Any] = nullcontext,
    only_planning: bool = False,
    resumed: Location | None = None,
    classes: list[str] | None = None,
) -> TaskAndData:
    """`building` gives the context in which modules are made. `classes` are those of trained weights, by which the
    labels are then numbered, and with which a training set that is gone or changed is done without."""
    targets = resolve_targets(config, pretrained=pretrained)
    learns_classes = getattr(targets["task"].factory, "learns_classes", True)
    sets, classes = _build_sets(targets, config.seed, classes if learns_classes else None)
    leading = next(iter(sets.values()))
    if classes and 0 < (outputs := targets["model"].params.get("num_classes") or 0) < len(classes):
        raise UserError(f"model.params.num_classes is {outputs}, but the data has {len(classes)} classes.")

    images = leading if isinstance(leading, ImageSet) else None
    inputs = Inputs(classes, None if images is None else images.channels, version=INPUTS_VERSION)
    with building():
        task = build_task(config, inputs, pretrained=pretrained, sets=list(sets.values()))
        if identity := resumed and saved_identity(resumed):
            task.resumed_from = identity
        if "val" in sets and type(task).evaluate is Task.evaluate:
            raise UserError(f"dataloader.val: {config.task.target} has no evaluate() to use it with.")
        if only_planning and type(task).sample_batch is not Task.sample_batch:
            return TaskAndData(task, leading, None, sets, inputs)
        adapters = {"train": task.training_data, "val": task.validation_data}
        read = {split: _adapted(f"dataloader.{split}", adapters[split], given) for split, given in sets.items()}
    if isinstance(evaluated := sets.get("val", images), ImageSet):
        inputs = replace(inputs, preprocessing=evaluated.preprocessing)
    return TaskAndData(task, read.get("train"), read.get("val"), sets, inputs)


def build_task(config: Config, inputs: Inputs, *, pretrained: bool, sets: Sequence[Any] = ()) -> Task:
    """The task around its model. The image sets among `sets` take the settings that the model expects."""
    seed_generators(config.seed)
    target, count = _model_target(config, pretrained), len(inputs.classes) if inputs.classes else None
    model = target.build(num_classes=count, in_chans=inputs.channels)
    if not isinstance(model, nn.Module):
        raise UserError(f"model.target: {config.model.target} gives a {type(model).__name__}, not an nn.Module.")
    if not model.training:
        model.train()  # so that only what a task puts into evaluation mode itself stays in it
    for image_set in sets:
        if isinstance(image_set, ImageSet):
            image_set.use_model_defaults(_input_defaults(model, target))
    task = resolve("task", config.task, TASKS, 1).build(model)
    if not isinstance(task, Task):
        raise UserError(f"task.target: {config.task.target} is not a subclass of dstrain.tasks.Task.")
    return task


def _build_sets(
    targets: dict[str, Target], seed: int, known: list[str] | None
) -> tuple[dict[str, Any], list[str] | None]:
    """The data sets, and the classes by which they all number their labels: `known`, or else the first set's."""
    sets: dict[str, Any] = {}
    classes = known
    for split in (split for split in ("train", "val") if split in targets):
        try:
            seed_generators(seed)  # a set that makes up or splits its samples must do so alike on every rank
            dataset = targets[split].build()
            if classes:
                _number_labels(f"dataloader.{split}", dataset, classes)
            elif not sets:
                classes = _classes_of(dataset)
            sets[split] = dataset
        except UserError as error:
            if not known or split == "val" or "val" not in targets:
                raise
            log.info(f"{error} Going on without the training set.")
    return sets, classes


def _classes_of(dataset: Any) -> list[str] | None:
    names = getattr(dataset, "classes", None)
    return [str(name) for name in names] if isinstance(names, list | tuple) and names else None


def _number_labels(key: str, dataset: Any, classes: list[str]) -> None:
    if not (own := _classes_of(dataset)):
        return
    if isinstance(dataset, ImageSet):
        try:
            dataset.use_classes(classes)
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
    elif own != classes[: len(own)]:
        raise UserError(f"{key}: its classes differ from the training set's, so its labels mean other things.")


def saved_identity(run: Location) -> dict[str, Any] | None:
    for folder in checkpoints_at(run):
        with suppress(DamagedError):  # told when the run resumes
            return dict(read_manifest(folder).state["identity"])
    return None


def _adapted(key: str, adapt: Callable[[Any], Any], given: Any) -> Any:
    try:
        dataset = adapt(given)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    if not (isinstance(dataset, Source) or (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__"))):
        raise UserError(f"{key}.target: a data set needs __len__ and __getitem__.")
    return dataset


def seed_generators(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _model_target(config: Config, pretrained: bool) -> Target:
    if config.model.target.startswith("hf:"):
        from dstrain.models.from_hf import hf_target

        return hf_target("model", config.model.target.removeprefix("hf:"), config.model.params)
    if not config.model.target.startswith("timm:"):
        return resolve("model", config.model, MODELS)
    from dstrain.models.from_timm import timm_target

    params = config.model.params | ({} if pretrained else {"pretrained": False})
    return timm_target("model", config.model.target.removeprefix("timm:"), params)


def _input_defaults(model: nn.Module, target: Target) -> dict[str, Any]:
    """timm leaves `pretrained_cfg` as published, even for a model that was built for other inputs."""
    defaults = dict(getattr(model, "pretrained_cfg", None) or {})
    if "input_size" in defaults:
        channels, *sides = defaults["input_size"]
        size = target.params.get("img_size", sides)
        defaults["input_size"] = (
            target.params.get("in_chans", channels),
            *([size] * 2 if isinstance(size, int) else size),
        )
    return defaults

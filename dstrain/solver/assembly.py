"""From a config to the task, its model and its data sets."""

import random
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from dstrain.config.schema import Config
from dstrain.config.targets import Recipe, resolve
from dstrain.data import DATASETS
from dstrain.data.images import ImageSet
from dstrain.errors import UserError
from dstrain.models import MODELS
from dstrain.tasks import TASKS, Task


@dataclass(frozen=True)
class Assembly:
    task: Task
    train_set: Any
    val_set: Any
    classes: list[str] | None


def recipes_of(config: Config, *, pretrained: bool) -> dict[str, Recipe]:
    """Check every target before anything is built. Without `pretrained`, no weights are downloaded."""
    splits = {"train": config.dataloader.train, "val": config.dataloader.val}
    recipes = {split: resolve(f"dataloader.{split}", given, DATASETS) for split, given in splits.items() if given}
    return recipes | {"task": resolve("task", config.task, TASKS, 1), "model": _model_recipe(config, pretrained)}


def assemble(config: Config, *, pretrained: bool) -> Assembly:
    recipes = recipes_of(config, pretrained=pretrained)
    task_recipe, model_recipe = recipes.pop("task"), recipes.pop("model")
    sets = {split: _build_set(recipe, config.seed) for split, recipe in recipes.items()}
    leading = next(iter(sets.values()))
    classes = list(leading.classes) if isinstance(getattr(leading, "classes", None), list | tuple) else None
    if classes and isinstance(val_set := sets.get("val"), ImageSet) and val_set is not leading:
        try:
            val_set.use_classes(classes)
        except UserError as error:
            raise UserError(f"dataloader.val: {error}") from None
    elif classes and (others := getattr(sets.get("val"), "classes", None)) and list(others) != classes[: len(others)]:
        raise UserError("dataloader.val: its classes differ from the training set's, so its labels mean other things.")
    if classes and 0 < (outputs := model_recipe.params.get("num_classes") or 0) < len(classes):
        raise UserError(f"model.params.num_classes is {outputs}, but the data has {len(classes)} classes.")

    seed_generators(config.seed)
    channels = leading.channels if isinstance(leading, ImageSet) else None
    model = model_recipe.build(num_classes=len(classes) if classes else None, in_chans=channels)
    if not isinstance(model, nn.Module):
        raise UserError(f"model.target: {config.model.target} gives a {type(model).__name__}, not an nn.Module.")
    for image_set in sets.values():
        if isinstance(image_set, ImageSet):
            image_set.use_model_defaults(_input_defaults(model, model_recipe))
    task = task_recipe.build(model)
    if not isinstance(task, Task):
        raise UserError(f"task.target: {config.task.target} is not a subclass of dstrain.tasks.Task.")
    if "val" in sets and type(task).evaluate is Task.evaluate:
        raise UserError(f"dataloader.val: {config.task.target} has no evaluate() to use it with.")
    return Assembly(task, sets.get("train"), sets.get("val"), classes)


def seed_generators(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _model_recipe(config: Config, pretrained: bool) -> Recipe:
    if not config.model.target.startswith("timm:"):
        return resolve("model", config.model, MODELS)
    from dstrain.models.from_timm import timm_recipe

    params = config.model.params | ({} if pretrained else {"pretrained": False})
    return timm_recipe("model", config.model.target.removeprefix("timm:"), params)


def _input_defaults(model: nn.Module, recipe: Recipe) -> dict[str, Any]:
    """timm leaves `pretrained_cfg` as published, even for a model that was built for other inputs."""
    defaults = dict(getattr(model, "pretrained_cfg", None) or {})
    if "input_size" in defaults:
        channels, *sides = defaults["input_size"]
        size = recipe.params.get("img_size", sides)
        defaults["input_size"] = (
            recipe.params.get("in_chans", channels),
            *([size] * 2 if isinstance(size, int) else size),
        )
    return defaults


def _build_set(recipe: Recipe, seed: int) -> Any:
    seed_generators(seed)  # a set that makes up or splits its samples must do so alike on every rank
    built = recipe.build()
    if not (isinstance(built, ImageSet) or (isinstance(built, Sized) and hasattr(built, "__getitem__"))):
        raise UserError(f"{recipe.key}.target: a data set needs __len__ and __getitem__.")
    return built

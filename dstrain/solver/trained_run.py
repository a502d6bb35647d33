"""What the run that wrote some weights tells about them: their classes, their images and their model."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter
from torch import nn

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.manifest import MANIFEST
from dstrain.checkpoint.saved_config import CONFIG, saved_settings
from dstrain.config.schema import Config
from dstrain.errors import UserError
from dstrain.report.folder import INPUTS
from dstrain.solver.task_and_data import TaskAndData
from dstrain.tasks.services import Inputs

CLASSES = "configs/classes.json"


@dataclass(frozen=True)
class TrainedRun:
    folder: Location
    inputs: Inputs

    @classmethod
    def at(cls, folder: Location) -> "TrainedRun | None":
        """A run of version 0.1.0 kept only its classes."""
        if not (folder / CONFIG).exists():
            return None
        file = folder / (INPUTS if (folder / INPUTS).exists() else CLASSES)
        try:
            content = json.loads(file.read()) if file.exists() else None
            fields = content if file == folder / INPUTS else {"classes": content}
            return cls(folder, TypeAdapter(Inputs).validate_python(fields))
        except ValueError:
            raise UserError(f"{file} is damaged, so the run's classes are not known.") from None

    @classmethod
    def of(cls, weights: Location) -> "TrainedRun | None":
        """The run in whose folder a checkpoint or a file of weights lies."""
        return cls.at(weights.parent.parent if (weights / MANIFEST).exists() else weights.parent)

    def require_same_model(self, config: Config, model: nn.Module) -> None:
        if self.inputs.version == 1 and getattr(model, "once_ignored", None):
            saved: Any = saved_settings(self.folder)
            if saved["model"].get("params") == config.model.params:
                lines = [f"{name} {change}" for name, change in once_ignored(model).items()]
                raise UserError(
                    "\n  ".join([f"{self.folder} was trained by a version that built another model:", *lines[:6]])
                    + f"\nSet model.params in its {CONFIG} to the values that it was trained with."
                )


def require_known_classes(config: Config, data: TaskAndData, weights: Location) -> None:
    """Refuses bare weights unless the validation set has every class, since nothing else numbers their outputs."""
    names, outputs = data.inputs.classes, config.model.params.get("num_classes")
    if not (names and data.task.learns_classes) or "train" in data.given_sets:
        return
    if outputs and outputs > len(names) and names != [str(number) for number in range(len(names))]:
        raise UserError(
            f"dataloader.val: it has {len(names)} classes and the model {outputs}, so it is not known which outputs of "
            f"{weights} they are. Give --load_path the run's folder, or dataloader.train its training set."
        )


def once_ignored(model: nn.Module) -> dict[str, str]:
    """How the model differs from the one that runs of version 1 got from the same `hf:` params."""
    differences = getattr(model, "once_ignored", {})
    return {f"the model's {name}": f"was {then} and is {now}" for name, (then, now) in differences.items()}

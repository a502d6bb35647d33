"""A finished run as a plain model on one device."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.matching import fill_module
from dstrain.checkpoint.weights import open_weights
from dstrain.config.loading import finish_config, load_config
from dstrain.config.schema import Config
from dstrain.config.targets import check_params
from dstrain.config.yaml_text import parse_yaml
from dstrain.errors import UserError
from dstrain.ops import accelerate_depthwise
from dstrain.report.folder import CONFIG, INPUTS
from dstrain.solver.assembly import assemble, build_task
from dstrain.tasks import Task
from dstrain.tasks.services import Inputs, Prediction


def open_run(run: str, load_path: str | None) -> tuple[Config, Task, Inputs]:
    """The task of a run's folder or of a config file, in evaluation mode and with its model's weights."""
    place = Location.parse(run)
    if place.is_file():
        if not load_path:
            raise UserError(f"{place} is a file. Give a run's folder, or a config together with --load_path.")
        config = load_config(Path(run), [])
    elif (saved := place / CONFIG).exists():
        config = finish_config(parse_yaml(saved.read().decode(), str(saved)), [], str(saved))
    else:
        raise UserError(f"{place} {f'is no run: it has no {CONFIG}' if place.exists() else 'does not exist'}.")
    weights = open_weights(Location.parse(load_path) if load_path else place)
    if (place / INPUTS).exists():
        inputs = TypeAdapter(Inputs).validate_json((place / INPUTS).read())
        task = build_task(config, inputs, pretrained=False)
    else:
        assembly = assemble(config, pretrained=False)
        task, inputs = assembly.task, assembly.inputs
    fill_module(task.model, weights)
    return config, task.eval(), inputs


def predict(run: str, load_path: str | None, inputs: list[str], output: Path, options: dict[str, Any]) -> Iterator[str]:
    config, task, trained_on = open_run(run, load_path)
    if type(task).predict is Task.predict:
        raise UserError(f"The task {config.task.target} has no predict().")
    try:
        options = check_params("", task.predict, options, positional=1)
    except UserError as error:
        raise UserError(str(error).replace(".params.", "--").replace("unknown key", "no such option")) from None
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    accelerate_depthwise(task.to(device))
    torch.manual_seed(config.seed)
    with torch.no_grad():
        yield from task.predict(Prediction(inputs, output, device, trained_on), **options)

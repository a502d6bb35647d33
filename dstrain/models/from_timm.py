"""timm's models as targets."""

import inspect
import re
from typing import Any

import timm
from torch import nn

from dstrain.config.targets import Target, check_params
from dstrain.errors import UserError, first_line, suggest


def timm_target(key: str, name: str, params: dict[str, Any]) -> Target:
    architecture, _, tag = name.partition(".")
    if ":" not in name:  # not hf-hub: or local-dir:
        if not timm.is_model(architecture):
            raise UserError(f"{key}.target: timm has no model '{name}'. {suggest(architecture, timm.list_models())}")
        tagged = timm.list_pretrained(f"{architecture}.*")
        if tag and name not in tagged:
            raise UserError(f"{key}.target: timm has no weights '{name}'. {suggest(name, tagged)}")

    def create(pretrained: bool = False, num_classes: int | None = None, **options: Any) -> nn.Module:
        try:
            return timm.create_model(name, pretrained=pretrained, num_classes=num_classes, **options)
        except TypeError as error:
            unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if not unknown or unknown[1] not in options:
                raise
            hint = suggest(unknown[1], _option_names(architecture))
            raise UserError(f"params.{unknown[1]} is not an option of {name}. {hint}") from None
        except (OSError, RuntimeError) as error:
            if not pretrained:
                raise
            raise UserError(f"cannot get the pretrained weights of {name}: {first_line(error)}") from None

    return Target(key, create, check_params(key, create, params))


def _option_names(architecture: str) -> set[str]:
    """timm forwards options through several calls, so those of every class in the model's file are candidates."""
    module = inspect.getmodule(timm.models.model_entrypoint(architecture))
    classes: list[Any] = [
        found for found in vars(module).values() if inspect.isclass(found) and issubclass(found, nn.Module)
    ]
    return {option for found in [timm.create_model, *classes] for option in inspect.signature(found).parameters}

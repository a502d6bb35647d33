"""The config that a run has saved. Reading it needs no torch."""

from typing import Any

from dstrain.checkpoint.location import Location
from dstrain.config.yaml_text import parse_yaml
from dstrain.errors import UserError

CONFIG, INPUTS, ENVIRONMENT = "configs/config.yaml", "configs/inputs.json", "configs/environment.json"
SUMMARY = "summary.json"


def saved_settings(run: Location) -> Any:
    """Returns the content of a run's `configs/config.yaml`, unchecked."""
    try:
        text = (run / CONFIG).read().decode("utf-8-sig")
    except Exception as error:  # each store's client has errors of its own
        cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read: {error}"
        raise UserError(f"{run / CONFIG} {cause}.") from None
    return parse_yaml(text, str(run / CONFIG))

"""Values that a config takes from the environment, written `${env:NAME}`."""

import os
import re
from typing import Any

from dstrain.config.remote import Fetched, refuse
from dstrain.config.secret_names import is_secret
from dstrain.config.secrets import remember_secrets
from dstrain.config.yaml_text import parse_plain
from dstrain.errors import UserError

# The second spelling is OmegaConf's.
REFERENCE = re.compile(r"\$\{(?:oc\.)?env:([^}]*)\}")

KeyPath = tuple[Any, ...]


def expand(value: Any, references: dict[KeyPath, str], *, trusted: bool, path: KeyPath = ()) -> Any:
    """Returns a copy of a tree with `${env:NAME}` substituted. The original texts are added to `references` by path."""
    if isinstance(value, dict):
        return {key: expand(item, references, trusted=trusted, path=(*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [expand(item, references, trusted=trusted, path=(*path, place)) for place, item in enumerate(value)]
    if not (isinstance(value, str) and (names := REFERENCE.findall(value))):
        return value
    key = ".".join(map(str, path))
    if isinstance(value, Fetched) and not trusted:
        refuse(value, f"{key} reads the environment")
    if not all(name.isidentifier() for name in names):
        raise UserError(f"{key}: write ${{env:NAME}} with only the variable's name. It takes no default.")
    if unset := [name for name in names if name not in os.environ]:
        raise UserError(f"{key} takes the environment variable {unset[0]}, which is not set.")
    references[path] = str(value)
    remember_secrets({name: os.environ[name] for name in names})
    text = REFERENCE.sub(lambda found: os.environ[found[1]], value)
    is_credential = any(is_secret(name, text) for name in (*path, *names))  # which stays text, even if it is 1e5
    return parse_plain(text) if REFERENCE.fullmatch(value) and not is_credential else text

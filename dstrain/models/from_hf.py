"""Hugging Face's causal language models as targets: from the hub, a folder or a bare architecture."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dstrain.config.targets import Recipe, check_params
from dstrain.errors import UserError, needing_extra, suggest
from dstrain.ops.tensors import parameters_on_meta

with needing_extra("lm"):
    import transformers
    from huggingface_hub.errors import StrictDataclassError
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as ARCHITECTURES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """The repository or folder that a model's description came from. The model has it as `origin`."""

    name: str
    revision: str | None
    pretrained: bool


def hf_recipe(key: str, name: str, params: dict[str, Any]) -> Recipe:
    """Params other than `pretrained` and `revision` change the model's configuration."""
    is_folder = os.path.isdir(folder := os.path.expanduser(name))
    if not is_folder and (name.startswith((".", "/", "~")) or name.count("/") > 1 or not name):
        raise UserError(f"{key}.target: there is no folder '{name}'.")
    is_architecture = name in ARCHITECTURES and not os.path.isfile(os.path.join(folder, "config.json"))
    if is_architecture and not params:
        raise UserError(
            f"{key}.target: '{name}' is an architecture. For random weights give its sizes or `pretrained: false` in "
            f"{key}.params. For trained ones give the hub's full name, such as hf:openai-community/gpt2."
        )

    def create(pretrained: bool = not is_architecture, revision: str | None = None, **changes: Any) -> nn.Module:
        if is_architecture and not pretrained:
            return _build(_bare_config(name, changes), None)
        origin = Origin(os.path.abspath(folder) if is_folder else name, revision, pretrained)
        return _build(_published_config(origin, changes), origin)

    return Recipe(key, create, check_params(key, create, params))


@contextmanager
def fetching(what: str) -> Iterator[None]:
    """Around a call that reads from the hub or a model's folder."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"cannot get {what}: {' '.join(str(error).strip().splitlines()[:2])}") from None


def _bare_config(name: str, changes: dict[str, Any]) -> Any:
    kind = transformers.CONFIG_MAPPING[name]
    _check_changes(defaults := kind(), changes)
    # The special tokens are the tokenizer's to say, and the defaults may lie outside a smaller vocabulary.
    special = {token: None for token in ("bos_token_id", "eos_token_id", "pad_token_id") if hasattr(defaults, token)}
    log.info(f"Building the architecture {name} with random weights.")
    with _telling_bad_values():
        return kind(**special | changes)


def _published_config(origin: Origin, changes: dict[str, Any]) -> Any:
    try:
        with fetching(f"the configuration of {origin.name}"):
            stored, _ = transformers.PreTrainedConfig.get_config_dict(origin.name, revision=origin.revision)
    except UserError as error:
        raise UserError(f"{error} {'' if '/' in origin.name else suggest(origin.name, ARCHITECTURES)}") from None
    if not (name := stored.get("model_type")):
        raise UserError(f"{origin.name} has no config.json that names a model_type.")
    if name not in ARCHITECTURES:
        raise UserError(
            f"{origin.name} is a '{name}', which transformers {transformers.__version__} does not know as a causal "
            "language model. Code that comes with a model is never run."
        )
    if stored.get("quantization_config") and origin.pretrained:
        raise UserError(f"{origin.name} is quantised. Train the model that it was made from.")
    kind = transformers.CONFIG_MAPPING[name]
    with _telling_bad_values():
        _check_changes(kind.from_dict(dict(stored)), changes)
        return kind.from_dict(stored | changes)


def _check_changes(config: Any, changes: dict[str, Any]) -> None:
    known = {*config.to_dict(), *config.attribute_map, "pretrained", "revision"}
    known |= {"rope_theta", "rope_scaling"} if "rope_parameters" in known else set()
    for name in sorted(changes.keys() - known):
        raise UserError(f"params.{name} is not a setting of {config.model_type}. {suggest(name, known)}")


@contextmanager
def _telling_bad_values() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, AssertionError, ZeroDivisionError, StrictDataclassError) as error:
        raise UserError(" ".join(str(error).split())) from None


def _build(config: Any, origin: Origin | None) -> nn.Module:
    with _telling_bad_values(), parameters_on_meta() if origin and origin.pretrained else nullcontext():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    model.origin = origin
    if origin and origin.pretrained:
        with suppress(OSError):  # not every model has one
            model.generation_config = transformers.GenerationConfig.from_pretrained(
                origin.name, revision=origin.revision
            )
    return model

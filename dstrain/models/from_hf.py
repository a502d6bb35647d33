"""Hugging Face's causal language models as targets: from the hub, a folder or a bare architecture."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dstrain.config.targets import Target, check_params
from dstrain.errors import UserError, needing_extra, suggest
from dstrain.tensors import parameters_on_meta

with needing_extra("lm"):
    import transformers
    from huggingface_hub.errors import StrictDataclassError
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as ARCHITECTURES

    from dstrain.models.hf_settings import Settings, changed_config, differences_from_plain_merge

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """The repository or folder that a model's configuration came from. The model has it as `origin`."""

    name: str
    revision: str | None
    pretrained: bool


def hf_target(key: str, name: str, params: dict[str, Any]) -> Target:
    """Resolves `hf:NAME`. Params other than `pretrained` and `revision` change the model's configuration."""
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
            return _build(*_bare_settings(name), changes, None)
        origin = Origin(os.path.abspath(folder) if is_folder else name, revision, pretrained)
        return _build(*_published_settings(origin), changes, origin)

    return Target(key, create, check_params(key, create, params))


@contextmanager
def fetching(what: str) -> Iterator[None]:
    """Turns the errors of a call that reads from the hub or a model's folder into a UserError."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"cannot get {what}: {' '.join(str(error).strip().splitlines()[:2])}") from None


def _bare_settings(name: str) -> tuple[Any, Settings]:
    kind = transformers.CONFIG_MAPPING[name]
    log.info(f"Building the architecture {name} with random weights.")
    # The special tokens come from the tokenizer, as the defaults may lie outside a smaller vocabulary.
    return kind, {token: None for token in _SPECIAL_TOKENS if hasattr(kind(), token)}


def _published_settings(origin: Origin) -> tuple[Any, Settings]:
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
    return transformers.CONFIG_MAPPING[name], stored


@contextmanager
def _reporting_bad_values() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AssertionError, ZeroDivisionError, StrictDataclassError) as error:
        raise UserError(" ".join(str(error).split())) from None


def _build(kind: Any, stored: Settings, changes: Settings, origin: Origin | None) -> nn.Module:
    with _reporting_bad_values():
        config = changed_config(kind, stored, changes)
    once_ignored = differences_from_plain_merge(config, stored, changes) if changes else {}
    with _reporting_bad_values(), parameters_on_meta() if origin and origin.pretrained else nullcontext():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    model.origin, model.once_ignored = origin, once_ignored
    if origin and origin.pretrained:
        with suppress(OSError):  # not every model has one
            model.generation_config = transformers.GenerationConfig.from_pretrained(
                origin.name, revision=origin.revision
            )
    for token in changes.keys() & _SPECIAL_TOKENS:
        setattr(model.generation_config, token, changes[token])
    return model

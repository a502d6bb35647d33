"""Registers attention over packed rows as one of transformers' attention implementations."""

from inspect import signature
from typing import Any, NamedTuple

from einops import rearrange
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from dstrain.errors import UserError
from dstrain.kernels.document_attention import document_attention

PACKED = "dstrain_packed"
_EXTRA_TERMS = ("s_aux", "sinks", "position_bias", "indices", "block_indices")
_UNSUPPORTED = ("doge", "nemotron")  # they claim to take any attention, but do not
_REMEDY = "so its documents cannot share rows. Set task.params.packing to false."


class _Window(NamedTuple):
    """Stands in for the attention mask, and carries the size of the layer's sliding window, or 0."""

    window: int


def can_pack(model: Any) -> bool:
    """Whether documents can share a row: tokens must interact only in plain causal attention, at given positions."""
    config = model.config
    kinds = set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}
    unusual = kinds or config.sub_configs or getattr(config, "attention_chunk_size", None)
    unusual = unusual or getattr(config, "num_kv_shared_layers", 0)  # such layers cut their mask to size
    unusual = unusual or config.model_type in _UNSUPPORTED or any(map(_is_unusual, model.modules()))
    return model.is_backend_compatible() and "position_ids" in signature(model.forward).parameters and not unusual


def _is_unusual(module: nn.Module) -> bool:
    """Whether a layer has a convolution along the tokens, attention sinks, or positions that do not start at 0."""
    signs = ("sinks", "create_position_ids_from_input_ids")
    return isinstance(module, nn.Conv1d) or any(getattr(module, sign, None) is not None for sign in signs)


def _window(local_size: int | None = None, use_vmap: bool = False, **others: Any) -> _Window:
    if use_vmap:
        raise UserError(f"model: it adds rules of its own to the causal mask, {_REMEDY}")
    return _Window(local_size or 0)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    document_bounds: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    has_extras = any(others.get(name) is not None for name in _EXTRA_TERMS)
    if not getattr(module, "is_causal", True):
        raise UserError(f"model: {type(module).__name__} looks ahead, so it cannot learn to predict the next token.")
    if document_bounds is None or has_extras or not isinstance(attention_mask, _Window):
        raise UserError(f"model: {type(module).__name__} is not plain causal attention, {_REMEDY}")
    rows, _, length, width = query.shape
    query, key, value = (rearrange(x, "row head token width -> (row token) head width") for x in (query, key, value))
    scale = width**-0.5 if scaling is None else scaling
    output = document_attention(
        query, key, value, document_bounds, length, scale, dropout, attention_mask.window, softcap or 0.0
    )
    return rearrange(output, "(row token) head width -> row token head width", row=rows), None


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, _window)

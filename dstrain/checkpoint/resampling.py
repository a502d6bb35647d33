"""Fitting the weights of timm's models to another image size or channel count, as timm fits its published ones."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dstrain.checkpoint.heads import Shapes
from dstrain.checkpoint.weights import Weights

log = logging.getLogger(__name__)


def resampled(
    model: nn.Module, shapes: Shapes, weights: Weights, sources: Mapping[str, str], size: tuple[int, int] | None
) -> dict[str, Tensor]:
    """Returns new values for tensors that can be adapted to the model's shapes, such as a position embedding.

    `sources` gives the file's name for each of the model's tensors. `size` is the image size that the file was trained
    on.
    """
    unfit = [name for name, source in sources.items() if weights.shapes[source] != shapes[name]]
    owners = {prefix: module for prefix, module in model.named_modules() if hasattr(module, "pretrained_cfg")}
    for prefix, owner in owners.items():  # a table of equal length may belong to another grid
        own_size = getattr(getattr(owner, "patch_embed", None), "img_size", None)
        if size and own_size and size != tuple(own_size) and (table := f"{prefix}.pos_embed".lstrip(".")) in sources:
            unfit += [table] * (table not in unfit)
    fitted: dict[str, Tensor] = {}
    for prefix, owner in owners.items() if unfit else ():
        prefix += "." * bool(prefix)
        state = {
            name.removeprefix(prefix): _read(weights, source, name in unfit and _may_be_fitted(name, owner, prefix))
            for name, source in sources.items()
            if name.startswith(prefix)
        }
        if not all(tensor.is_meta for tensor in state.values()):
            with _as_shapes(model, shapes):
                made = _with_other_channels(owner, _with_other_size(owner, state, size))
            fitted |= {prefix + name: tensor for name, tensor in made.items() if not tensor.is_meta}
    return {name: fitted[name].contiguous() for name in unfit if name in fitted and fitted[name].shape == shapes[name]}


def _may_be_fitted(name: str, owner: Any, prefix: str) -> bool:
    return "pos" in name or "attention_biases" in name or name.removeprefix(prefix) in _first_weights(owner)


def _first_weights(owner: Any) -> list[str]:
    names = owner.pretrained_cfg.get("first_conv") or []
    return [f"{name}.weight" for name in ([names] if isinstance(names, str) else names)]


def _read(weights: Weights, source: str, with_values: bool) -> Tensor:
    tensor = torch.empty(weights.shapes[source], device="cpu" if with_values else "meta")
    if with_values:
        weights.read_into(source, 0, tensor.view(-1))
    return tensor


def _with_other_size(owner: Any, state: dict[str, Tensor], size: tuple[int, int] | None) -> dict[str, Tensor]:
    """Resamples `state` with the `checkpoint_filter_fn` of the timm module that defines the model."""
    files = [inspect.getmodule(kind) for kind in type(owner).__mro__ if kind.__module__.startswith("timm.")]
    if not (fit := next((file.checkpoint_filter_fn for file in files if hasattr(file, "checkpoint_filter_fn")), None)):  # type: ignore[union-attr]
        return state
    published = getattr(owner, "pretrained_model_args", {})
    owner.pretrained_model_args = published | ({"img_size": size} if size else {})  # a table does not tell its grid
    try:
        return dict(fit(dict(state), owner))
    except Exception as error:  # the tensors stay as they are, and so are refused by name
        log.debug(f"timm cannot resample these weights: {error}")
        return state
    finally:
        owner.pretrained_model_args = published


def _with_other_channels(owner: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adapts a first convolution from colour to grey images by summing over its input channels."""
    wanted = dict(owner.named_parameters())
    for name in _first_weights(owner):
        if name in state and state[name].shape[1:2] == (3,) and wanted[name].shape[1:2] == (1,):
            state = state | {name: state[name].sum(dim=1, keepdim=True)}
    return state


@contextmanager
def _as_shapes(model: nn.Module, shapes: Shapes) -> Iterator[None]:
    """Temporarily replaces parameters with meta tensors of full shape. timm reads shapes, which ZeRO-3 empties."""
    kept = {module: module._parameters for module in model.modules()}
    for prefix, module in model.named_modules():
        whole = {name: shapes.get(f"{prefix}.{name}".lstrip(".")) for name in kept[module]}
        stand_ins = {name: nn.Parameter(torch.empty(shape, device="meta")) for name, shape in whole.items() if shape}
        vars(module)["_parameters"] = {**kept[module], **stand_ins}
    try:
        yield
    finally:
        for module, parameters in kept.items():
            vars(module)["_parameters"] = parameters

"""Uses any model as a backbone that gives features."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor, nn

from dstrain.errors import UserError, first_line
from dstrain.models.modes import evaluating


def classifier_names(model: nn.Module) -> list[str]:
    """Returns the names of the layers that give the logits, as timm's and dstrain's models declare them."""
    names = (getattr(model, "pretrained_cfg", None) or {}).get("classifier") or []
    modules = dict(model.named_modules())
    return [name for name in ([names] if isinstance(names, str) else names) if name in modules]


def drop_classifier(model: Any) -> None:
    if hasattr(model, "reset_classifier"):
        model.reset_classifier(0)
        return
    for name in classifier_names(model):
        model.set_submodule(name, nn.Identity())


def pooled(output: Any) -> Tensor:
    """Returns one vector for each sample, averaging over tokens or pixels. Of a list of outputs it takes the last."""
    output = output[-1] if isinstance(output, list | tuple) and output else output
    if not isinstance(output, Tensor) or output.ndim < 2:
        found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise UserError(f"model: a backbone should return vectors, tokens or maps, but gave {found}.")
    if output.ndim == 2:
        return output
    return reduce(output, "n token c -> n c" if output.ndim == 3 else "n c ... -> n c", "mean")


@torch.no_grad()
def feature_width(model: nn.Module, images: Tensor) -> int:
    """Runs the model on `images` to find the length of its feature vectors."""
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    try:
        with evaluating(model):
            if any(tensor.is_meta for tensor in tensors.values()):  # as when a run is only planned
                shapes = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
                return pooled(torch.func.functional_call(model, shapes, images.to("meta"))).shape[1]
            return pooled(model(images)).shape[1]
    except (RuntimeError, AssertionError) as error:
        cause = first_line(error)
        raise UserError(f"the model cannot take its images of shape {list(images.shape[1:])}: {cause}") from None


def add_sobel_filter(model: nn.Module) -> None:
    """Makes the model see the two Sobel gradients of each image's grey values instead of its colours."""
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    if first is not None and first.in_channels != 2:
        raise UserError(
            f"sobel gives 2 channels, but the model takes {first.in_channels}. Set model.params.in_chans to 2."
        )
    model.register_forward_pre_hook(lambda _, inputs: sobel(inputs[0]))


def sobel(images: Tensor) -> Tensor:
    grey = F.pad(images.mean(1), (1, 1, 1, 1))
    across, down = grey[:, :, :-2] - grey[:, :, 2:], grey[:, :-2] - grey[:, 2:]
    across = across[:, :-2] + 2 * across[:, 1:-1] + across[:, 2:]
    down = down[:, :, :-2] + 2 * down[:, :, 1:-1] + down[:, :, 2:]
    return torch.stack([across, down], dim=3).permute(0, 3, 1, 2)

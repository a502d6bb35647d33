"""The perceptual and style losses, on the layers of a frozen timm model."""

from typing import Any, Self

import torch
from einops import rearrange
from torch import Tensor, nn

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.matching import fill_module
from dstrain.checkpoint.weights import open_weights
from dstrain.config.schema import Section
from dstrain.errors import UserError, suggest

# relu1_1 to relu5_1, and relu2_2, relu3_4, relu4_4 and relu5_2.
VGG19_CONTENT = [f"features.{number}" for number in (1, 6, 11, 20, 29)]
VGG19_STYLE = [f"features.{number}" for number in (8, 17, 26, 31)]
_KEY = "params.perceptual"


class Perceptual(Section):
    """The settings of the network for the perceptual and style losses."""

    target: str = "timm:vgg19.tv_in1k"
    weights: str | None = None
    """A file to read instead of downloading."""
    content_layers: tuple[str, ...] = ()
    style_layers: tuple[str, ...] = ()
    """Both lists default to the published layers for VGG-19, and for another model to the end of each stage."""
    normalise: bool = True
    """Whether images get the mean and deviation that the network was trained with."""


class PerceptualLosses(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, settings: Perceptual) -> None:
        from timm.models import create_feature_extractor

        from dstrain.models.from_timm import timm_target

        super().__init__()
        name = settings.target.removeprefix("timm:")
        model = timm_target(_KEY, name, {"pretrained": not settings.weights}).build().eval()
        published = name.partition(".")[0] == "vgg19"
        self.content_layers = settings.content_layers or (VGG19_CONTENT if published else _stages(model))
        self.style_layers = settings.style_layers or (VGG19_STYLE if published else _stages(model))
        layers, offered = list(dict.fromkeys([*self.content_layers, *self.style_layers])), dict(model.named_modules())
        for layer in layers:
            if layer not in offered:
                raise UserError(f"{_KEY}: {name} has no layer '{layer}'. {suggest(layer, offered)}")
        self.network = create_feature_extractor(model, layers).requires_grad_(False)  # it drops the later layers
        if settings.weights:
            try:
                fill_module(self.network, open_weights(Location.parse(settings.weights)), may_be_deeper=True)
            except UserError as error:
                raise UserError(f"{_KEY}.weights: {error}") from None
        for key, neutral in {"mean": 0.0, "std": 1.0}.items():
            values = model.pretrained_cfg[key] if settings.normalise else [neutral]
            self.register_buffer(key, torch.tensor(values).view(-1, 1, 1), persistent=False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def require_fit(self, size: tuple[int, int]) -> None:
        try:
            maps = self._maps(torch.zeros(1, 3, *size))
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"task.{_KEY} cannot take images of {size[0]}×{size[1]}: {error}") from None
        if flat := [layer for layer, values in maps.items() if values.ndim != 4]:
            raise UserError(f"task.{_KEY}: {flat[0]} gives no map of [channels, height, width]. Choose a CNN.")

    def forward(self, images: Tensor, truth: Tensor, holes: Tensor) -> dict[str, Tensor]:
        """Returns both losses, summed over images from 0 to 1. The style loss looks only at the holes."""
        made, real = (self._maps(torch.cat([each, each * holes])) for each in (images, truth))
        count = len(images)
        content = [summed_l1(made[layer][:count], real[layer][:count]) for layer in self.content_layers]
        style = [summed_l1(_gram(made[layer][count:]), _gram(real[layer][count:])) for layer in self.style_layers]
        return {"perceptual": torch.stack(content).sum(), "style": torch.stack(style).sum()}

    def _maps(self, images: Tensor) -> dict[str, Tensor]:
        return self.network(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))


def summed_l1(first: Tensor, second: Tensor) -> Tensor:
    """Returns the mean absolute difference within each sample, summed over the batch."""
    return (first - second).abs().mean(dtype=torch.float32) * len(first)


def _gram(maps: Tensor) -> Tensor:
    # Divided before the product, whose sums would overflow fp16.
    rows = rearrange(maps, "b c h w -> b (h w) c") * maps[0].numel() ** -0.5
    return (rows.mT @ rows).float()


def _stages(model: Any) -> list[str]:
    if not (stages := [stage["module"] for stage in getattr(model, "feature_info", [])]):
        raise UserError(f"{_KEY}: this model lists no stages, so give content_layers and style_layers.")
    return stages

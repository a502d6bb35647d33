"""Low-rank adapters, through peft."""

import json
import zlib
from functools import partial
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dstrain.checkpoint.weights import Weights
from dstrain.config.schema import Count, Fraction, Patterns, Positive, Section
from dstrain.errors import UserError, needing_extra, suggest
from dstrain.tasks.lm.pretrained import Readers, read_whole, reader

ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
# What peft puts into the names of a layer's own tensors, and after the layer's name for its adapter's two.
BASE, DOWN, UP = ".base_layer.", ".lora_A.default.weight", ".lora_B.default.weight"


class Lora(Section):
    """The settings of `task.params.lora`, named as in peft's LoraConfig."""

    r: Count = 16
    """The adapters' rank."""
    lora_alpha: Positive = 32
    lora_dropout: Fraction = 0.0
    use_rslora: bool = False
    """Whether the adapters' output is scaled by lora_alpha / √r instead of lora_alpha / r."""
    target_modules: Patterns = ["all-linear"]  # noqa: RUF012
    """The endings of the names of the linear layers that get adapters."""

    @property
    def scale(self) -> float:
        return float(self.lora_alpha / (self.r**0.5 if self.use_rslora else self.r))


class Adapters:
    """Adds LoRA adapters to a model and freezes all its other weights. They may be on the meta device."""

    def __init__(self, model: Any, settings: Lora) -> None:
        with needing_extra("lm"):
            import peft

        targets = _targets(model, settings.target_modules)
        self.config = peft.LoraConfig(
            **settings.model_dump(exclude={"target_modules"}),
            target_modules=list(targets),
            fan_in_fan_out=any(map(is_transposed, targets.values())),
            task_type="CAUSAL_LM",
        )
        peft.inject_adapter_in_model(self.config, model)
        self.shapes = {name: tuple(p.shape) for name, p in model.named_parameters() if ".lora_" in name}
        self._moved = {name.replace(BASE, "."): name for name in model.state_dict(keep_vars=True) if BASE in name}
        self._seed, self.scale = torch.initial_seed(), settings.scale

    def around(self, base: Readers) -> Readers:
        """Returns the base weights under their names in the adapted model, with the adapters' initial values."""
        names = [name for name in self.shapes if f"{name.removesuffix(DOWN).removesuffix(UP)}.weight" in base]
        own: Readers = {name: (self.shapes[name], partial(self._read_new, name)) for name in names}
        return {self._moved.get(name, name): weight for name, weight in base.items()} | own

    def files(self, trained: Weights, base: str, revision: str | None) -> dict[str, bytes]:
        """Returns the trained adapters in peft's format, by file name."""
        names = {f"base_model.model.{name.replace('.default.', '.')}": name for name in self.shapes}
        tensors = {stored: read_whole(reader(trained, name)) for stored, name in names.items()}
        settings = self.config.to_dict() | {"base_model_name_or_path": base, "revision": revision}
        return {
            ADAPTER_WEIGHTS: save(tensors, {"format": "pt"}),
            ADAPTER_CONFIG: json.dumps(settings, indent=2, sort_keys=True, default=sorted).encode(),  # it has sets
        }

    def _read_new(self, name: str, start: int, out: Tensor) -> None:
        """Initialises an adapter as peft does. The values depend only on the seed and the name, so ranks agree."""
        values = torch.zeros(self.shapes[name])
        if name.endswith(DOWN):
            generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
            nn.init.kaiming_uniform_(values, a=5**0.5, generator=generator)
        out.copy_(values.view(-1)[start : start + len(out)])


def is_transposed(layer: nn.Module) -> bool:
    """Whether a linear layer, with or without an adapter, holds its weight as inputs by outputs."""
    return isinstance(getattr(layer, "base_layer", layer), Conv1D)


def _targets(model: Any, endings: list[str]) -> dict[str, Any]:
    head = model.get_output_embeddings()
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head}
    if endings == ["all-linear"]:
        return layers
    chosen: dict[str, Any] = {}
    for ending in endings:
        if not (found := {name: layer for name, layer in layers.items() if f".{name}".endswith(f".{ending}")}):
            hint = suggest(ending, {name.rpartition(".")[2] for name in layers})
            raise UserError(f"params.lora.target_modules: the model's blocks have no linear layer '{ending}'. {hint}")
        chosen |= found
    return chosen

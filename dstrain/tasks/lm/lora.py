"""Low-rank adapters, through peft."""

import zlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dstrain.checkpoint.weights import Weights
from dstrain.config.schema import Count, Fraction, Patterns, Positive, Section
from dstrain.errors import UserError, needing_extra, suggest
from dstrain.tasks.lm.pretrained import Readers


class Lora(Section):
    """The names are those of peft's LoraConfig."""

    r: Count = 16
    lora_alpha: Positive = 32
    lora_dropout: Fraction = 0.0
    use_rslora: bool = False
    target_modules: Patterns = ["all-linear"]  # noqa: RUF012


class Adapters:
    def __init__(self, model: Any, settings: Lora) -> None:
        """Adds them to the model, and freezes all else. Like its own weights, they may be on meta."""
        with needing_extra("lm"):
            import peft

        targets = _targets(model, settings.target_modules)
        self.config = peft.LoraConfig(
            **settings.model_dump(exclude={"target_modules"}),
            target_modules=list(targets),
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in targets.values()),
            task_type="CAUSAL_LM",
        )
        peft.inject_adapter_in_model(self.config, model)
        self._shapes = {name: tuple(p.shape) for name, p in model.named_parameters() if ".lora_" in name}
        self._moved = {
            name.replace(".base_layer.", "."): name
            for name in model.state_dict(keep_vars=True)
            if ".base_layer." in name
        }
        self._seed = torch.initial_seed()

    def around(self, base: Readers) -> Readers:
        """The base model's weights under the names that they now have, and the adapters' first values."""
        own: Readers = {name: (shape, partial(self._read_new, name)) for name, shape in self._shapes.items()}
        return {self._moved.get(name, name): reader for name, reader in base.items()} | own

    def save(self, trained: Weights, folder: Path, base: str, revision: str | None) -> None:
        tensors = {}
        for name, shape in self._shapes.items():
            trained.read_into(name, 0, (tensor := torch.empty(shape)).view(-1))
            tensors[f"base_model.model.{name.replace('.default.', '.')}"] = tensor
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        self.config.base_model_name_or_path, self.config.revision = base, revision
        self.config.save_pretrained(str(folder))

    def _read_new(self, name: str, start: int, out: Tensor) -> None:
        """peft's initialisation, but a function of the seed and the name, so that each rank can take its share."""
        values = torch.zeros(self._shapes[name])
        if ".lora_A." in name:
            generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
            nn.init.kaiming_uniform_(values, a=5**0.5, generator=generator)
        out.copy_(values.view(-1)[start : start + len(out)])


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

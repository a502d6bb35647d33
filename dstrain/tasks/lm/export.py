"""Writes the files that transformers and peft need to load a finished run."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from dstrain.checkpoint.export import exported_step
from dstrain.checkpoint.location import Location
from dstrain.checkpoint.store import CheckpointStore
from dstrain.checkpoint.tensor_file import Entry, as_bytes, header, in_file_order
from dstrain.checkpoint.weights import Weights, open_weights
from dstrain.distributed import ranks
from dstrain.errors import RunError, StopRequestedError, UserError
from dstrain.models.from_hf import Origin
from dstrain.tasks.lm.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE, Adapters
from dstrain.tasks.lm.pretrained import download, read_whole, reader, readers_for
from dstrain.tasks.services import Services

BASE_FOLDER = "adapter_base"
_WEIGHTS, _CONFIG, _GENERATION = "model.safetensors", "config.json", "generation_config.json"


class Export:
    """Writes a run's tokenizer, configuration and adapters. All ranks make the same calls.

    It is created before training, so that a tokenizer which cannot be saved fails early.
    """

    def __init__(self, model: Any, tokenizer: Any, adapters: Adapters | None, solver: Services) -> None:
        self._model, self._adapters, self._solver = model, adapters, solver
        self._tokenizer_files = {} if ranks.rank() else _tokenizer_files(tokenizer, solver.output)

    def names(self) -> list[str]:
        """Returns the files that are written, or that transformers would read. Only rank 0 knows the tokenizer's."""
        own = [ADAPTER_WEIGHTS, f"{BASE_FOLDER}/*"] if self._adapters else [_GENERATION]
        return [*self._tokenizer_files, _CONFIG, ADAPTER_CONFIG, "special_tokens_map.json", "added_tokens.json", *own]

    def write(self, changes_base: bool) -> None:
        """Writes the files. `changes_base` says that the adapters' base has other settings than the published model."""
        output, files = self._solver.output, dict(self._tokenizer_files)
        if self._adapters:
            step = exported_step(output / _WEIGHTS)
            # In an object store, a checkpoint is read without a local copy.
            trained = open_weights(CheckpointStore(output).folder(step or 0))
            origin: Origin = self._model.origin
            if changes_base or not self._has_published_base(trained, origin):
                self._write_base(trained, output / BASE_FOLDER)
                origin = Origin(str(output / BASE_FOLDER), None, pretrained=True)
            files |= {} if ranks.rank() else self._adapters.files(trained, origin.name, origin.revision)
        else:
            files |= self._config_files()
        if ranks.rank() == 0:
            for name, content in files.items():
                (output / name).replace(content)

    def _config_files(self) -> dict[str, bytes]:
        self._model.config.architectures = [type(self._model).__name__]
        configs = {_CONFIG: self._model.config, _GENERATION: self._model.generation_config}
        return {name: config.to_json_string().encode() for name, config in configs.items()}

    def _base_names(self, trained: Weights) -> dict[str, str]:
        """Maps each tensor's name in the model without adapters to its name in `trained`."""
        assert self._adapters
        return {name.replace(BASE, "."): name for name in trained.shapes if name not in self._adapters.shapes}

    def _has_published_base(self, trained: Weights, origin: Origin) -> bool:
        """Whether the frozen weights equal the published ones. The ranks divide the comparison among them."""
        names, is_same = self._base_names(trained), True
        try:
            published = readers_for(self._model, dict.fromkeys(names, True), download(origin))
        except UserError:
            published, is_same = {}, False
        for number, name in enumerate(names):
            if number % ranks.world_size() == 0:
                self._tick()
            if is_same and name in published and number % ranks.world_size() == ranks.rank():
                ours, theirs = read_whole(reader(trained, names[name])), read_whole(published[name])
                kinds = (torch.float32, torch.bfloat16, torch.float16)  # frozen weights may have been kept in half
                is_same = any(torch.equal(ours, theirs.to(kind).float()) for kind in kinds)
        return all(ranks.gather_objects(is_same))

    def _write_base(self, trained: Weights, folder: Location) -> None:
        names = self._base_names(trained)
        tensors = self._model.state_dict(keep_vars=True)
        kinds = {
            name: torch.float32 if tensor.is_floating_point() else tensor.dtype for name, tensor in tensors.items()
        }
        entries = in_file_order([Entry(name, kinds[own], trained.shapes[own]) for name, own in names.items()])

        def contents() -> Iterator[bytes | memoryview]:
            yield header(entries, {"format": "pt"})
            for entry in entries:
                self._tick()
                yield as_bytes(read_whole(reader(trained, names[entry.name]), entry.dtype).view(-1))

        if ranks.rank():
            for _ in entries:
                self._tick()
            return
        (folder / _WEIGHTS).replace(contents())
        for name, content in (self._config_files() | self._tokenizer_files).items():
            (folder / name).replace(content)

    def _tick(self) -> None:
        with suppress(StopRequestedError):  # after training, a stop request waits for the export
            self._solver.tick()


def _tokenizer_files(tokenizer: Any, output: Location) -> dict[str, bytes]:
    """Returns the tokenizer's files by name.

    transformers saves only to a folder. That is made within a local run's folder, as the system's temporary one may be
    full.
    """
    try:
        with tempfile.TemporaryDirectory(prefix=".tokenizer-", dir=output.path if output.is_local else None) as name:
            tokenizer.save_pretrained(name)
            files = filter(Path.is_file, Path(name).rglob("*"))
            return {file.relative_to(name).as_posix(): file.read_bytes() for file in files}
    except OSError as error:
        raise RunError(f"Cannot write the tokenizer's files: {error}") from None

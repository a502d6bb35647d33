"""Exports a checkpoint as plain safetensors, a small chunk at a time."""

import json
import math
import re
from collections.abc import Callable, Iterator

import torch

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.manifest import EMA, MODEL, WEIGHTS
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.tensor_file import Entry, as_bytes, header, in_file_order
from dstrain.errors import UserError

MAX_FILE_BYTES = 5 * 2**30
INDEX = ".index.json"
WEIGHT_FILES = [
    name + rest
    for name in ("model", "best", "ema")
    for rest in (".safetensors", f".safetensors{INDEX}", "-?????-of-?????.safetensors")
]
"""Patterns for the weights in a run's folder, whole or split."""
_CHUNK_BYTES = 32 * 2**20


def model_tensors(checkpoint: Checkpoint, *, ema: bool = False) -> dict[str, str]:
    """Maps each name in the model's state dict to the name under which the checkpoint stores it."""
    if ema and not any(name.startswith(EMA) for name in checkpoint.shapes):
        raise UserError(f"{checkpoint.folder} holds no EMA: its run had no solver.ema.")
    own = [name.removeprefix(WEIGHTS) for name in checkpoint.shapes if name.startswith(WEIGHTS)]
    names = {name: name for name in own} | checkpoint.manifest.aliases
    return {
        name.removeprefix(MODEL): EMA + stored if ema and EMA + stored in checkpoint.shapes else WEIGHTS + stored
        for name, stored in sorted(names.items())
        if name.startswith(MODEL)
    }


def export_weights(
    checkpoint: Checkpoint,
    file: Location,
    *,
    ema: bool = False,
    max_file_bytes: int = MAX_FILE_BYTES,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """Write `file` or, for a large model, numbered files and an index as Hugging Face's loaders expect them."""
    stored = model_tensors(checkpoint, ema=ema)
    entries = [Entry(name, checkpoint.dtype(source), checkpoint.shapes[source]) for name, source in stored.items()]
    total, done = sum(entry.size for entry in entries), 0
    metadata = {"step": str(checkpoint.manifest.step), "format": "pt"}

    def contents(group: list[Entry]) -> Iterator[bytes | memoryview]:
        nonlocal done
        yield header(group := in_file_order(group), metadata)
        for entry in group:
            length, longest = math.prod(entry.shape), _CHUNK_BYTES // entry.dtype.itemsize
            for start in range(0, length, longest):
                chunk = torch.empty(min(longest, length - start), dtype=entry.dtype)
                checkpoint.read_into(stored[entry.name], start, chunk)
                yield as_bytes(chunk)
                progress(done := done + chunk.nbytes, total)

    groups = _split(entries, max_file_bytes)
    stem = file.name.removesuffix(".safetensors")
    names = [f"{stem}-{number:05}-of-{len(groups):05}.safetensors" for number in range(1, len(groups) + 1)]
    names = names if len(groups) > 1 else [file.name]
    for name, group in zip(names, groups, strict=True):
        (file.parent / name).replace(contents(group))
    if len(groups) > 1:
        weight_map = {entry.name: name for name, group in zip(names, groups, strict=True) for entry in group}
        index = {"metadata": {"total_size": total} | metadata, "weight_map": weight_map}
        (file.parent / (file.name + INDEX)).replace(json.dumps(index, indent=1).encode())
        names.append(file.name + INDEX)
    for earlier in weight_files(file):
        if earlier.name not in names:
            earlier.remove()


def weight_files(file: Location) -> list[Location]:
    """Returns the existing files that make up `file`: itself, or its numbered parts and their index."""
    stem = re.escape(file.name.removesuffix(".safetensors"))
    pattern = rf"{stem}(-\d{{5}}-of-\d{{5}})?\.safetensors({re.escape(INDEX)})?"
    return [child for child in file.parent.children() if re.fullmatch(pattern, child.name)]


def exported_step(file: Location) -> int | None:
    """Returns the step from which `file` was exported, or None if it is missing or does not say."""
    try:
        if (index := file.parent / (file.name + INDEX)).exists():
            return int(json.loads(index.read())["metadata"]["step"])
        with file.open() as handle:
            length = min(int.from_bytes(handle.read(8), "little"), file.size())
            return int(json.loads(handle.read(length))["__metadata__"]["step"])
    except (FileNotFoundError, ValueError, KeyError):
        return None


def _split(entries: list[Entry], limit: int) -> list[list[Entry]]:
    groups: list[list[Entry]] = [[]]
    size = 0
    for entry in entries:
        if groups[-1] and size + entry.size > limit:
            groups.append([])
            size = 0
        groups[-1].append(entry)
        size += entry.size
    return groups

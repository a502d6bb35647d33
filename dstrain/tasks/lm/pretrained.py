"""Reads published weights a tensor at a time, under the names that the model has in memory."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.weights import Weights, open_weights
from dstrain.errors import UserError
from dstrain.models.from_hf import Origin, fetching

Reader = Callable[[int, Tensor], None]
"""Fills a flat tensor with a weight's elements, beginning at an offset."""
Readable = tuple[tuple[int, ...], Reader]
"""A weight's shape and its reader."""
Readers = dict[str, Readable]


def download(origin: Origin) -> Weights:
    find = partial(cached_file, origin.name, revision=origin.revision, _raise_exceptions_for_missing_entries=False)
    with fetching(f"the weights of {origin.name}"):
        if not (file := find(SAFE_WEIGHTS_NAME)) and (file := find(SAFE_WEIGHTS_INDEX_NAME)):
            get_checkpoint_shard_files(origin.name, file, revision=origin.revision)
    if not file:
        raise UserError(f"model: {origin.name} has no {SAFE_WEIGHTS_NAME}. Pickled weights are not read from there.")
    return open_weights(Location.parse(file))


def readers_for(model: Any, names: Mapping[str, bool], stored: Weights) -> Readers:
    """Returns a reader for each of `names` that `stored` has.

    It follows transformers' own table of renamings and conversions, such as stacking a layer's experts.
    """
    table = get_model_conversion_mapping(model)
    renamings = [entry for entry in table if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, WeightConverter)]
    readers: Readers = {}
    parts = defaultdict(list)
    for key in sorted(stored.shapes, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, dict(names))
        if name not in names and key in names:
            name, pattern = key, None
        if name in names and pattern:
            parts[name].append((key, pattern))
        elif name in names:
            readers[name] = reader(stored, key)

    def load(key: str, device: str) -> Tensor:
        return torch.empty(stored.shapes[key], device=device) if device == "meta" else read_whole(reader(stored, key))

    @lru_cache(maxsize=1)
    def convert(first: str, device: str) -> dict[str, Tensor]:
        converter: Any = deepcopy(next(each for each in converters if parts[first][0][1] in each.source_patterns))
        for key, pattern in parts[first]:
            converter.add_tensor(first, key, pattern, partial(load, key, device))
        made = converter.convert(first, model=model, config=model.config)
        return {name: (value[0] if isinstance(value, list) else value).contiguous() for name, value in made.items()}

    def read_converted(first: str, name: str, start: int, out: Tensor) -> None:
        out.copy_(convert(first, "cpu")[name].view(-1)[start : start + len(out)])

    for first in parts:
        for name, tensor in convert(first, "meta").items():
            readers[name] = tuple(tensor.shape), partial(read_converted, first, name)
    return readers


def as_weights(origin: Location, readers: Readers) -> Weights:
    shapes = {name: shape for name, (shape, _) in readers.items()}
    return Weights(origin, shapes, lambda name, start, out: readers[name][1](start, out))


def reader(weights: Weights, name: str) -> Readable:
    return weights.shapes[name], partial(weights.read_into, name)


def read_whole(weight: Readable, dtype: torch.dtype = torch.float32) -> Tensor:
    shape, read = weight
    read(0, (tensor := torch.empty(shape, dtype=dtype, device="cpu")).view(-1))
    return tensor

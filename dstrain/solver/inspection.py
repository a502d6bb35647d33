"""Describing a data set's samples for `dstrain inspect`. No weights are read."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import is_dataclass
from typing import Any

import torch

from dstrain.config.schema import Config
from dstrain.data.reading import read_batch, source_of
from dstrain.data.sampler import SampleRng
from dstrain.errors import UserError
from dstrain.solver.task_and_data import build_task_and_data
from dstrain.tensors import parameters_on_meta

_MOST_VALUES = 8
_MOST_CHARACTERS = 4000

Sample = tuple[dict[str, Any], list[str]]
"""As JSON, and as lines for a reader."""


def inspect_samples(config: Config, split: str) -> Iterator[Sample]:
    if not getattr(config.dataloader, split):
        raise UserError(f"dataloader.{split}: is required.")
    if split == "train":
        config = config.changed({"dataloader.val": None})
    # Language models may be too large to build. Other models may compute with their weights while they are built.
    building = parameters_on_meta if config.model.target.startswith("hf:") else nullcontext
    data = build_task_and_data(config, pretrained=False, building=building, only_planning=True)
    task, given = data.task, data.given_sets[split]
    try:
        if show_records := getattr(task, "show_records", None):
            yield from _text_samples(show_records(given))
        else:
            adapt = task.training_data if split == "train" else task.validation_data
            yield from _samples(adapt(given), config.seed)
    except UserError as error:
        raise UserError(f"dataloader.{split}: {error}") from None


def _text_samples(records: Iterator[Any]) -> Iterator[Sample]:
    from dstrain.data.text.display import LEGEND, bracketed

    for number, (documents, lost_tokens) in enumerate(records, 1):
        each = [
            {"text": "".join(part.text for part in parts), "learned": [part.text for part in parts if part.is_learned]}
            for parts in documents
        ]
        facts: dict[str, Any] = each[-1] | {"learned": [span for document in each for span in document["learned"]]}
        facts |= {"documents": each} if len(each) > 1 else {}
        facts |= {"lost_tokens": lost_tokens} if lost_tokens else {}
        title = f"Record {number}" + f" ({LEGEND})" * (number == 1)
        title += f", which loses its last {lost_tokens:,} tokens" * bool(lost_tokens)
        yield facts, [title, *(f"  {bracketed(parts, _MOST_CHARACTERS)}" for parts in documents)]


def _samples(dataset: Any, seed: int) -> Iterator[Sample]:
    source = source_of(dataset)
    for index in range(len(source)):
        read = read_batch(source, [(index, SampleRng(seed, "inspect", index))], replace=False, side=None)
        if read.unreadable:
            yield {"name": source.name(index), "error": read.unreadable[0]}, [f"Unreadable: {read.unreadable[0]}"]
            continue
        fields = dict(_described(source.finish(read.to(torch.device("cpu"))), ""))
        lines = [f"  {name}: {description}" for name, description in fields.items()]
        yield {"name": source.name(index), "fields": fields}, [source.name(index), *lines]


def _described(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """The tensors and other values of a batch that holds one sample, by their path in it."""
    members = vars(value) if is_dataclass(value) else value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(members, Mapping | list | tuple):
        for key, member in members.items() if isinstance(members, Mapping) else enumerate(members):
            yield from _described(member, f"{name}.{key}" if name else str(key))
    elif isinstance(value, torch.Tensor):
        sample = value[0] if value.shape[:1] == (1,) else value
        kind = f"{str(value.dtype).removeprefix('torch.')} {list(sample.shape)}"
        if sample.numel() <= _MOST_VALUES:
            yield name or "sample", f"{kind} = {sample.tolist()}"
        else:
            yield name or "sample", f"{kind}, from {float(sample.min()):.3g} to {float(sample.max()):.3g}"
    elif value is not None:
        yield name or "sample", repr(value)[:200]

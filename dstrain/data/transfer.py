"""Moves batches to the device. On CUDA they are copied on a side stream, ahead of their use."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache
from typing import Any

import torch


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Returns `value` with `function` applied to the tensors in its lists, tuples, mappings and dataclasses."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        mapping.update({key: map_tensors(function, item) for key, item in value.items()})
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_tensors(function, getattr(value, field.name)))
        return record
    return value


def concrete(device: torch.device | str) -> torch.device:
    """Returns `device` with an explicit index, since other threads have another current device."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def bytes_in(value: Any) -> int:
    sizes: list[int] = []
    map_tensors(lambda tensor: sizes.append(tensor.numel() * tensor.element_size()), value)
    return sum(sizes)


def upload(value: Any, device: torch.device) -> Any:
    """Moves the tensors in `value` to `device`. A copy to a GPU is queued on the current stream, and not waited for."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous():
            tensor = tensor.pin_memory()  # those from workers are pinned already
        return tensor.to(device, non_blocking=device.type == "cuda")

    return map_tensors(move, value)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@dataclasses.dataclass
class HostBatch:
    """A batch in main memory, and a copy of it that may be on its way to the GPU."""

    batch: Any
    unreadable: list[str]
    counts: bool = True
    _uploaded: Any = None

    def start_upload(self, device: torch.device) -> None:
        if device.type == "cuda" and self._uploaded is None:
            with torch.cuda.stream(_side_stream(device)):
                self._uploaded = upload(self.batch, device)

    def to(self, device: torch.device, keep: bool = False) -> Any:
        """Returns the batch on `device`. With `keep`, that copy is kept for the next call."""
        if device.type != "cuda":
            return upload(self.batch, device)
        self.start_upload(device)
        batch, self._uploaded = self._uploaded, self._uploaded if keep else None
        stream = torch.cuda.current_stream(device)
        stream.wait_stream(_side_stream(device))
        # Otherwise the allocator would give their memory to the next upload while the step still reads it.
        map_tensors(lambda tensor: tensor.record_stream(stream), batch)
        return batch

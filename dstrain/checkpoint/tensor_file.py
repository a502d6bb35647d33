"""Helpers for streaming a safetensors file. The library needs all tensors in memory, and writes only to a disk."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


@dataclass(frozen=True)
class Entry:
    """A tensor's name, type and shape in a safetensors header."""

    name: str
    dtype: torch.dtype
    shape: Sequence[int]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def in_file_order(entries: Iterable[Entry]) -> list[Entry]:
    """Sorts wider types first, which aligns every tensor without padding."""
    return sorted(entries, key=lambda entry: -entry.dtype.itemsize)


def header(entries: Sequence[Entry], metadata: dict[str, str]) -> bytes:
    table: dict[str, object] = {"__metadata__": {"format": "pt"} | metadata}
    offset = 0
    for entry in entries:
        span = [offset, offset := offset + entry.size]
        table[entry.name] = {"dtype": DTYPE_CODES[entry.dtype], "shape": list(entry.shape), "data_offsets": span}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def as_bytes(flat: torch.Tensor) -> memoryview:
    """Returns the memory of a one-dimensional CPU tensor, without copying it."""
    return flat.view(torch.uint8).numpy().data

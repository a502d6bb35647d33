"""Parses and formats amounts of memory, such as 2GiB."""

from collections.abc import Callable
from typing import Any

from pydantic import ByteSize, TypeAdapter


def read_size(value: Any) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(None if isinstance(value, bool) else value))
    except ValueError:
        raise ValueError("should be a size such as 2GiB or 500MB") from None
    if size <= 0:
        raise ValueError("should be above 0")
    return size


def in_units(size: float, rounding: Callable[[float], int] = round) -> str:
    unit, scale = next(((u, s) for u, s in [("GiB", 2**30), ("MiB", 2**20)] if size >= s), ("KiB", 2**10))
    return f"{rounding(size / scale * 10) / 10:g}{unit}"

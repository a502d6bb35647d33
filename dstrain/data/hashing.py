"""Telling whether data has changed."""

import numpy as np
from xxhash import xxh3_64_hexdigest


def digest(data: bytes | np.ndarray) -> str:
    return xxh3_64_hexdigest(data)  # type: ignore[arg-type]

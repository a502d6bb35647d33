"""What a checkpoint holds and where. docs/checkpoints.md describes the format."""

import json
from typing import Any, NamedTuple

import xxhash
from pydantic import BaseModel, ValidationError

from dstrain.checkpoint.location import Location
from dstrain.errors import UserError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
WEIGHTS, EMA, OPTIMIZER = "weights/", "ema/", "optimizer/"
MODEL = "model."


class DamagedError(Exception):
    """Raised when a checkpoint's files are missing or do not match their checksums."""


class Piece(NamedTuple):
    """The elements from `start` to `stop` of a flattened tensor, which lie at byte `offset` of their shard."""

    tensor: str
    start: int
    stop: int
    offset: int
    checksum: str


class Shard(BaseModel):
    size: int
    header_size: int
    header_checksum: str
    pieces: list[Piece]


class TensorInfo(BaseModel):
    shape: list[int]
    dtype: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    state: dict[str, Any]
    aliases: dict[str, str]
    """Maps each additional name of a tied weight to the name under which it is stored."""
    tensors: dict[str, TensorInfo]
    shards: dict[str, Shard]

    def to_bytes(self) -> bytes:
        content = self.model_dump()
        return json.dumps(content | {"checksum": _content_checksum(content)}).encode()


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def _content_checksum(content: dict[str, Any]) -> str:
    return checksum(json.dumps(content, sort_keys=True).encode())


def read_manifest(folder: Location) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read())
    except FileNotFoundError:
        raise DamagedError(f"{MANIFEST} is missing") from None
    except (ValueError, RecursionError):
        raise DamagedError(f"{MANIFEST} is not valid JSON") from None
    if not isinstance(content, dict) or content.pop("checksum", None) != _content_checksum(content):
        raise DamagedError(f"{MANIFEST} does not match its checksum")
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}. This dstrain reads {FORMAT_VERSION}: upgrade it.")
    try:
        return Manifest.model_validate(content)
    except ValidationError:
        raise DamagedError(f"{MANIFEST} lacks some of its fields") from None

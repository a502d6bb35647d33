"""How much of the work on images a GPU takes over from the workers: keeping a set, or decoding its JPEGs."""

import json
from contextlib import suppress
from typing import Any

import torch

from dstrain.checkpoint.location import Location
from dstrain.config.schema import Config
from dstrain.data.images.batch_crop import PIECE_VALUES, WORKING_BYTES_PER_VALUE
from dstrain.data.images.resident import resident_bytes
from dstrain.data.images.views import BuiltInImages
from dstrain.data.loader import auto_workers
from dstrain.distributed import ranks
from dstrain.distributed.parallel_dims import ParallelDims

RECORD = "configs/loading.json"
# Of the GPU's whole memory, for the training and the validation set together.
RESIDENT_SHARE = 0.1
# Pixels per second. A worker's, with its resizing, was measured on one core. The GPU's is a cautious estimate.
WORKER_RATE = 8e7
GPU_DECODER_RATE = 1e9
# The plan's time is a round figure, and workers that barely keep up make the model wait whenever one is late.
HEADROOM = 1.5
# The compute capabilities that come with a JPEG engine. Elsewhere nvJPEG does half of its work on one core.
JPEG_ENGINES = ((8, 0), (9, 0), (10, 0), (10, 3))
# Decoded files, their copy in one piece, and nvJPEG's own buffers.
_DECODER_BYTES = 2**29


def kept_on_device(config: Config, sets: list[Any], device: torch.device) -> list[BuiltInImages | None]:
    """For each set, its images if they are to be kept on the device. This choice changes no pixel."""
    room, kept = RESIDENT_SHARE * _memory(config, device), []
    for built_in in map(BuiltInImages.of, sets):
        fits = room and built_in and built_in.images.cache and resident_bytes(built_in.images) <= room
        kept.append(built_in if fits else None)
        room -= resident_bytes(built_in.images) if fits and built_in else 0
    return kept


def device_bytes(config: Config, train_set: Any, val_set: Any, device: torch.device, dims: ParallelDims) -> int:
    """The memory that a run's loaders may take on the device, beside the batch in use."""
    train, val = kept_on_device(config, [train_set, val_set], device)
    total = sum(resident_bytes(kept.images) for kept in (train, val) if kept)
    share = (config.dataloader.global_batch_size or 0) // dims.data_size
    decoded = None if train else _decodable(config, train_set, device)
    if cropped := train or val or decoded:
        height, width = cropped.images.preprocessing.size
        values = 3 * height * width * share * cropped.views
        largest = max(values, int(cropped.images.decoded_bytes / len(cropped.images)) * share * cropped.views)
        total += WORKING_BYTES_PER_VALUE * min(largest, PIECE_VALUES)
        total += _DECODER_BYTES + 3 * values if decoded else 0  # with two batches ahead of the one in use
    return total


def gpu_jpeg_share(config: Config, train_set: Any, device: torch.device, samples_per_second: float) -> float:
    """The share of a new run's files that the GPU decodes: none, unless the workers might not keep up."""
    built_in = _decodable(config, train_set, device)
    if not (built_in and samples_per_second) or kept_on_device(config, [train_set], device)[0]:
        return 0.0
    from dstrain.data.images.gpu_jpeg import decodes_on

    images = built_in.images
    needed = images.decoded_bytes / (3 * len(images)) * samples_per_second
    workers = WORKER_RATE * auto_workers(train_set, device, ranks.local_ranks())
    if workers >= HEADROOM * needed or not decodes_on(images, device):
        return 0.0
    return round(GPU_DECODER_RATE / (GPU_DECODER_RATE + workers), 2)  # so that both take equally long


def recorded_share(folder: Location, device: torch.device) -> float:
    """nvJPEG rounds differently from the workers' decoder, so a run keeps the share that it began with."""
    with suppress(FileNotFoundError):
        return float(json.loads((folder / RECORD).read())["gpu_jpeg_share"]) if _has_jpeg_engine(device) else 0.0
    return 0.0


def record_share(folder: Location, share: float) -> None:
    if share or (folder / RECORD).exists():  # left by a start that ended before its first checkpoint
        (folder / RECORD).replace(json.dumps({"gpu_jpeg_share": share}).encode())


def _decodable(config: Config, dataset: Any, device: torch.device) -> BuiltInImages | None:
    """The set, if its files would be decoded again in every epoch, and the GPU may take part in that."""
    left_open = config.dataloader.num_workers == "auto" and not config.solver.deterministic
    if not (left_open and _has_jpeg_engine(device) and (built_in := BuiltInImages.of(dataset))):
        return None
    from dstrain.data.images.gpu_jpeg import plain_jpeg

    images = built_in.images
    has_jpegs = any(plain_jpeg(images, index) for index in images.probes())
    return built_in if has_jpegs and not images.stays_decoded(ranks.local_ranks()) else None


def _memory(config: Config, device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    total = torch.cuda.get_device_properties(device).total_memory
    return min(config.solver.memory_limit or total, total)


def _has_jpeg_engine(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in JPEG_ENGINES

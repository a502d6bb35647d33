"""Writes a run's metrics and pictures: to its folder, to TensorBoard and to the trackers. Only rank 0 writes."""

import resource
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dstrain.distributed import ranks
from dstrain.report.folder import RunFolder
from dstrain.report.pictures import save_grid
from dstrain.report.trackers import Trackers


class MetricWriter:
    """Sends metrics and preview images to every destination that the run has."""

    def __init__(self, folder: RunFolder, trackers: Sequence[str], tensorboard: bool = False, step: int = 0) -> None:
        """`step` is where the run starts. TensorBoard forgets what an earlier start logged after it."""
        self._folder, self._writes = folder, ranks.rank() == 0
        self._trackers = Trackers(trackers, folder) if trackers and self._writes else None
        self._board: Any = None
        if tensorboard and self._writes:
            from tensorboardX import SummaryWriter

            self._board = SummaryWriter(str(folder.local / "logs"), purge_step=step + 1, flush_secs=10)

    def write(self, step: int, split: str, values: dict[str, float]) -> None:
        if self._writes:
            self._folder.append_metrics({"step": step, "split": split} | values)
        named = {f"{split}/{name}": value for name, value in values.items()}
        for name, value in named.items() if self._board else []:
            self._board.add_scalar(name, value, step)
        if self._trackers:
            self._trackers.record(step, named)

    def write_pictures(self, step: int, previews: dict[str, Tensor]) -> None:
        for name, images in previews.items() if self._writes else []:
            pixels = save_grid(images, self._folder.local_file(f"images/{name}_step_{step}.png"))
            if self._board:
                self._board.add_image(name, pixels, step, dataformats="HWC")

    def close(self, status: str = "failed") -> None:
        board, trackers, self._board, self._trackers = self._board, self._trackers, None, None
        if board:
            board.close()
        if trackers:
            trackers.close(status)


def peak_memory(device: torch.device) -> int:
    """Returns this rank's peak memory in bytes: the GPU's, or on a CPU the whole process's."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(
        f"{name} {value:.4f}" if isinstance(value, float) else f"{name} {value}" for name, value in metrics.items()
    )

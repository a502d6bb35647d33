"""Draws a run's training curves and preview images."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor

_NOT_PLOTTED = {"step", "split", "epoch", "count", "unreadable", "data_wait", "flops_per_second", "memory_bytes"}
_COLUMNS = 4


def draw_curves(rows: list[dict[str, Any]], path: Path) -> None:
    """Plots each logged quantity in a panel, with a line for each split and for the EMA's metrics."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for row in rows:
        for name, value in row.items():
            if name not in _NOT_PLOTTED and value is not None:
                line = row["split"] + (" (EMA)" if name.startswith("ema_") else "")
                panels.setdefault(name.removeprefix("ema_"), {}).setdefault(line, []).append((row["step"], value))
    if not panels:
        return
    height = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(12, 3 * height))
    figure.subplots_adjust(left=0.06, right=0.98, top=1 - 0.11 / height, bottom=0.17 / height, hspace=0.45, wspace=0.25)
    for number, (name, lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(height, 3, number, title=name, xlabel="update")
        for line, points in lines.items():
            axes.plot(*zip(*points, strict=True), marker="." if len(points) < 40 else "", label=line)
        if len(lines) > 1:
            axes.legend(loc="best")
    figure.savefig(path, dpi=80)


def save_grid(images: Tensor, path: Path) -> np.ndarray:
    """Saves a batch of images as one grid, and returns its pixels."""
    padded = F.pad(images.detach().float().cpu().expand(-1, 3, -1, -1), (1, 1, 1, 1, 0, 0, 0, -len(images) % _COLUMNS))
    grid = rearrange(padded, "(row column) c h w -> (row h) (column w) c", column=_COLUMNS)
    pixels = (grid.clamp(0, 1) * 255).round().byte().numpy()
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=1)
    return pixels

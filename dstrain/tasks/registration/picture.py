"""Draws a pair of clouds before and after registration, seen along each axis."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SOURCE, REFERENCE = "#e6550d", "#2171b5"
VIEWS = {"x, y": [0, 1], "x, z": [0, 2], "z, y": [2, 1]}
MOST_POINTS = 3000


def before_and_after(source: np.ndarray, moved: np.ndarray, reference: np.ndarray, side: int) -> Image.Image:
    """Two rows of three views, each `side` pixels wide. The source is orange and the reference blue."""
    picture = Image.new("RGB", (len(VIEWS) * side, 2 * side), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(max(side // 24, 10))
    for row, (title, cloud) in enumerate([("before", source), ("after", moved)]):
        # Shuffled together, so that neither cloud hides the other.
        random = np.random.default_rng(0)
        parts = [random.permutation(part)[:MOST_POINTS] for part in (cloud, reference)]
        points, order = np.nan_to_num(np.concatenate(parts)), random.permutation(sum(map(len, parts)))
        colours = np.where(order < len(parts[0]), SOURCE, REFERENCE).tolist()
        low, high = points.min(axis=0), points.max(axis=0)
        placed = (points[order] - (low + high) / 2) * 0.85 / ((high - low).max() or 1)
        dot = max(side / 8 / len(points) ** 0.5, 1.0)
        for column, (view, axes) in enumerate(VIEWS.items()):
            centres = (placed[:, axes] * [1, -1] + [column + 0.5, row + 0.52]) * side
            for (x, y), colour in zip(centres.tolist(), colours, strict=True):
                pen.ellipse((x - dot, y - dot, x + dot, y + dot), colour)
            pen.rectangle((column * side, row * side, (column + 1) * side, (row + 1) * side), outline="#dddddd")
            pen.text((column * side + 5, row * side + 3), f"{title} ({view})", "black", font)
    return picture

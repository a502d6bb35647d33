"""Crops and resizes a batch of images of any sizes on the device, with exactly the result of `crop.apply`.

The images lie in one flat uint8 tensor, each as (channels, height, width). Like torch's CPU kernel, this resizes the
width and then the height with whole-number weights. The sums are exact, so no image depends on the others in its batch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dstrain.data.images.crop import Size

# Images are padded to a common size in pieces of about this many values.
PIECE_VALUES = 2**24
WORKING_BYTES_PER_VALUE = 32
MAX_WEIGHT_BITS = 22


class _Filter(NamedTuple):
    """Along one axis, output pixel i is the sum of `weights[i]` times the pixels from `first[i]` on, over 2**bits."""

    first: np.ndarray
    weights: np.ndarray
    bits: int


class _Filters(NamedTuple):
    """The filters of n images."""

    first: Tensor  # (n, outputs)
    weights: Tensor  # (n, outputs, taps)
    bits: Tensor  # (n,)
    length: int  # of the longest input


class _Piece(NamedTuple):
    """Images of similar size that are resized together."""

    rows: Tensor  # its images' places in the batch
    places: Tensor  # for each, where its box starts, and the strides of its channels and of its lines
    down: _Filters
    across: _Filters


@dataclass(frozen=True)
class Crops:
    """The resizing filters for a batch. They are computed on the host, and uploaded like any batch."""

    pieces: list[_Piece]
    channels: int

    @classmethod
    def of(
        cls, starts: np.ndarray, shapes: np.ndarray, cuts: np.ndarray, channels: int, size: Size, interpolation: str
    ) -> Self:
        """Computes the filters from each image's start in the flat tensor, its height and width, and its `Cut`."""
        places = np.stack([starts + cuts[:, 0] * shapes[:, 1] + cuts[:, 1], shapes.prod(axis=1), shapes[:, 1]], axis=1)
        pieces = []
        for rows in _pieces(np.maximum(cuts[:, 2:4], size), channels):
            down, across = (_filters(cuts[rows, 2 + axis :: 2], size[axis], interpolation) for axis in (0, 1))
            pieces.append(_Piece(torch.from_numpy(rows), torch.from_numpy(places[rows]), down, across))
        return cls(pieces, channels)

    def cut(self, flat: Tensor) -> Tensor:
        """Returns the cropped and resized batch as uint8, of shape (n, h, w, c)."""
        parts = [_cut(flat, piece, self.channels) for piece in self.pieces]
        if len(parts) == 1:
            return parts[0]
        batch = flat.new_empty(sum(map(len, parts)), *parts[0].shape[1:])
        for piece, part in zip(self.pieces, parts, strict=True):
            batch[piece.rows] = part
        return batch


def _pieces(extents: np.ndarray, channels: int) -> Iterator[np.ndarray]:
    """Groups images of similar size, so that one large image does not make all others be padded to its size."""
    if len(extents) * channels * extents.max(axis=0).prod() <= PIECE_VALUES:
        yield np.arange(len(extents))
        return
    rest = np.argsort(extents.max(axis=1), kind="stable")
    while len(rest):
        values = np.maximum.accumulate(extents[rest]).prod(axis=1) * channels * np.arange(1, len(rest) + 1)
        count = max(np.count_nonzero(values <= PIECE_VALUES), 1)
        yield np.sort(rest[:count])
        rest = rest[count:]


def _filters(cuts: np.ndarray, outputs: int, interpolation: str) -> _Filters:
    lengths, resized, windows, shifts = cuts.T
    distinct, which = np.unique(lengths << 32 | resized, return_inverse=True)
    filters = [_filter(*divmod(pair, 2**32), interpolation) for pair in distinct.tolist()]
    # All filters in one table. Its last line has no weight, and gives the black that a shift brings in.
    starts = np.cumsum([0, *(len(each.first) for each in filters)])
    first = np.concatenate([*(each.first for each in filters), [0]])
    weights = np.zeros((len(first), max(each.weights.shape[1] for each in filters)), np.int16)
    for start, each in zip(starts, filters, strict=False):
        weights[start : start + len(each.first), : each.weights.shape[1]] = each.weights
    shifted = np.arange(outputs) + shifts[:, None]
    lines = np.where((shifted >= 0) & (shifted < outputs), (starts[which] + windows)[:, None] + shifted, -1)
    bits = np.array([each.bits for each in filters], np.int32)[which]
    chosen = torch.from_numpy(first.take(lines)), torch.from_numpy(weights.take(lines, axis=0))
    return _Filters(*chosen, torch.from_numpy(bits), int(lengths.max()))


@lru_cache(maxsize=4096)
def _filter(length: int, resized: int, interpolation: str) -> _Filter:
    """Pillow's antialiased filters, with weights rounded to 16 bits as torch rounds them."""
    scale, middles = length / resized, np.arange(resized) + 0.5
    if interpolation == "nearest" or length == resized:
        nearest = (middles * (np.float32(length) / np.float32(resized))).astype(np.float32).astype(np.int64)
        return _Filter(np.minimum(nearest, length - 1), np.ones((resized, 1), np.int16), 0)
    stretch = max(scale, 1.0)
    centres, support = scale * middles[:, None], stretch * (2 if interpolation == "bicubic" else 1)
    first = np.maximum((centres - support + 0.5).astype(np.int64), 0)
    taps = first + np.arange(2 * math.ceil(support) + 1)
    x = np.abs((taps - centres + 0.5) * (1 / stretch))
    if interpolation == "bicubic":
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2)
    else:
        weights = np.maximum(1 - x, 0)
    weights *= taps < np.minimum((centres + support + 0.5).astype(np.int64), length)
    weights /= weights.sum(axis=1, keepdims=True)
    largest = weights.max()
    bits = next((n for n in range(MAX_WEIGHT_BITS) if int(0.5 + largest * 2 ** (n + 1)) >= 2**15), MAX_WEIGHT_BITS)
    return _Filter(first[:, 0], (weights * 2**bits + np.copysign(0.5, weights)).astype(np.int16), bits)


def _cut(flat: Tensor, piece: _Piece, channels: int) -> Tensor:
    down, across = piece.down, piece.across
    start, plane, pitch = piece.places[:, :, None, None, None].unbind(1)
    channel = torch.arange(channels, device=flat.device)
    if down.weights.shape[2] == across.weights.shape[2] == 1:  # each output is one pixel, or black
        lines = start + channel * plane + down.first[:, :, None, None] * pitch
        shown = down.weights[:, :, None].bool() & across.weights[:, None].bool()
        return flat[lines + across.first[:, None, :, None]] * shown
    y, x = (torch.arange(axis.length, device=flat.device) for axis in (down, across))
    lines = start + channel[:, None] * plane + y[:, None, None] * pitch
    # (n, y, c, x). What lies beyond an image's own box has no weight.
    boxes = flat[(lines + x).clamp_(max=len(flat) - 1)]
    narrow = _resized(boxes.flatten(1, 2).mT, across)  # (n, x, y and c)
    narrow = narrow.unflatten(2, (-1, channels)).transpose(1, 2)
    return _resized(narrow.flatten(2), down).unflatten(2, (-1, channels))


def _resized(pixels: Tensor, filters: _Filters) -> Tensor:
    """Filters the middle axis of uint8 pixels of shape (n, length, others)."""
    count, outputs, taps = filters.weights.shape
    # A weight is split into two bytes, whose products and sums are exact in float32, and in TF32 too.
    weights = filters.weights.float()
    high = (weights / 256).round_()
    columns = filters.first[:, :, None] + torch.arange(taps, device=pixels.device)
    matrices = weights.new_zeros(count, 2 * outputs, filters.length + taps)
    matrices.scatter_(2, columns.repeat(1, 2, 1), torch.cat([high, weights - 256 * high], dim=1))
    products = weights.new_empty(count, 2 * outputs, pixels.shape[2])
    sums = torch.bmm(matrices[:, :, : filters.length], pixels.float(), out=products).int()  # `out` rules out autocast
    totals = torch.add(sums[:, outputs:], sums[:, :outputs], alpha=256)
    bits = filters.bits.view(-1, 1, 1)
    return totals.add_((1 << bits) >> 1).bitwise_right_shift_(bits).clamp_(0, 255).to(torch.uint8)

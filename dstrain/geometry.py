"""Rigid motions as seven numbers: a unit quaternion (w, x, y, z), then a translation.

There is no matrix product here, so autocast leaves the precision alone.
"""

import torch
from einops import rearrange
from torch import Tensor
from torch.linalg import cross

IDENTITY = (1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


def rotate(pose: Tensor, points: Tensor) -> Tensor:
    """Rotates `points` (pairs, points, 3) by the quaternion of `pose` (pairs, 7)."""
    w, axis = pose[:, None, :1], pose[:, None, 1:4]
    turn = 2 * cross(axis, points)
    return points + w * turn + cross(axis, turn)


def move(pose: Tensor, points: Tensor) -> Tensor:
    """Rotates the points, and then translates them."""
    return rotate(pose, points) + pose[:, None, 4:]


def compose(second: Tensor, first: Tensor) -> Tensor:
    """Returns the pose that applies `first` and then `second`."""
    (w2, axis2), (w1, axis1) = ((pose[:, :1], pose[:, 1:4]) for pose in (second, first))
    w = w2 * w1 - (axis2 * axis1).sum(dim=1, keepdim=True)
    axis = w2 * axis1 + w1 * axis2 + cross(axis2, axis1)
    return torch.cat([w, axis, move(second, first[:, None, 4:])[:, 0]], dim=1)


def rotation_matrix(pose: Tensor) -> Tensor:
    axes = torch.eye(3, dtype=pose.dtype, device=pose.device)[None]
    return rearrange(rotate(pose, axes), "pair column row -> pair row column")

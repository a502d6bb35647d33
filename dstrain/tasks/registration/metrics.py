"""The errors of estimated poses, under the names that the registration papers use."""

import math

import torch
from torch import Tensor

from dstrain import geometry

SCORE_PER_DEGREE = 0.01


def error_sums(estimated: Tensor, truth: Tensor, protocol: str) -> dict[str, Tensor | float]:
    estimated, truth = estimated.double(), truth.double()
    found, true = geometry.rotation_matrix(estimated), geometry.rotation_matrix(truth)
    angles, shifts = _euler_angles(found, protocol) - _euler_angles(true, protocol), (estimated - truth)[:, 4:]
    trace = (found * true).sum(dim=(1, 2))
    return {
        "count": len(truth),
        "R_MSE": angles.square().mean(dim=1).sum(),
        "R_MAE": angles.abs().mean(dim=1).sum(),
        "t_MSE": shifts.square().mean(dim=1).sum(),
        "t_MAE": shifts.abs().mean(dim=1).sum(),
        "Err_R": ((trace - 1) / 2).clamp(-1, 1).arccos().rad2deg().sum(),
        "Err_t": shifts.norm(dim=1).sum(),
    }


def derived_metrics(means: dict[str, float]) -> dict[str, float]:
    return {
        "R_RMSE": math.sqrt(means["R_MSE"]),
        "t_RMSE": math.sqrt(means["t_MSE"]),
        "score": SCORE_PER_DEGREE * means["Err_R"] + means["Err_t"],
    }


def _euler_angles(matrix: Tensor, protocol: str) -> Tensor:
    """Returns the angles in degrees: of Rx·Ry·Rz for prnet, and of Rz·Ry·Rx for rpmnet."""
    m, sign = (matrix, 1) if protocol == "prnet" else (matrix.mT, -1)
    angles = [(-m[:, 1, 2]).atan2(m[:, 2, 2]), m[:, 0, 2].clamp(-1, 1).asin(), (-m[:, 0, 1]).atan2(m[:, 0, 0])]
    return sign * torch.stack(angles, dim=1).rad2deg()

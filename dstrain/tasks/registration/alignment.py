"""Registering two clouds that come in any units, at any place and with any number of points."""

from itertools import product

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import nn

from dstrain.data.clouds.pairs import resampled
from dstrain.errors import UserError
from dstrain.tasks.registration.icp import icp, mean_gap, moved

# The network knows parts of shapes that fill the unit sphere. How large a part a user's cloud is, and where it would
# lie, is unknown, so it is shown at several sizes (root-mean-square radii) and places along the diagonal.
RADII = (0.25, 0.35, 0.45, 0.6)
PLACES = (-0.15, 0.0, 0.15)
# In the clouds' radii: the distances up to which a point counts as overlapping, from coarse to fine.
REACHES = (0.25, 0.1, 0.05)
COMPARED_POINTS = 2048


def align(model: nn.Module, source: np.ndarray, reference: np.ndarray, *, refine: bool) -> np.ndarray:
    """The 4 × 4 matrix that takes `source` to `reference`."""
    start, end = source.mean(axis=0), reference.mean(axis=0)
    source, reference = source - start, reference - end
    radius = np.sqrt(np.mean([(cloud**2).sum(axis=1).mean() for cloud in (source, reference)]))
    source, reference = source / radius, reference / radius
    random = np.random.default_rng(0)
    few, others = (resampled(cloud, min(len(cloud), COMPARED_POINTS), random) for cloud in (source, reference))

    candidates = _estimates(model, source, reference, random)
    if refine:
        candidates = [icp(few, others, pose, REACHES[0]) for pose in candidates]
    pose = min(candidates, key=lambda pose: mean_gap(moved(pose, few), others, REACHES[0]))
    for reach in REACHES[1:] if refine else ():
        closer = icp(source, reference, pose, reach)
        pose = min(pose, closer, key=lambda pose: mean_gap(moved(pose, source), reference, REACHES[1]))

    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat(pose[:4], scalar_first=True).as_matrix()
    matrix[:3, 3] = end + radius * pose[4:] - matrix[:3, :3] @ start
    return matrix


def _estimates(
    model: nn.Module, source: np.ndarray, reference: np.ndarray, random: np.random.Generator
) -> list[np.ndarray]:
    """The network's pose for each size and place, in the frame of the given clouds."""
    points, device = int(getattr(model, "training_points", COMPARED_POINTS)), next(model.parameters()).device
    estimates = []
    for size, place in product(RADII, PLACES):
        shown = np.stack([resampled(cloud, points, random) * size + place for cloud in (source, reference)])
        pose = model(*torch.from_numpy(shown[:, None]).float().to(device))[-1].pose[0].double().cpu().numpy()
        if not np.isfinite(pose).all():
            raise UserError("The model gives no finite pose: its weights have diverged.")
        estimates.append(np.concatenate([pose[:4], (moved(pose, np.full(3, place)) - place) / size]))
    return estimates

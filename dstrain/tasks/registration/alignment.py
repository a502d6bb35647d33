"""Registers two clouds that have any units, position and number of points."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import nn

from dstrain.data.clouds.pairs import resampled
from dstrain.errors import UserError
from dstrain.tasks.registration.icp import icp, mean_gap, moved

# The network is trained on parts of shapes that fill the unit sphere. Where a user's cloud would lie in that sphere is
# unknown, so it is tried at several sizes (root-mean-square radii) and positions along the diagonal.
RADII = (0.3, 0.5)
PLACES = (-0.25, 0.0, 0.25)
# Training has only positive angles. These half turns, and swapping the clouds, give each axis both signs.
HALF_TURNS = np.array([(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)])
REFINED_CANDIDATES = 6
# The distances up to which a point counts as overlapping, from coarse to fine, in units of the clouds' radius.
REACHES = (0.25, 0.1, 0.05)
COMPARED_POINTS = 2048


def align(model: nn.Module, source: np.ndarray, reference: np.ndarray, *, refine: bool) -> np.ndarray:
    """Returns the 4 × 4 matrix that takes `source` to `reference`. With `refine`, ICP improves the network's poses."""
    start, end = source.mean(axis=0), reference.mean(axis=0)
    source, reference = source - start, reference - end
    radius = np.sqrt(np.mean([(cloud**2).sum(axis=1).mean() for cloud in (source, reference)]))
    source, reference = source / radius, reference / radius
    random = np.random.default_rng(0)
    few, others = (resampled(cloud, min(len(cloud), COMPARED_POINTS), random) for cloud in (source, reference))

    def misfit(pose: np.ndarray) -> float:
        return mean_gap(moved(pose, few), others, REACHES[0])

    backwards = map(_inverse, _estimates(model, reference, source, random))
    candidates = sorted([*_estimates(model, source, reference, random), *backwards], key=misfit)
    pose = candidates[0]
    if refine:
        pose = min((icp(few, others, pose, REACHES[0]) for pose in candidates[:REFINED_CANDIDATES]), key=misfit)
    for reach in REACHES[1:] if refine else ():
        closer = icp(source, reference, pose, reach)
        pose = min(pose, closer, key=lambda pose: mean_gap(moved(pose, source), reference, REACHES[1]))

    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat(pose[:4], scalar_first=True).as_matrix()
    matrix[:3, 3] = end + radius * pose[4:] - matrix[:3, :3] @ start
    return matrix


def _estimates(
    model: nn.Module, source: np.ndarray, reference: np.ndarray, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yields the network's pose for each size, position and half turn, in the frame of the given clouds."""
    points, device = int(getattr(model, "training_points", COMPARED_POINTS)), next(model.parameters()).device
    for size, place, signs in product(RADII, PLACES, HALF_TURNS):
        shown = np.stack([resampled(cloud, points, random) * signs * size + place for cloud in (source, reference)])
        pose = model(*torch.from_numpy(shown[:, None]).float().to(device))[-1].pose[0].double().cpu().numpy()
        if not np.isfinite(pose).all():
            raise UserError("The model gives no finite pose: its weights have diverged.")
        shift = (moved(pose, np.full(3, place)) - place) / size
        yield np.concatenate([pose[:1], pose[1:4] * signs, shift * signs])


def _inverse(pose: np.ndarray) -> np.ndarray:
    back = pose * (1, -1, -1, -1, 0, 0, 0)
    return np.concatenate([back[:4], -moved(back, pose[4:])])

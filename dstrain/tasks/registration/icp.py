"""Iterative closest points, on poses of seven numbers as in `dstrain.geometry`."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

MOST_ROUNDS = 100
SETTLED = 1e-6


def moved(pose: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Applies a pose to points."""
    return Rotation.from_quat(pose[:4], scalar_first=True).apply(points) + pose[4:]


def icp(source: np.ndarray, reference: np.ndarray, pose: np.ndarray, reach: float = np.inf) -> np.ndarray:
    """Refines `pose` by point-to-point ICP. Points without a partner within `reach` are left out."""
    tree = KDTree(reference)
    for _ in range(MOST_ROUNDS):
        distances, partners = tree.query(moved(pose, source), distance_upper_bound=reach)
        if (paired := np.isfinite(distances)).sum() < 3:
            break
        earlier, pose = pose, _best_fit(source[paired], reference[partners[paired]])
        if np.abs(pose - earlier).max() < SETTLED:
            break
    return pose


def _best_fit(source: np.ndarray, reference: np.ndarray) -> np.ndarray:
    start, end = source.mean(axis=0), reference.mean(axis=0)
    left, _, right = np.linalg.svd((reference - end).T @ (source - start))
    turn = Rotation.from_matrix(left * [1, 1, np.linalg.det(left @ right)] @ right)  # never a reflection
    return np.concatenate([turn.as_quat(canonical=True, scalar_first=True), end - turn.apply(start)])


def mean_gap(source: np.ndarray, reference: np.ndarray, reach: float = np.inf) -> float:
    """Returns the mean distance from a point to the other cloud, both ways. Each distance is capped at `reach`."""
    gaps = [KDTree(b).query(a, distance_upper_bound=reach)[0] for a, b in [(source, reference), (reference, source)]]
    return float(np.mean([gap.clip(max=reach).mean() for gap in gaps]))

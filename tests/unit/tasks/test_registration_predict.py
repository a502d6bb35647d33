"""Registering a user's two files, in their own units."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation
from torch import nn

from dstrain.data.clouds.sources import SyntheticShapes
from dstrain.errors import UserError
from dstrain.geometry import IDENTITY
from dstrain.tasks.registration.icp import icp, moved
from dstrain.tasks.registration.task import Registration
from dstrain.tasks.services import Inputs, Prediction

TURN = Rotation.from_euler("XYZ", [40, 25, 35], degrees=True)


class Knowing(nn.Linear):
    """Stands for a trained network: it is told the rotation, and lays the centroids on each other."""

    training_points = 256

    def __init__(self, turn):
        super().__init__(1, 1)
        self.turn = turn

    def forward(self, source, reference):
        assert source.shape == reference.shape == (1, 256, 3)
        assert 0.2 < source.std(dim=1).norm() < 0.7
        shift = reference[0].mean(dim=0).numpy() - self.turn.apply(source[0].mean(dim=0).numpy())
        return [SimpleNamespace(pose=torch.tensor([[*self.turn.as_quat(scalar_first=True), *shift]]))]


def shape(count):
    return np.random.default_rng(0).permutation(SyntheticShapes().shape(0)[0])[:count].astype(np.float64)


def predicted(folder, source, reference, turn=TURN, **options):
    files = [folder / "scan.npy", folder / "model.npy"]
    np.save(files[0], source)
    np.save(files[1], reference)
    request = Prediction([str(file) for file in files], folder / "out", torch.device("cpu"), Inputs())
    (line,) = Registration(Knowing(turn)).predict(request, **options)
    return json.loads(line)


@pytest.mark.parametrize(
    ("unit", "place", "turn"),
    [(1e-3, 0, TURN), (250, 5e6, TURN.inv()), (1, -3, Rotation.from_euler("XYZ", [40, -25, -35], degrees=True))],
)
def test_the_transform_is_in_the_files_own_units_and_angles_have_either_sign(tmp_path, unit, place, turn):
    source, shift = shape(256) * unit + place, np.array([3, -40, 5]) * unit
    result = predicted(tmp_path, source, turn.apply(source) + shift, refine=False)
    matrix = np.array(result["transform"])
    assert source @ matrix[:3, :3].T + matrix[:3, 3] == pytest.approx(turn.apply(source) + shift, abs=1e-5 * unit)
    assert result["gap_after"] < 1e-5 * unit < unit < result["gap_before"]
    assert json.loads((tmp_path / "out/scan_to_model.json").read_text()) == result
    colours = {colour for _, colour in Image.open(result["picture"]).getcolors(2**16)}
    assert {(0xE6, 0x55, 0x0D), (0x21, 0x71, 0xB5)} < colours


def test_refining_corrects_a_rough_estimate_between_unequal_parts(tmp_path):
    whole, rough = shape(900), TURN * Rotation.from_euler("x", 10, degrees=True)
    result = predicted(tmp_path, whole[whole[:, 0] > np.quantile(whole[:, 0], 0.15)][:200], TURN.apply(whole), rough)
    assert np.array(result["transform"])[:3] == pytest.approx(np.hstack([TURN.as_matrix(), np.zeros((3, 1))]), abs=1e-3)


def test_icp_finds_a_small_motion_of_a_flat_cloud_without_mirroring_it():
    flat, turn = shape(300) * [1, 1, 0], Rotation.from_euler("xz", [5, 3], degrees=True)
    target = turn.apply(flat) + 0.01
    assert moved(icp(flat, target, np.array(IDENTITY)), flat) == pytest.approx(target, abs=1e-6)


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/scan_to_model.png").write_text("mine")
    with pytest.raises(UserError, match=r"scan_to_model\.png exists already"):
        predicted(tmp_path, shape(50), shape(50))
    assert [(path.name, path.read_text()) for path in (tmp_path / "out").iterdir()] == [("scan_to_model.png", "mine")]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.xyz"], "takes two files"),
        (["a.xyz", "gone.ply"], r"gone\.ply does not exist"),
        (["a.xyz", "b.pcd"], r"b\.pcd cannot be read: its name should end in"),
        (["a.xyz", "b.xyz"], r"b\.xyz cannot be read: it holds fewer than 3 points"),
    ],
)
def test_unusable_inputs_are_named(tmp_path, names, message):
    np.savetxt(tmp_path / "a.xyz", np.eye(3))
    for name in ("b.pcd", "b.xyz"):
        (tmp_path / name).write_text("1 2 3\n")
    request = Prediction([str(tmp_path / name) for name in names], tmp_path / "out", torch.device("cpu"), Inputs())
    with pytest.raises(UserError, match=message):
        list(Registration(Knowing(TURN)).predict(request))
    assert not (tmp_path / "out").exists()

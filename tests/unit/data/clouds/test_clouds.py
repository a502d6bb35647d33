"""The pairs follow the published protocols, and shapes are read from files as people have them."""

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from dstrain.data.clouds.files import read_points, reading
from dstrain.data.clouds.modelnet import SEEN, UNSEEN
from dstrain.data.clouds.sources import ModelNet40, ShapeFolder, SyntheticShapes
from dstrain.data.sampler import SampleRng
from dstrain.errors import UserError

SYMMETRIC = ["bottle", "bowl", "cone", "cup", "flower_pot", "lamp", "tent", "vase"]
CATEGORIES = sorted([*SEEN, *UNSEEN, *SYMMETRIC])
# Two rectangles: one of area 1 at z = 0, and one of area 3 at z = 1.
CORNERS = "0 0 0\n1 0 0\n1 1 0\n0 1 0\n0 0 1\n3 0 1\n3 1 1\n0 1 1\n"
QUADS = "4 0 1 2 3\n4 4 5 6 7\n"
VERTICES = "".join(f"v {line}\n" for line in CORNERS.splitlines())
PLY = "ply\nformat ascii 1.0\nelement vertex 8\nproperty float x\nproperty float y\nproperty float z\n{}end_header\n"
MESHES = {
    "plain.off": f"OFF\n8 2 0\n{CORNERS}{QUADS}",
    "glued.off": f"OFF8 2 0\n{CORNERS}{QUADS}",
    "remarks.OFF": f"OFF\n# two plates\n\n8 2 0\n{CORNERS}\n{QUADS}",
    "plain.obj": f"{VERTICES}f 1 2 3 4\nf 5 6 7 8\n",
    "parts.obj": f"mtllib gone.mtl\n{VERTICES}o a\nusemtl a\nf 1 2 3 4\no b\nusemtl b\nf 5 6 7 8\n",
    "plain.ply": PLY.format("element face 2\nproperty list uchar int vertex_indices\n") + CORNERS + QUADS,
}
CLOUDS = {
    "a.off": f"OFF\n8 0 0\n{CORNERS}",
    "a.obj": VERTICES,
    "a.ply": PLY.format("") + CORNERS,
    "a.xyz": f"# with normals\n{CORNERS.replace(chr(10), ' 0 0 1' + chr(10))}\nnan nan nan\n",
    "commas.XYZ": CORNERS.replace(" ", ", "),
}
SAVED = {"unix": ("utf-8", "\n"), "windows": ("utf-8-sig", "\r\n")}


def aligned(pair):
    source, reference, pose = pair
    return Rotation.from_quat(pose[:4], scalar_first=True).apply(source) + pose[4:], reference


def shared_share(pair):
    source, reference = aligned(pair)
    return (KDTree(reference).query(source)[0] < 1e-5).mean()


def test_a_crop_keeps_the_order_of_the_points_so_every_cpu_draws_the_same_pairs():
    depth = np.random.default_rng(0).permutation(2048) // 5
    kept = SyntheticShapes(protocol="prnet")._crop(np.arange(2048), depth)
    assert kept.tolist() == sorted(sorted(range(2048), key=depth.__getitem__)[:768])


@pytest.mark.parametrize(("protocol", "points"), [("prnet", 768), ("rpmnet", 717)])
def test_the_pose_takes_the_source_to_the_reference(protocol, points):
    once, twice = (SyntheticShapes(protocol=protocol, noise=0, sampling=sampling) for sampling in ("once", "twice"))
    for index in range(8):
        source, reference, pose = pair = once.sample(index, SampleRng(index))
        assert source.shape == reference.shape == (points, 3)
        assert len(np.unique(source, axis=0)) == points
        assert 0.2 < shared_share(pair) < 1
        assert shared_share(twice.sample(index, SampleRng(index))) == 0
        turn, shift = Rotation.from_quat(pose[:4], scalar_first=True), pose[4:]
        if protocol == "rpmnet":
            turn, shift = turn.inv(), turn.inv().apply(shift)
        assert (abs(turn.as_euler("zyx", degrees=True) - 22.5) <= 22.5).all()
        assert pose[0] > 0
        assert abs(shift).max() <= 0.5


def test_prnet_keeps_one_end_of_the_diagonal(tmp_path):
    np.save(tmp_path / "ball.npy", ball := np.random.default_rng(0).normal(size=(2048, 3)))
    shapes, ends = ShapeFolder(root=tmp_path, noise=0), []
    depths = np.sort(shapes.shape(0)[0].sum(axis=1))
    for index in range(8):
        kept = shapes.sample(0, SampleRng(index))[0].sum(axis=1).mean()
        assert kept == pytest.approx((depths[-768:] if kept > 0 else depths[:768]).mean(), abs=1e-4)
        ends.append(kept > 0)
    assert set(ends) == {True, False}
    assert np.linalg.norm(shapes.shape(0)[0], axis=1).max() == pytest.approx(1) != np.linalg.norm(ball, axis=1).max()


def test_a_pair_follows_from_its_draws_and_noise_is_each_clouds_own():
    noisy, clean = SyntheticShapes(count=2, pairs_per_shape=3), SyntheticShapes(count=2, noise=0)
    noisy.prepare(local_ranks=1)
    first, cached, other = (noisy.sample(index, SampleRng(seed)) for index, seed in [(1, 0), (3, 0), (1, 1)])
    assert len(noisy) == 6
    assert all(np.array_equal(a, b) for a, b in zip(first, cached, strict=True))
    assert not np.allclose(first[2], other[2])
    noise = np.stack(first[:2]) - np.stack(clean.sample(1, SampleRng(0))[:2])
    assert noise.std() == pytest.approx(0.01, rel=0.05)
    assert abs(np.corrcoef(noise.reshape(2, -1))[0, 1]) < 0.1


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", MESHES)
def test_meshes_are_sampled_by_area(tmp_path, name, saved):
    pytest.importorskip("trimesh")
    (tmp_path / name).write_text(MESHES[name], SAVED[saved][0], newline=SAVED[saved][1])
    points = read_points(tmp_path / name, 4000)
    assert set(points[:, 2].round(6)) == {0, 1}
    assert points.mean(axis=0) == pytest.approx([1.25, 0.5, 0.75], abs=0.05)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLOUDS)
def test_clouds_are_read_as_they_are(tmp_path, name, saved):
    pytest.importorskip("trimesh")
    (tmp_path / name).write_text(CLOUDS[name], SAVED[saved][0], newline=SAVED[saved][1])
    assert read_points(tmp_path / name, 100).tolist() == np.loadtxt(CORNERS.splitlines()).tolist()


@pytest.mark.parametrize(
    ("array", "cause"),
    [(np.array([{}, {}]), "Python objects"), (np.ones((9, 2)), r"\[9, 2\]"), (np.eye(3, 50), "should be a row")],
)
def test_arrays_that_hold_no_points_are_refused_unopened(tmp_path, array, cause):
    np.save(file := tmp_path / "a.npy", array)
    with pytest.raises(UserError, match=rf"a\.npy cannot be read.*{cause}"), reading(file):
        read_points(file, 100)


def test_a_folder_gives_the_shapes_that_its_patterns_choose(tmp_path):
    for name in ("a/one.xyz", "a/two.XYZ", "b/three.xyz", "a/._one.xyz", "__MACOSX/one.xyz", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(CORNERS)
    assert len(ShapeFolder(root=tmp_path)) == 3
    chosen = ShapeFolder(root=tmp_path, match=["a/*"], exclude=["*two*"], points=20)
    assert chosen.names == [str(tmp_path / "a/one.xyz")]
    assert chosen.sample(0, SampleRng(0))[0].shape == (20, 3)
    assert chosen.fingerprint() != ShapeFolder(root=tmp_path, match=["b/*"]).fingerprint()
    with pytest.raises(UserError, match=r"'exclude': 'c/\*' fits no shape"):
        ShapeFolder(root=tmp_path, exclude=["c/*"])


def write_h5(root, clouds):
    h5py = pytest.importorskip("h5py")
    for name, offset in [("ply_data_train0.h5", 0), ("ply_data_test0.h5", 100)]:
        with h5py.File(root / name, "w") as file:
            file["data"], file["label"] = clouds + offset, np.arange(40)[:, None]


def write_npy(root, clouds):
    (root / "modelnet_ts_train.pickle").write_text("never opened")
    for split, offset in [("train", 0), ("val", 100), ("test", 100)]:
        (root / split).mkdir()
        for label, cloud in enumerate(clouds):
            np.save(root / split / f"shape_{label + 7}_label_{label}.npy", np.stack([cloud, cloud + 0.01]) + offset)


@pytest.mark.parametrize("write", [write_h5, write_npy])
def test_modelnet_is_split_by_shapes_and_by_categories(tmp_path, write):
    write(tmp_path, np.arange(40.0)[:, None, None] + np.random.default_rng(0).random((40, 64, 3)) / 2)
    (tmp_path / "shape_names.txt").write_text("\n".join(CATEGORIES) + "\n\n", "utf-8-sig", newline="\r\n")

    def found(**params):
        shapes = ModelNet40(root=tmp_path, **params)
        return sorted(int(shapes.shape(number).min()) for number in range(len(shapes)))

    halves = [[k for k in half if CATEGORIES[k] not in SYMMETRIC] for half in (range(20), range(20, 40))]
    assert found() == halves[0]
    assert found(split="val") == [100 + label for label in halves[0]]
    assert found(split="test") == [100 + label for label in halves[1]]
    assert found(categories="all") == list(range(40))
    if write is write_h5:
        assert found(categories="all", split="val") == list(range(100, 140, 2))
        assert found(categories="all", split="test") == list(range(101, 140, 2))
    assert found(categories=["airplane", "xbox"]) == [0, 39]
    assert (shared_share(ModelNet40(root=tmp_path, noise=0).sample(0, SampleRng(0))) > 0) == (write is write_h5)
    with pytest.raises(UserError, match="Did you mean 'chair'"):
        found(categories=["chairs"])


def test_modelnet_is_read_from_its_original_meshes(tmp_path):
    pytest.importorskip("trimesh")
    with pytest.raises(UserError, match="holds no shapes of the split 'train'"):
        ModelNet40(root=tmp_path)
    for name in ("bed/train", "bed/test", "cup/train", "sofa/train", "sofa/test"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.off").write_text(MESHES["glued.off"])
    for split, folder in [("train", "bed/train"), ("val", "bed/test"), ("test", "sofa/test")]:
        shapes = ModelNet40(root=tmp_path, split=split)
        assert shapes.names == [str(tmp_path / folder / "a.off")]
        assert shapes.sample(0, SampleRng(0))[0].shape == (768, 3)

"""A file that is replaced by another of its name changes its set's fingerprint."""

import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

from dstrain.data.clouds.sources import ModelNet40, ShapeFolder
from dstrain.data.images.folder import ImageFolder
from dstrain.data.images.list_file import ImageList
from dstrain.data.images.pack import pack
from dstrain.data.images.packed import Packed
from dstrain.data.images.tar import WebDataset
from dstrain.errors import UserError


def write(root, number, level, side=8):
    (root / "a").mkdir(parents=True, exist_ok=True)
    Image.new("L", (side, side), level).save(root / f"a/{number:02}.bmp")


@pytest.fixture
def root(tmp_path):
    for number in range(11):
        write(tmp_path / "images", number, number)
    return tmp_path / "images"


def as_folder(root):
    return ImageFolder(root=root)


def as_list(root):
    (root / "list.txt").write_text("".join(f"{file} a\n" for file in sorted(root.glob("a/*.bmp"))))
    return ImageList(file=root / "list.txt")


def as_tar(root):
    (root / "label").write_text("a")
    with tarfile.open(root / "0.tar", "w") as archive:
        for file in sorted(root.glob("a/*.bmp")):
            archive.add(file, file.name)
            archive.add(root / "label", f"{file.stem}.cls")
    return WebDataset(root=root)


@pytest.mark.parametrize("source", [as_folder, as_list, as_tar])
def test_any_image_of_the_same_size_is_noticed_and_a_copy_is_not(root, tmp_path, source):
    seen = [source(root).contents]
    assert as_folder(shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copyfile)).contents == seen[0]
    for number in range(11):
        write(root, number, 200)
        seen.append(source(root).fingerprint()["contents"])
    assert len(set(seen)) == 12


def test_in_a_large_set_every_size_counts_and_few_files_are_read(root, monkeypatch):
    monkeypatch.setattr("dstrain.data.contents.FILES_READ", 3)
    monkeypatch.setattr("dstrain.data.contents.BYTES_READ", 60)
    monkeypatch.setattr("dstrain.data.listing._NAMES_AT_ONCE", 4)
    seen = [as_folder(root).contents]
    write(root, 1, 200)
    assert as_folder(root).contents == seen[0]
    for number, side in [(4, 8), *((number, 12) for number in range(11))]:
        write(root, number, 200, side)
        seen.append(as_folder(root).contents)
    assert len(set(seen)) == 13


def test_a_large_pack_is_stale_whichever_image_was_replaced(root, tmp_path, monkeypatch):
    monkeypatch.setattr("dstrain.data.images.packed.FILES_STAMPED", 2)
    pack(as_folder(root), tmp_path / "pack", workers=0)
    assert len(Packed(root=tmp_path / "pack")) == 11
    write(root, 1, 200, side=12)
    with pytest.raises(UserError, match="is stale"):
        Packed(root=tmp_path / "pack")


def test_a_replaced_cloud_is_noticed(tmp_path):
    seen = []
    for seed in (0, 1):
        np.save(tmp_path / "shape.npy", np.random.default_rng(seed).random((9, 3)))
        seen.append(ShapeFolder(root=tmp_path).fingerprint())
    assert seen[0] != seen[1]


def test_modelnet_files_need_a_split_in_their_name_or_folder(tmp_path):
    h5py = pytest.importorskip("h5py")

    def write_shapes(name, count):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with h5py.File(tmp_path / name, "w") as file:
            file["data"], file["label"] = np.random.default_rng(count).random((count, 9, 3)), np.zeros(count, int)

    def count(split):
        return len(ModelNet40(root=tmp_path, split=split, categories="all"))

    write_shapes("shapes.h5", 5)
    write_shapes("train_and_test.h5", 1)
    assert count("train") == 6
    for split in ("val", "test"):
        with pytest.raises(UserError, match="would be the training shapes"):
            count(split)
    write_shapes("train/0.h5", 7)
    write_shapes("Test/0.h5", 4)
    assert [count(split) for split in ("train", "val", "test")] == [7, 2, 2]

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.images import EVERYTHING, backdate, evaluate, picture, same_samples
from support.launch import ROOT

from dstrain.data.images.folder import ImageFolder
from dstrain.data.images.pack import pack
from dstrain.data.images.packed import Packed
from dstrain.data.images.small import Digits
from dstrain.errors import RunError, UserError


@pytest.fixture
def out(folder, tmp_path):
    backdate(folder)
    pack(ImageFolder(root=folder), tmp_path / "pack", workers=0)
    return tmp_path / "pack"


def test_a_pack_gives_the_same_pixels(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("dstrain.data.images.pack.SHARD_BYTES", 10_000)
    source, reports = ImageFolder(root=folder, size=16, augment=EVERYTHING), []
    assert pack(source, tmp_path / "pack", workers=2, progress=lambda *report: reports.append(report)) == []
    packed = Packed(root=tmp_path / "pack", size=16, augment=EVERYTHING)
    assert same_samples(packed, source) and packed.fingerprint() == source.fingerprint()
    assert len(list(tmp_path.glob("pack/*.bin"))) == 6 and reports == [(done, 12) for done in range(1, 13)]


def test_small_grey_images_keep_their_own_settings(tmp_path):
    pack(Digits(split="val"), tmp_path / "pack", workers=0)
    assert same_samples(Packed(root=tmp_path / "pack"), Digits(split="val"))


def test_max_side_shrinks_and_never_enlarges(folder, out):
    pack(ImageFolder(root=folder), out, max_side=40, workers=0)
    packed = Packed(root=out)
    np.testing.assert_allclose(packed.decode(0), picture(0, 30, 45).resize((40, 27), Image.BICUBIC), atol=1)
    np.testing.assert_array_equal(packed.decode(7), picture(7, 37, 38))
    assert packed.fingerprint()["max_side"] == 40


def test_an_unreadable_image_keeps_its_position(folder, out):
    (folder / "bee" / "04.png").write_bytes(b"")
    assert pack(ImageFolder(root=folder), out, workers=0) == [f"{folder}/bee/04.png: empty file"]
    assert same_samples(Packed(root=out, size=8), ImageFolder(root=folder, size=8))
    assert evaluate(Packed(root=out, size=8))[0].unreadable == [f"bee/04.png in {out}: empty file (when it was packed)"]


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: picture(99).save(folder / "ant" / "00.png"),
        lambda folder: picture(99).save(folder / "ant" / "new.png"),
        lambda folder: (folder / "ant" / "00.png").unlink(),
        lambda folder: (folder / "cow").rename(folder / "ox"),
    ],
)
def test_a_stale_pack_is_refused(folder, out, change):
    change(folder)
    with pytest.raises(UserError, match="is stale"):
        Packed(root=out)
    assert len(Packed(root=out, check_source=False)) == 12


def test_a_pack_outlives_stray_files_and_its_source(folder, out):
    (folder / "ant" / ".DS_Store").touch()
    assert len(Packed(root=out)) == 12
    shutil.rmtree(folder)
    assert Packed(root=out)[11][1] == 2


@pytest.mark.parametrize("name", ["pack.json", "index.safetensors", "pixels-00000.bin"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-3])])
def test_a_half_copied_pack_is_refused(out, name, damage):
    damage(out / name)
    with pytest.raises(UserError, match=name):
        Packed(root=out)


def test_a_failed_write_leaves_the_old_pack(folder, out):
    def disk_fills(done, total):
        if done == 5:
            raise OSError(28, "No space left on device")

    with pytest.raises(RunError, match="No space left"):
        pack(ImageFolder(root=folder), out, max_side=8, workers=0, progress=disk_fills)
    assert Packed(root=out).decode(0).shape == (30, 45, 3)
    assert not list(out.parent.glob(".*"))


def test_other_folders_are_never_overwritten(folder, out):
    (out / "notes.txt").write_text("mine")
    for target in (folder, out, out / "notes.txt"):
        with pytest.raises(UserError, match="left alone"):
            pack(ImageFolder(root=folder), target, workers=0)
    assert (out / "notes.txt").read_text() == "mine" and len(ImageFolder(root=folder)) == 12


def test_a_newer_version_is_refused(out):
    (out / "pack.json").write_text(json.dumps({"format": "dstrain-pack", "version": 2}))
    with pytest.raises(UserError, match="has version 2"):
        Packed(root=out)


def test_version_1_still_opens():
    packed = Packed(root=ROOT / "tests/fixtures/pack_v1")
    assert (packed.classes, packed.labels.tolist()) == (["cat", "dog"], [0, 0, 1])
    np.testing.assert_array_equal(packed.decode(0), np.arange(36).reshape(3, 4, 3))
    np.testing.assert_array_equal(packed.decode(2), np.arange(100, 130).reshape(5, 2, 3))
    with pytest.raises(UserError, match="empty file"):
        packed.decode(1)

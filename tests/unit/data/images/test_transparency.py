"""Drawings on a transparent ground stay visible, in files, packs and masks."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from dstrain.data.images.decode import read_image
from dstrain.data.images.folder import ImageFolder
from dstrain.data.images.masks import read_mask
from dstrain.data.images.pack import pack
from dstrain.data.images.packed import Packed
from dstrain.errors import UserError

STROKE = np.zeros((12, 16), bool)
STROKE[4:8, 2:14] = True


def drawing(ink, hidden=None, opacity=255):
    """`hidden` is the colour that is stored where nothing is drawn."""
    return Image.fromarray(np.where(STROKE[..., None], (*ink, opacity), (*(hidden or ink), 0)).astype(np.uint8))


def on(ground, image):
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, ground), image.convert("RGBA")))[..., :3]


@pytest.mark.parametrize("name", ["RGBA.png", "LA.png", "P.png", "RGBA.gif", "RGBA.webp", "RGBA.tif", "LA.tif"])
@pytest.mark.parametrize(("ink", "ground"), [((0, 0, 0), "white"), ((255, 255, 255), "black")])
def test_ink_is_seen_against_its_ground(tmp_path, name, ink, ground):
    mode = name.partition(".")[0]
    (drawing(ink).quantize() if mode == "P" else drawing(ink).convert(mode)).save(tmp_path / name, lossless=True)
    np.testing.assert_allclose(read_image(str(tmp_path / name)), on(ground, drawing(ink)), atol=1)


@pytest.mark.parametrize(("mode", "key"), [("RGB", (0, 0, 0)), ("L", 0)])
def test_a_colour_that_a_png_names_as_transparent_is_ground(tmp_path, mode, key):
    drawing((9, 9, 9), (0, 0, 0)).convert(mode).save(file := tmp_path / "a.png", transparency=key)
    assert (read_image(str(file)) == np.where(STROKE, 9, 255)[..., None]).all()


def test_partly_transparent_pixels_are_blended_as_pillow_does(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 7, 4), dtype=np.uint8))
    image.save(file := tmp_path / "a.png")
    np.testing.assert_allclose(read_image(str(file)), on("white", image), atol=1)


def test_an_unused_alpha_channel_hides_nothing_and_an_empty_canvas_is_white(tmp_path):
    (image := drawing((200, 0, 0), (0, 0, 90), opacity=0)).save(file := tmp_path / "a.png")
    assert (read_image(str(file)) == np.asarray(image)[..., :3]).all()
    Image.new("RGBA", (4, 4)).save(file)
    assert (read_image(str(file)) == 255).all()


@pytest.mark.parametrize(
    ("mask", "hole"),
    [
        (drawing((0, 0, 0)), "black"),
        (drawing((255, 255, 255)), "white"),
        (drawing((255, 0, 0), (0, 0, 0), opacity=100), "white"),
        (Image.fromarray(STROKE * np.uint8(100)), "white"),
    ],
)
def test_a_mask_is_what_was_drawn(tmp_path, mask, hole):
    mask.save(file := tmp_path / "mask.png")
    assert (read_mask(file, hole) == STROKE).all()


def test_a_mask_of_three_tones_is_refused(tmp_path):
    (mask := drawing((0, 0, 0))).putpixel((0, 0), (255, 255, 255, 255))
    mask.save(file := tmp_path / "mask.png")
    with pytest.raises(UserError, match="white, black and transparent"):
        read_mask(file, "white")


def as_packed_earlier(root):
    manifest = json.loads((root / "pack.json").read_text())
    del manifest["transparency"], manifest["contents"]
    (root / "pack.json").write_text(json.dumps(manifest))


def test_a_pack_keeps_drawings_and_an_earlier_one_that_lost_them_is_refused(tmp_path):
    (source := tmp_path / "images/bar").mkdir(parents=True)
    drawing((0, 0, 0)).save(source / "0.png")
    pack(ImageFolder(root=source.parent), out := tmp_path / "pack", workers=0)
    assert (Packed(root=out).decode(0) == on("white", drawing((0, 0, 0)))).all()
    as_packed_earlier(out)
    (out / "pixels-00000.bin").write_bytes(bytes(STROKE.size * 3))
    with pytest.raises(UserError, match=r"0\.png has transparent parts"):
        Packed(root=out)
    shutil.rmtree(source.parent)
    with pytest.raises(UserError, match="plain black"):
        Packed(root=out)
    assert len(Packed(root=out, check_source=False)) == 1


def test_an_earlier_pack_of_opaque_images_opens(folder, tmp_path):
    pack(ImageFolder(root=folder), tmp_path / "pack", workers=0)
    as_packed_earlier(tmp_path / "pack")
    assert (Packed(root=tmp_path / "pack").decode(3) == ImageFolder(root=folder).decode(3)).all()

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.images import picture

from dstrain.data.images.decode import read_image
from dstrain.errors import UserError


def by_pillow(file):
    image = ImageOps.exif_transpose(Image.open(file))
    if image.mode.startswith("I"):
        return np.repeat(np.asarray(image)[..., None] / 257, 3, axis=2)
    image = image.convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image), float)[..., :3]


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        *[("png", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")],
        *[("jpg", mode) for mode in ("L", "RGB", "CMYK")],
        *[("webp", "RGB"), ("gif", "P"), ("bmp", "RGB"), ("tif", "RGBA"), ("ppm", "RGB")],
    ],
)
def test_formats_and_modes(tmp_path, suffix, mode):
    picture(0).convert(mode).save(file := tmp_path / f"image.{suffix}")
    np.testing.assert_allclose(read_image(str(file)), by_pillow(file), atol=1)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bit_grey_is_scaled(tmp_path, suffix):
    grey = np.asarray(picture(0).convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(file := tmp_path / f"image.{suffix}")
    assert (read_image(str(file)) == grey[..., None]).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_photographs_are_turned_upright(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture(0).save(file := tmp_path / "image.jpg", exif=exif)
    np.testing.assert_allclose(read_image(str(file)), by_pillow(file), atol=1)


def test_an_animation_gives_its_first_frame(tmp_path):
    picture(0).save(file := tmp_path / "image.gif", save_all=True, append_images=[picture(1)])
    np.testing.assert_allclose(read_image(str(file)), by_pillow(file))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp"])
@pytest.mark.parametrize("share", [0, 0.1, 0.6, 0.95])
def test_a_truncated_file_raises(tmp_path, suffix, share):
    picture(0, 200, 200).save(file := tmp_path / f"image.{suffix}")
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises((UserError, RuntimeError, OSError)):
        read_image(str(file))


def test_too_many_pixels_are_refused_before_decoding(tmp_path):
    picture(0).save(file := tmp_path / "image.png")
    data = bytearray(file.read_bytes())
    data[16:24] = struct.pack(">II", 30_000, 30_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    file.write_bytes(data)
    with pytest.raises(UserError, match="30000×30000 pixels; the limit"):
        read_image(str(file))


def test_awkward_images(shared_data):
    files = [file for file in (shared_data / "awkward-images").rglob("*") if file.suffix in (".jpg", ".png")]
    assert len(files) > 200
    for file in files:
        np.testing.assert_allclose(read_image(str(file)), by_pillow(file), atol=1, err_msg=file.name)

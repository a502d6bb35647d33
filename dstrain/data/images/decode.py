"""Decodes image files to upright RGB pixels."""

import io
import os

import numpy as np
import torch
from torchcodec.decoders import decode_image, get_image_metadata

from dstrain.errors import UserError

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".gif",
    ".avif",
    ".bmp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
MAX_PIXELS = 2**27
MAX_FILE_BYTES = 2**29
# Ink that differs from white by less than this, of 255, counts as invisible on it.
FAINT = 32

# BMP, TIFF in both byte orders, and Netpbm, which torchcodec does not read.
PILLOW_SIGNATURES = (b"BM", b"II*\0", b"MM\0*", b"P2", b"P3", b"P5", b"P6")


def read_image(file: str) -> np.ndarray:
    """Returns the image in `file` as uint8, of shape (height, width, 3)."""
    return flatten_alpha(read_with_alpha(file))


def read_with_alpha(file: str, offset: int = 0, length: int | None = None) -> np.ndarray:
    """Decodes `file`, or `length` bytes of it from `offset` on. An image with transparency keeps its alpha channel."""
    with open(file, "rb", buffering=0) as stream:
        length = os.fstat(stream.fileno()).st_size if length is None else length
        if not 0 < length <= MAX_FILE_BYTES:
            raise UserError(
                f"the file has {length:,} bytes; the limit is {MAX_FILE_BYTES:,}" if length else "empty file"
            )
        data = bytearray(length)
        if os.preadv(stream.fileno(), [data], offset) < length:
            raise UserError("the file ends too early")
    if data.startswith(PILLOW_SIGNATURES):
        return _decode_with_pillow(data)
    metadata = get_image_metadata(data)  # type: ignore[arg-type]
    _check_pixels(metadata.width, metadata.height, metadata.num_frames)
    # A JPEG's fourth channel is black ink, and a PNG may name one colour as transparent in a chunk before its pixels.
    has_alpha = metadata.format != "jpeg" and metadata.num_channels in (2, 4)
    has_alpha |= metadata.format == "png" and data.find(b"tRNS", 0, data.find(b"IDAT")) >= 0
    image = decode_image(torch.frombuffer(data, dtype=torch.uint8), mode="RGB_ALPHA" if has_alpha else "RGB").numpy()
    return (image[0] if image.ndim == 4 else image).transpose(1, 2, 0)


def flatten_alpha(image: np.ndarray) -> np.ndarray:
    """Composites an RGBA image onto white, or onto black if it is so light that white would hide it."""
    if image.shape[2] == 3:
        return image
    colours, alpha = image[..., :3], image[..., 3:]
    # Some programs write a fourth channel that they leave at zero.
    if alpha.min() == 255 or (not alpha.any() and (colours != colours[0, 0]).any()):
        return colours

    def scaled(values: np.ndarray) -> np.ndarray:
        return ((values * alpha.astype(np.uint16) + 127) // 255).astype(np.uint8)

    darkening = scaled(255 - colours)
    if darkening.max() < FAINT and (on_black := scaled(colours)).max() > darkening.max():
        return on_black
    return 255 - darkening


def _check_pixels(width: int, height: int, frames: int = 1) -> None:
    if width * height * frames > MAX_PIXELS:
        animation = f" in each of {frames} frames" if frames > 1 else ""
        raise UserError(f"the image has {width}×{height} pixels{animation}; the limit is {MAX_PIXELS:,} in all")


def _decode_with_pillow(data: bytearray) -> np.ndarray:
    from PIL import Image, ImageOps

    opened = Image.open(io.BytesIO(data), formats=("BMP", "TIFF", "PPM"))
    _check_pixels(*opened.size)
    image = ImageOps.exif_transpose(opened)
    if image.mode == "F" or (image.mode == "I" and opened.format != "PPM"):
        raise UserError("its 32-bit samples have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    return np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))

"""Operations on uint8 batches of shape (n, c, h, w), with a strength for each image, on any device.

Sums over an image are taken in integers, so that its result does not depend on the others in its batch.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# (images, strengths of shape (n, 1, 1, 1), fill colour of shape (c, 1, 1)) -> images
Op = Callable[[Tensor, Tensor, Tensor], Tensor]


def _to_uint8(values: Tensor) -> Tensor:
    # By way of int32, for which the CPU has a vector instruction.
    return values.add_(0.5).clamp_(0, 255).to(torch.int32).to(torch.uint8)


def _blend(images: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    """`other` at factor 0, `images` at factor 1."""
    return _to_uint8(images.float().mul_(factor).add_(other * (1 - factor)))


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images.float()
    red, green, blue = images.float().split(1, dim=1)
    return (red * 0.299).add_(green * 0.587).add_(blue * 0.114)


def flip(images: Tensor, _: Tensor, fill: Tensor) -> Tensor:
    return images.flip(3)


def invert(images: Tensor, _: Tensor, fill: Tensor) -> Tensor:
    return ~images


def auto_contrast(images: Tensor, _: Tensor, fill: Tensor) -> Tensor:
    from torchvision.transforms.v2.functional import autocontrast

    return autocontrast(images.contiguous())


def equalize(images: Tensor, _: Tensor, fill: Tensor) -> Tensor:
    from torchvision.transforms.v2.functional import equalize

    return equalize(images.contiguous())


def posterize(images: Tensor, bits: Tensor, fill: Tensor) -> Tensor:
    return images & (256 - (256 >> bits.int())).to(torch.uint8)


def solarize(images: Tensor, threshold: Tensor, fill: Tensor) -> Tensor:
    inverted = images > (threshold - 1).clamp(min=0).to(torch.uint8)
    inverted |= threshold <= 0
    return images ^ (inverted.view(torch.uint8) * 255)


def solarize_add(images: Tensor, amount: Tensor, fill: Tensor) -> Tensor:
    return images + (~images >> 7) * amount.to(torch.uint8)


def brightness(images: Tensor, factor: Tensor, fill: Tensor) -> Tensor:
    return _to_uint8(images.float().mul_(factor))


def contrast(images: Tensor, factor: Tensor, fill: Tensor) -> Tensor:
    total = _grey(images).round_().int().sum((1, 2, 3), keepdim=True)
    return _blend(images, total / (images.shape[2] * images.shape[3]), factor)


def saturation(images: Tensor, factor: Tensor, fill: Tensor) -> Tensor:
    images = images.contiguous()
    return _blend(images, _grey(images), factor)


def sharpness(images: Tensor, factor: Tensor, fill: Tensor) -> Tensor:
    """Blends with a 3×3 blur that weighs the centre 5 and its neighbours 1. The border stays."""
    pixels = images.short()
    rows = pixels[:, :, :-2] + pixels[:, :, 1:-1] + pixels[:, :, 2:]
    total = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * pixels[:, :, 1:-1, 1:-1]
    result = images.clone()
    result[:, :, 1:-1, 1:-1] = _blend(images[:, :, 1:-1, 1:-1], total.float().div_(13), factor)
    return result


def _centred_axes(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's and each row's distance from the centre, shaped to broadcast to (n, 1, h, w)."""
    height, width = images.shape[2:]
    x = torch.arange(width, device=images.device) - (width - 1) / 2
    y = torch.arange(height, device=images.device) - (height - 1) / 2
    return x, y[:, None]


def _warp(images: Tensor, x: Tensor, y: Tensor, fill: Tensor) -> Tensor:
    """Takes each pixel from the point (x, y), measured from the centre."""
    height, width = images.shape[2:]
    grid = torch.stack(torch.broadcast_tensors(x * (2 / width), y * (2 / height)), dim=-1)[:, 0]
    # Outside the image grid_sample gives 0, which becomes the fill colour.
    shifted = images.contiguous().float().sub_(fill)
    return _to_uint8(F.grid_sample(shifted, grid, align_corners=False).add_(fill))


def rotate(images: Tensor, degrees: Tensor, fill: Tensor) -> Tensor:
    x, y = _centred_axes(images)
    angle = degrees.double().deg2rad()  # in float32 the last bit could depend on the place in the batch
    cos, sin = angle.cos().float(), angle.sin().float()
    return _warp(images, cos * x - sin * y, sin * x + cos * y, fill)


def shear_x(images: Tensor, slope: Tensor, fill: Tensor) -> Tensor:
    x, y = _centred_axes(images)
    return _warp(images, x + slope * (y + images.shape[2] / 2), y, fill)


def shear_y(images: Tensor, slope: Tensor, fill: Tensor) -> Tensor:
    x, y = _centred_axes(images)
    return _warp(images, x, y + slope * (x + images.shape[3] / 2), fill)


def translate_y(images: Tensor, share: Tensor, fill: Tensor) -> Tensor:
    """Moves by whole pixels, which loses no sharpness."""
    count, channels, height, width = images.shape
    source = torch.arange(height, device=images.device) + (share.view(count, 1) * height).round().long()
    source = source.where((source >= 0) & (source < height), height)
    blank = fill.to(torch.uint8).expand(count, channels, 1, width)
    rows = torch.cat([images.permute(0, 2, 3, 1), blank.permute(0, 2, 3, 1)], dim=1).flatten(0, 1)
    source += torch.arange(count, device=images.device)[:, None] * (height + 1)
    return rows.index_select(0, source.flatten()).view(count, height, width, channels).permute(0, 3, 1, 2)


def translate_x(images: Tensor, share: Tensor, fill: Tensor) -> Tensor:
    return translate_y(images.transpose(2, 3), share, fill).transpose(2, 3)


OPS: dict[str, Op] = {
    op.__name__: op
    for op in (
        *(flip, invert, auto_contrast, equalize, posterize, solarize, solarize_add),
        *(brightness, contrast, saturation, sharpness, rotate, shear_x, shear_y, translate_x, translate_y),
    )
}

"""Operations on uint8 batches of shape (n, c, h, w), with a strength for each image, on any device.

torchvision's take one strength for a whole batch. These follow Pillow's definitions, as RandAugment does. Sums over
an image are of whole numbers, so that its result does not depend on the others in its batch.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# (images, strengths of shape (n, 1, 1, 1), fill colour of shape (c, 1, 1)) -> images
Op = Callable[[Tensor, Tensor, Tensor], Tensor]


def interleave(images: Tensor, target: Tensor) -> None:
    """Copy (n, c, h, w) to (n, h, w, c). Grey fills every channel."""
    if images.shape[1] == target.shape[3] and images.is_contiguous(memory_format=torch.channels_last):
        target.copy_(images.permute(0, 2, 3, 1))
    else:  # several times faster on the CPU than one transposing copy
        for channel in range(target.shape[3]):
            target[..., channel].copy_(images[:, channel % images.shape[1]])


def _to_uint8(values: Tensor) -> Tensor:
    # By way of int32, for which the CPU has a vector instruction.
    return values.add_(0.5).clamp_(0, 255).to(torch.int32).to(torch.uint8)


def _blend(images: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    """Interpolates from `other` at factor 0 to `images` at factor 1. Float images are overwritten."""
    rest = other * (1 - factor)
    return _to_uint8(images.float().mul_(factor).add_(rest))


def _along_rows(per_channel: Tensor, width: int) -> Tensor:
    """Repeats (n, c, 1, 1) to a channels_last row, since the CPU does not vectorise a broadcast over three channels."""
    return per_channel.expand(-1, -1, 1, width).contiguous(memory_format=torch.channels_last)


def _over_pixels(reduce: Callable[[Tensor, int], Tensor], images: Tensor) -> Tensor:
    """Reduces to (n, c, 1, 1), down the columns first, which the CPU vectorises."""
    count, channels, _, width = images.shape
    columns = reduce(images.permute(0, 2, 3, 1).flatten(2), 1)
    return reduce(columns.view(count, width, channels), 1).view(count, channels, 1, 1)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return (red * 0.299).add_(green * 0.587).add_(blue * 0.114)


def flip(images: Tensor, _: Tensor, fill: Tensor) -> Tensor:
    return images.flip(3)


def invert(images: Tensor, _: Tensor, fill: Tensor) -> Tensor:
    return ~images


def auto_contrast(images: Tensor, _: Tensor, fill: Tensor) -> Tensor:
    """Stretches each channel that is not flat to the whole range."""
    low, high = (_over_pixels(reduce, images).float() for reduce in (torch.amin, torch.amax))
    shift, scale = low.where(high > low, 0), (255 / (high - low)).where(high > low, 1)
    width = images.shape[3]
    return _to_uint8(images.float().sub_(_along_rows(shift, width)).mul_(_along_rows(scale, width)))


def equalize(images: Tensor, _: Tensor, fill: Tensor) -> Tensor:
    """Flattens each channel's histogram."""
    count, channels, height, width = images.shape
    bins = torch.arange(count * channels * 256, dtype=torch.int32, device=images.device).view(count, channels, 1, 256)
    pixels = images.int().add_(_along_rows(bins[..., :1], width)).permute(0, 2, 3, 1).flatten()
    if pixels.is_cpu:
        histogram = pixels.bincount(minlength=bins.numel())
    else:  # where bincount would wait for the GPU
        histogram = bins.new_zeros(bins.numel()).index_add_(0, pixels, torch.ones_like(pixels))
    histogram = histogram.view_as(bins)
    up_to = histogram.cumsum(3)
    step = up_to.where(up_to < height * width, 0).amax(3, keepdim=True) // 255  # leaves out the brightest value
    table = ((up_to - histogram + step // 2) // step.clamp(min=1)).clamp_(max=255).where(step > 0, bins % 256)
    equalized = table.to(torch.uint8).flatten().index_select(0, pixels)
    return equalized.view(count, height, width, channels).permute(0, 3, 1, 2)


def posterize(images: Tensor, bits: Tensor, fill: Tensor) -> Tensor:
    return images & (256 - (256 >> bits.int())).to(torch.uint8)


def solarize(images: Tensor, threshold: Tensor, fill: Tensor) -> Tensor:
    # The shift gives all ones from the threshold up, and all zeros below it.
    return images ^ ((threshold.short() - 1 - images.short()) >> 15).to(torch.uint8)


def solarize_add(images: Tensor, amount: Tensor, fill: Tensor) -> Tensor:
    return images + (~images >> 7) * amount.to(torch.uint8)


def brightness(images: Tensor, factor: Tensor, fill: Tensor) -> Tensor:
    return _to_uint8(images.float().mul_(factor))


def contrast(images: Tensor, factor: Tensor, fill: Tensor) -> Tensor:
    values = images.float()
    sums = _over_pixels(lambda part, dim: part.sum(dim).double(), values)
    return _blend(values, _grey(sums.float() / (images.shape[2] * images.shape[3])), factor)


def saturation(images: Tensor, factor: Tensor, fill: Tensor) -> Tensor:
    planes = images.to(torch.float32, memory_format=torch.contiguous_format)
    return _blend(planes, _grey(planes), factor)


def sharpness(images: Tensor, factor: Tensor, fill: Tensor) -> Tensor:
    """Blends with a 3×3 blur that weighs the centre 5 and its neighbours 1. The border stays."""
    pixels = images.short()
    rows = (pixels[:, :, :-2] + pixels[:, :, 1:-1]).add_(pixels[:, :, 2:])
    # 13 times the blur's difference from the image.
    change = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:]).sub_(pixels[:, :, 1:-1, 1:-1], alpha=9)
    values = images.float()
    values[:, :, 1:-1, 1:-1].add_(change.float().mul_((1 - factor) / 13))
    return _to_uint8(values)


def rotate(images: Tensor, degrees: Tensor, fill: Tensor) -> Tensor:
    count, _, height, width = images.shape
    angle = degrees.double().deg2rad()  # in float32 the last bit could depend on the place in the batch
    cos, sin = angle.cos().float(), angle.sin().float()
    x = torch.arange(width, device=images.device)[:, None] - (width - 1) / 2
    y = torch.arange(height, device=images.device)[:, None] - (height - 1) / 2
    # How far a step along x, and along y, moves the source point, in grid_sample's range of ±1.
    per_x = torch.cat([cos * (2 / width), sin * (2 / height)], dim=3)
    per_y = torch.cat([sin * (-2 / width), cos * (2 / height)], dim=3).expand(-1, -1, width, -1)
    grid = (per_y.flatten(2) * y).add_((per_x * x).flatten(2)).view(count, height, width, 2)
    # Outside the image grid_sample gives 0, which becomes the fill colour.
    shifted = images.float().sub_(_along_rows(fill[None], width))
    return _to_uint8(F.grid_sample(shifted, grid, align_corners=False).add_(fill))


def _shifted_rows(images: Tensor, shifts: Tensor, length: int, fill: Tensor) -> Tensor:
    """Takes `length` pixels of each row, starting `shifts` (n, h) whole pixels to the right. Cheaper than a warp."""
    count, channels, height, width = images.shape
    # All rows on one line, with enough fill colour between them for any window.
    pitch = length + width
    line = _blank(fill, (count * height + 1, pitch))
    interleave(images, line[:-1].view(count, height, pitch, channels)[:, :, length:])
    starts = shifts.long().clamp_(-length, width).flatten() + length
    starts += torch.arange(count * height, device=images.device) * pitch
    windows = line.flatten().unfold(0, length * channels, channels)
    return windows.index_select(0, starts).view(count, height, length, channels).permute(0, 3, 1, 2)


def _blank(fill: Tensor, size: tuple[int, int]) -> Tensor:
    """Returns an image of shape (h, w, c) in the fill colour."""
    return _along_rows(fill[None].to(torch.uint8), size[1])[0].permute(1, 2, 0).expand(*size, -1).clone()


def shear_x(images: Tensor, slope: Tensor, fill: Tensor) -> Tensor:
    height, width = images.shape[2:]
    shifts = slope * (torch.arange(height, device=images.device)[:, None] + 0.5)
    whole = shifts.floor()
    rows = _shifted_rows(images, whole[:, 0, :, 0], width + 1, fill)
    # In 128ths of a pixel, which keeps the products within int16.
    pixels, fraction = rows.short(), ((shifts - whole) * 128).round_().short()
    change = (pixels[..., 1:] - pixels[..., :-1]).mul_(fraction).add_(64).bitwise_right_shift_(7)
    return change.add_(pixels[..., :-1]).to(torch.uint8)


def shear_y(images: Tensor, slope: Tensor, fill: Tensor) -> Tensor:
    return shear_x(images.transpose(2, 3), slope, fill).transpose(2, 3)


def translate_x(images: Tensor, share: Tensor, fill: Tensor) -> Tensor:
    """Moves by whole pixels, which loses no sharpness."""
    height, width = images.shape[2:]
    return _shifted_rows(images, (share.view(-1, 1) * width).round().expand(-1, height), width, fill)


def translate_y(images: Tensor, share: Tensor, fill: Tensor) -> Tensor:
    count, channels, height, width = images.shape
    rows = torch.cat([images.permute(0, 2, 3, 1).flatten(0, 1), _blank(fill, (1, width))])
    source = torch.arange(height, device=images.device) + (share.view(count, 1) * height).round().long()
    first = torch.arange(count, device=images.device)[:, None] * height
    source = (first + source).where((source >= 0) & (source < height), len(rows) - 1)
    return rows.index_select(0, source.flatten()).view(count, height, width, channels).permute(0, 3, 1, 2)


OPS: dict[str, Op] = {
    op.__name__: op
    for op in (
        *(flip, invert, auto_contrast, equalize, posterize, solarize, solarize_add),
        *(brightness, contrast, saturation, sharpness, rotate, shear_x, shear_y, translate_x, translate_y),
    )
}

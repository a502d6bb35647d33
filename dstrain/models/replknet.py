"""RepLKNet (Ding et al., CVPR 2022, arXiv 2203.06717), with the state-dict names of its PyTorch release."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from dstrain.ops import accelerate

# Layer-wise rate decay gives one id to this many blocks of a stage.
BLOCKS_PER_LAYER_ID = 4


class RepLKNet(nn.Module):
    """A stem, stages of large-kernel and feed-forward blocks, and a linear head. The defaults are RepLKNet-31B.

    Args:
        widths: Each stage's channels. The map is halved between stages.
        depths: Each stage's pairs of blocks.
        kernels: Each stage's large kernel size.
        small_kernel: The size of the small kernel beside it, or None.
        dw_ratio: The depth-wise convolution's channels over the stage's.
        num_classes: The number of logits. With 0 the model returns pooled features.
        in_chans: The images' channels.
        drop_path_rate: The rate of stochastic depth at the last block. It rises from 0 at the first.
        merged: Build the form that `reparameterize` gives, to evaluate or fine-tune weights of that form.
    """

    def __init__(
        self,
        *,
        widths: Sequence[int] = (128, 256, 512, 1024),
        depths: Sequence[int] = (2, 2, 18, 2),
        kernels: Sequence[int] = (31, 29, 27, 13),
        small_kernel: int | None = 5,
        dw_ratio: float = 1.0,
        num_classes: int = 1000,
        in_chans: int = 3,
        drop_path_rate: float = 0.0,
        merged: bool = False,
    ) -> None:
        super().__init__()
        _check_sizes(widths, depths, kernels, small_kernel)
        self.num_classes, self.num_features = num_classes, widths[-1]
        self.pretrained_cfg: dict[str, Any] = {
            "input_size": (in_chans, 224, 224),
            "mean": (0.485, 0.456, 0.406) if in_chans == 3 else (0.5,) * in_chans,
            "std": (0.229, 0.224, 0.225) if in_chans == 3 else (0.5,) * in_chans,
            "interpolation": "bicubic",
            "crop_pct": 0.875,
            "first_conv": "stem.0.conv",
            "classifier": "head",
        }
        first = widths[0]
        self.stem = nn.Sequential(
            ConvBN(in_chans, first, 3, stride=2, relu=True),
            ConvBN(first, first, 3, groups=first, relu=True),
            ConvBN(first, first, 1, relu=True),
            ConvBN(first, first, 3, stride=2, groups=first, relu=True),
        )
        drop_rates = torch.linspace(0, drop_path_rate, sum(depths), device="cpu").split(list(depths))
        self.stages = nn.ModuleList(
            Stage(width, int(width * dw_ratio), kernel, small_kernel, rates.tolist(), merged)
            for width, kernel, rates in zip(widths, kernels, drop_rates, strict=True)
        )
        self.transitions = nn.ModuleList(
            nn.Sequential(ConvBN(narrow, wide, 1, relu=True), ConvBN(wide, wide, 3, stride=2, groups=wide, relu=True))
            for narrow, wide in pairwise(widths)
        )
        self.norm = nn.BatchNorm2d(widths[-1])
        self.head = nn.Linear(widths[-1], num_classes) if num_classes else nn.Identity()
        accelerate(self)

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.stages[0](self.stem(x.contiguous(memory_format=torch.channels_last)))
        for index, transition in enumerate(self.transitions, start=1):
            x = self.stages[index](transition(x))
        return self.norm(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.forward_features(x).mean((2, 3)))

    def layer_ids(self) -> dict[str, int]:
        """Each parameter's depth for layer-wise rate decay, from 0 at the stem. Transitions join the block before."""
        ids = dict.fromkeys(self.stem.modules(), 0)
        layer = 0
        for index, stage in enumerate(self.stages):
            for position, block in enumerate(stage.get_submodule("blocks").children()):
                layer += position % BLOCKS_PER_LAYER_ID == 0
                ids |= dict.fromkeys(block.modules(), layer)
            if index < len(self.transitions):
                ids |= dict.fromkeys(self.transitions[index].modules(), layer)
        return {
            name: ids.get(module, layer + 1)
            for prefix, module in self.named_modules()
            for name, _ in module.named_parameters(prefix, recurse=False)
        }

    def advice_on_weights(self, unused: Sequence[str]) -> str:
        """Returns a hint for the error about a weights file whose tensors `unused` this model lacks."""
        for part, merged in [("lkb_reparam", "true"), ("lkb_origin", "false")]:
            if any(part in name for name in unused):
                return f"These weights need model.params.merged: {merged}."
        return ""

    def reparameterize(self, *, fold_batch_norms: bool = False) -> Self:
        """Switches to evaluation mode and merges each block's two kernels, in place, into the published merged form.

        `fold_batch_norms` also folds every other BatchNorm that follows a convolution into it.
        """
        self.eval()
        for module in list(self.modules()):
            if isinstance(module, LargeKernel):
                module.merge()
            elif isinstance(module, ConvBN) and fold_batch_norms:
                module.fold()
        return self.eval()


def replknet31b(
    *, num_classes: int = 1000, in_chans: int = 3, drop_path_rate: float = 0.0, merged: bool = False
) -> RepLKNet:
    return RepLKNet(num_classes=num_classes, in_chans=in_chans, drop_path_rate=drop_path_rate, merged=merged)


def replknet31l(
    *, num_classes: int = 1000, in_chans: int = 3, drop_path_rate: float = 0.0, merged: bool = False
) -> RepLKNet:
    widths = (192, 384, 768, 1536)
    return RepLKNet(
        widths=widths, num_classes=num_classes, in_chans=in_chans, drop_path_rate=drop_path_rate, merged=merged
    )


def replknetxl(
    *, num_classes: int = 1000, in_chans: int = 3, drop_path_rate: float = 0.0, merged: bool = False
) -> RepLKNet:
    model = RepLKNet(
        widths=(256, 512, 1024, 2048),
        kernels=(27, 27, 27, 13),
        small_kernel=None,
        dw_ratio=1.5,
        num_classes=num_classes,
        in_chans=in_chans,
        drop_path_rate=drop_path_rate,
        merged=merged,
    )
    model.pretrained_cfg.update(input_size=(in_chans, 320, 320), mean=(0.5,) * in_chans, std=(0.5,) * in_chans)
    return model


def _check_sizes(
    widths: Sequence[int], depths: Sequence[int], kernels: Sequence[int], small_kernel: int | None
) -> None:
    if not len(widths) == len(depths) == len(kernels) > 0:
        raise ValueError(f"widths, depths and kernels need one entry for each stage: {widths}, {depths}, {kernels}.")
    if any(size < 1 or size % 2 == 0 for size in (*kernels, small_kernel or 1)):
        raise ValueError(f"Kernel sizes must be odd and positive: kernels {kernels}, small_kernel {small_kernel}.")
    if small_kernel and small_kernel > min(kernels):
        raise ValueError(f"small_kernel {small_kernel} must fit inside each of the kernels {kernels}.")


class Stage(nn.Module):
    def __init__(
        self, width: int, dw_width: int, kernel: int, small_kernel: int | None, rates: list[float], merged: bool
    ) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        for rate in rates:
            self.blocks.append(LargeKernelBlock(width, dw_width, kernel, small_kernel, rate, merged))
            self.blocks.append(ConvFFN(width, rate))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(x)


class LargeKernelBlock(nn.Module):
    def __init__(
        self, width: int, dw_width: int, kernel: int, small_kernel: int | None, drop_rate: float, merged: bool
    ) -> None:
        super().__init__()
        self.prelkb_bn = nn.BatchNorm2d(width)
        self.pw1 = ConvBN(width, dw_width, 1, relu=True)
        self.large_kernel = LargeKernel(dw_width, kernel, small_kernel, merged)
        self.pw2 = ConvBN(dw_width, width, 1)
        self.drop_path = DropPath(drop_rate)

    def forward(self, x: Tensor) -> Tensor:
        mixed = F.relu(self.large_kernel(self.pw1(self.prelkb_bn(x))))
        return x + self.drop_path(self.pw2(mixed))


class ConvFFN(nn.Module):
    def __init__(self, width: int, drop_rate: float) -> None:
        super().__init__()
        self.preffn_bn = nn.BatchNorm2d(width)
        self.pw1 = ConvBN(width, 4 * width, 1)
        self.pw2 = ConvBN(4 * width, width, 1)
        self.drop_path = DropPath(drop_rate)

    def forward(self, x: Tensor) -> Tensor:
        # The CPU's faster GELU takes only tensors that count as contiguous.
        hidden = F.gelu(self.pw1(self.preffn_bn(x)).movedim(1, -1)).movedim(-1, 1)
        return x + self.drop_path(self.pw2(hidden))


class LargeKernel(nn.Module):
    """The sum of its children: a large and a small depth-wise branch, or the one convolution that they merge into."""

    def __init__(self, width: int, kernel: int, small_kernel: int | None, merged: bool = False) -> None:
        super().__init__()
        if merged:
            self.lkb_reparam = nn.Conv2d(width, width, kernel, padding=kernel // 2, groups=width)
            return
        self.lkb_origin = ConvBN(width, width, kernel, groups=width)
        if small_kernel:
            self.small_conv = ConvBN(width, width, small_kernel, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self.children())
        return sum(others, first)

    @torch.no_grad()
    def merge(self) -> None:
        branches = {name: branch for name, branch in self.named_children() if isinstance(branch, ConvBN)}
        if not branches:
            return
        large, *others = (branch.fold() for branch in branches.values())
        for small in others:
            margin = (large.kernel_size[0] - small.kernel_size[0]) // 2
            large.weight.add_(F.pad(small.weight, (margin,) * 4))
            large.get_parameter("bias").add_(small.get_parameter("bias"))
        for name in branches:
            delattr(self, name)
        self.lkb_reparam = large


class ConvBN(nn.Sequential):
    conv: nn.Conv2d
    bn: nn.Module

    def __init__(
        self, inputs: int, outputs: int, kernel: int, *, stride: int = 1, groups: int = 1, relu: bool = False
    ) -> None:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        super().__init__(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs)))
        if relu:
            self.relu = nn.ReLU(inplace=True)

    def fold(self) -> nn.Conv2d:
        """Moves the BatchNorm's running statistics and scale into the convolution, and returns that."""
        if isinstance(self.bn, nn.modules.batchnorm._BatchNorm):
            self.conv, self.bn = fuse_conv_bn_eval(self.conv, self.bn), nn.Identity()
        return self.conv

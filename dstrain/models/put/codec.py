"""P-VQVAE: an encoder that sees each patch alone, and a decoder that is guided by the known pixels."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from pydantic import Field
from torch import Tensor, nn

from dstrain.config.schema import Count, Natural, Section
from dstrain.errors import UserError
from dstrain.models.put.codebook import DualCodebook

BLACK = -1.0
WIDTHS = (64, 128, 256, 256)

Widths = Annotated[tuple[Annotated[Count, Field(ge=2)], ...], Field(min_length=2, max_length=7)]


class CodecSizes(Section):
    """The defaults are the published sizes."""

    widths: Widths = WIDTHS
    """The decoder's channels, from the pixels down to the patches. Each step doubles a patch's side."""
    depth: Natural = 8
    """Residual blocks in the encoder, and again in the decoder."""
    codes: Count = 512
    """The number of codes in each of the two books."""


class Reconstruction(NamedTuple):
    images: Tensor
    features: Tensor
    tokens: Tensor


def black_out(images: Tensor, known: Tensor) -> Tensor:
    return torch.where(known, images, BLACK)


class Residual(nn.Module):
    def __init__(self, narrow: nn.Module, widen: nn.Module) -> None:
        super().__init__()
        self.narrow, self.widen = narrow, widen

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(x)  # as published, the skip too carries the activated input
        return x + self.widen(F.relu(self.narrow(x)))


class Encoder(nn.Module):
    def __init__(self, patch: int, width: int, depth: int) -> None:
        super().__init__()
        self.patch = patch
        self.embed = nn.Linear(3 * patch**2, width)
        blocks = [Residual(nn.Linear(width, width // 2), nn.Linear(width // 2, width)) for _ in range(depth)]
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, images: Tensor) -> Tensor:
        patches = rearrange(images, "b c (h p) (w q) -> b (h w) (c p q)", p=self.patch, q=self.patch)
        return self.head(self.blocks(self.embed(patches)))


class Decoder(nn.Module):
    def __init__(self, widths: Sequence[int], depth: int) -> None:
        super().__init__()
        width, steps = widths[-1], list(pairwise(widths))
        self.embed = nn.Sequential(nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 3, padding=1))
        self.blocks = nn.Sequential(
            *(Residual(nn.Conv2d(width, width // 2, 3, 1, 1), nn.Conv2d(width // 2, width, 1)) for _ in range(depth))
        )
        self.ups = nn.ModuleList(nn.ConvTranspose2d(coarse, fine, 4, 2, 1) for fine, coarse in reversed(steps))
        self.ups.append(nn.Conv2d(widths[0], 3, 3, padding=1))
        self.reference = nn.ModuleList([nn.Conv2d(3, widths[0], 3, padding=1)])
        self.reference.extend(nn.Conv2d(fine, coarse, 4, 2, 1) for fine, coarse in steps)

    def forward(self, vectors: Tensor, images: Tensor, known: Tensor) -> Tensor:
        """Only the known pixels of `images` are read."""
        x, guides = black_out(images, known).contiguous(memory_format=torch.channels_last), []
        for layer in self.reference:
            # Fusion selects and is followed by a ReLU, so one activated map serves it and the next scale.
            guides.append(x := F.relu(layer(x)))
        x = self.blocks(self.embed(rearrange(vectors, "b (h w) c -> b c h w", h=x.shape[2])))
        for layer, guide in zip(self.ups, reversed(guides), strict=True):
            stride = known.shape[2] // guide.shape[2]
            x = layer(torch.where(known[:, :, ::stride, ::stride], guide, F.relu(x)))
        return x


class PatchCodec(nn.Module):
    """Encodes each patch of an image as a token, and decodes the tokens. The arguments are those of `CodecSizes`."""

    def __init__(self, widths: Widths = WIDTHS, depth: Natural = 8, codes: Count = 512) -> None:
        super().__init__()
        self.sizes = CodecSizes(widths=widths, depth=depth, codes=codes)
        self.patch, self.width = 2 ** (len(widths) - 1), widths[-1]
        self.encoder = Encoder(self.patch, self.width, depth)
        self.codebook = DualCodebook(codes, self.width)
        self.decoder = Decoder(widths, depth)
        self.pretrained_cfg: dict[str, Any] = {"input_size": (3, 256, 256), "crop_pct": 1.0}

    def forward(self, images: Tensor, intact: Tensor, known: Tensor) -> Reconstruction:
        """`images` are black where not `intact`. The decoder sees those of their pixels that are `known`."""
        features = self.encoder(images)
        tokens = self.codebook.nearest(features, self.whole_patches(intact))
        straight_through = self.codebook.codes[tokens] + (features - features.detach())
        return Reconstruction(self.decoder(straight_through, images, known), features, tokens)

    def whole_patches(self, known: Tensor) -> Tensor:
        return self.hole_shares(known) == 0

    def hole_shares(self, known: Tensor) -> Tensor:
        return reduce((~known).float(), "b 1 (h p) (w q) -> b (h w)", "mean", p=self.patch, q=self.patch)

    def require_fit(self, size: Sequence[int]) -> None:
        if any(side % self.patch for side in size):
            raise UserError(f"images of {size[0]}×{size[1]} cannot be cut into the codec's patches of {self.patch}.")


def sizes_in(shapes: Mapping[str, tuple[int, ...]]) -> CodecSizes | None:
    """Returns the sizes of the codec whose state dict has these shapes, or None if they are not a codec's."""

    def outputs(pattern: str) -> list[int]:
        return [shapes[name][0] for n in range(len(shapes)) if (name := pattern.format(n)) in shapes]

    if "codebook.codes" not in shapes or len(widths := outputs("decoder.reference.{}.bias")) < 2:
        return None
    depth = len(outputs("encoder.blocks.{}.widen.bias"))
    return CodecSizes(widths=tuple(widths), depth=depth, codes=shapes["codebook.codes"][0] // 2)

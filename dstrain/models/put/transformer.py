"""UQ-Transformer: from the unquantised features of a masked image to the tokens of its missing patches."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from dstrain.config.schema import Count
from dstrain.errors import UserError
from dstrain.models.put.codec import CodecSizes, PatchCodec, black_out

GELU_SLOPE = 1.702


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = ScaledLinear(width, 4 * width, GELU_SLOPE), ScaledLinear(4 * width, width, 1 / GELU_SLOPE)

    def forward(self, x: Tensor) -> Tensor:
        qkv = rearrange(self.qkv(self.attention_norm(x)), "b n (three h d) -> three b h n d", three=3, h=self.heads)
        x = x + self.merge(rearrange(F.scaled_dot_product_attention(*qkv), "b h n d -> b n (h d)"))
        # y·sigmoid(s·y) is silu(s·y) / s: one kernel over the widest activation instead of three.
        return x + self.down(F.silu(self.up(self.mlp_norm(x), scale_bias=True)))


class ScaledLinear(nn.Linear):
    """A factor on the product, which costs nothing there."""

    def __init__(self, in_features: int, out_features: int, factor: float) -> None:
        super().__init__(in_features, out_features)
        self.factor = factor

    def forward(self, x: Tensor, scale_bias: bool = False) -> Tensor:
        beta = self.factor if scale_bias else 1
        y = torch.addmm(self.bias, x.flatten(0, -2), self.weight.T, alpha=self.factor, beta=beta)
        return y.unflatten(0, x.shape[:-1])


class TokenPredictor(nn.Module):
    def __init__(self, codec: PatchCodec, position: Tensor, depth: int, heads: int, hole_vector: bool) -> None:
        super().__init__()
        width = position.shape[1]
        self.position = nn.Parameter(position)
        self.hole = nn.Parameter(torch.randn(width) / 4) if hole_vector else None
        self.embed = nn.Linear(codec.width, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, codec.codebook.size)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor, hole_shares: Tensor) -> Tensor:
        x = self.embed(features) + self.position
        if self.hole is not None:  # without it, a hole looks just like a black region
            x = x + hole_shares[..., None] * self.hole
        return self.head(self.norm(self.blocks(x)))


class UqTransformer(nn.Module):
    """Both stages, so that one file of weights is enough to fill holes. Only `predictor` learns."""

    def __init__(
        self,
        codec: CodecSizes | None = None,
        image_size: Count = 256,
        depth: Count = 30,
        width: Count = 512,
        heads: Count = 8,
        position_start: Literal["zeros", "waves"] = "zeros",
        hole_vector: bool = False,
    ) -> None:
        super().__init__()
        if width % heads:
            raise UserError(f"a width of {width} cannot be divided among {heads} heads.")
        self.codec = PatchCodec(**(codec or CodecSizes()).model_dump()).requires_grad_(False)
        self.codec.require_fit((image_size, image_size))
        self.image_size, side = image_size, image_size // self.codec.patch
        position = _waves(side, width) if position_start == "waves" else torch.zeros(side**2, width)
        self.predictor = TokenPredictor(self.codec, position, depth, heads, hole_vector)
        fixed = {"input_size": (3, image_size, image_size), "fixed_input_size": True}
        self.pretrained_cfg: dict[str, Any] = self.codec.pretrained_cfg | fixed

    def forward(self, images: Tensor, known: Tensor, quantise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each patch's logits given the known pixels, and its token in the complete image.

        Whole patches for which `quantise` is True are shown as their codes, as sampled patches will be.
        """
        codec = self.codec
        tokens = codec.codebook.nearest(codec.encoder(images))
        features, hole_shares = codec.encoder(black_out(images, known)), codec.hole_shares(known)
        if quantise is not None:
            swapped = quantise & (hole_shares == 0)
            features = torch.where(swapped[..., None], codec.codebook.codes[tokens], features)
        return self.predictor(features, hole_shares), tokens

    def require_fit(self, size: tuple[int, int]) -> None:
        if size != (self.image_size, self.image_size):
            raise UserError(f"the images are {size[0]}×{size[1]}, but model.params.image_size is {self.image_size}.")


def _waves(side: int, width: int) -> Tensor:
    """Sines and cosines of each patch's row and column, with periods from 4 patches to twice the image."""
    rates = math.pi / torch.logspace(1, math.log2(side), math.ceil(width / 4), base=2)
    angles = torch.cartesian_prod(torch.arange(side), torch.arange(side))[..., None] * rates
    return rearrange([angles.sin(), angles.cos()], "kind n yx rate -> n (rate yx kind)")[:, :width] / 4

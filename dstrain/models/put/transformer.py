"""UQ-Transformer: from the unquantised features of a masked image to the tokens of its missing patches."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from dstrain.config.schema import Count
from dstrain.errors import UserError
from dstrain.models.put.codec import CodecSizes, PatchCodec, black_out

GELU_SLOPE = 1.702
STEEPEST, FLATTEST = 2.0, 0.25


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        # The activation y·sigmoid(s·y) is silu(s·y) / s: one kernel over the widest tensor instead of three.
        self.up = ScaledLinear(width, 4 * width, on_product=GELU_SLOPE, on_bias=GELU_SLOPE)
        self.down = ScaledLinear(4 * width, width, on_product=1 / GELU_SLOPE, on_bias=1)

    def forward(self, x: Tensor, nearness: Tensor | None) -> Tensor:
        qkv = rearrange(self.qkv(self.attention_norm(x)), "b n (three h d) -> three b h n d", three=3, h=self.heads)
        queries, keys, values = qkv
        attended = F.scaled_dot_product_attention(queries, keys, values, nearness)
        x = x + self.merge(rearrange(attended, "b h n d -> b n (h d)"))
        return x + self.down(F.silu(self.up(self.mlp_norm(x))))


class ScaledLinear(nn.Linear):
    """A linear layer with constant factors on its product and its bias, which `addmm` applies at no cost."""

    def __init__(self, in_features: int, out_features: int, on_product: float, on_bias: float) -> None:
        super().__init__(in_features, out_features)
        self.on_product, self.on_bias = on_product, on_bias

    def forward(self, x: Tensor) -> Tensor:
        y = torch.addmm(self.bias, x.flatten(0, -2), self.weight.T, alpha=self.on_product, beta=self.on_bias)
        return y.unflatten(0, x.shape[:-1])


class TokenPredictor(nn.Module):
    nearness: Tensor | None

    def __init__(
        self, codec: PatchCodec, side: int, depth: int, width: int, heads: int, hole_vector: bool, distance_bias: bool
    ) -> None:
        super().__init__()
        self.position = nn.Parameter(torch.zeros(side**2, width))
        self.register_buffer("nearness", _nearness(side, heads) if distance_bias else None, persistent=False)
        self.hole = nn.Parameter(torch.randn(width) / 4) if hole_vector else None
        self.embed = nn.Linear(codec.width, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, codec.codebook.size)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor, hole_shares: Tensor) -> Tensor:
        x = self.embed(features) + self.position
        if self.hole is not None:  # without it, a hole looks just like a black region
            x = x + hole_shares[..., None].to(x.dtype) * self.hole
        for block in self.blocks:
            x = block(x, self.nearness)
        return self.head(self.norm(x))


class UqTransformer(nn.Module):
    """A frozen codec and the transformer that predicts its tokens. One file of weights thus suffices to fill holes.

    Args:
        codec: The sizes of stage one's model.
        image_size: The side of the square images.
        depth: The number of transformer blocks.
        width: Their width.
        heads: Their attention heads.
        hole_vector: Whether a learned vector marks holes, which otherwise look like black pixels.
        distance_bias: Whether attention prefers near patches.
    """

    def __init__(
        self,
        codec: CodecSizes | None = None,
        image_size: Count = 256,
        depth: Count = 30,
        width: Count = 512,
        heads: Count = 8,
        hole_vector: bool = False,
        distance_bias: bool = False,
    ) -> None:
        super().__init__()
        if width % heads:
            raise UserError(f"a width of {width} cannot be divided among {heads} heads.")
        self.codec = PatchCodec(**(codec or CodecSizes()).model_dump()).requires_grad_(False)
        self.codec.require_fit((image_size, image_size))
        self.image_size, side = image_size, image_size // self.codec.patch
        self.predictor = TokenPredictor(self.codec, side, depth, width, heads, hole_vector, distance_bias)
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


def _nearness(side: int, heads: int) -> Tensor:
    """Returns the attention bias: minus the distance between two patches, with a slope for each head."""
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).float()
    slopes = STEEPEST * (FLATTEST / STEEPEST) ** ((torch.arange(heads) + 0.5) / heads)
    return -rearrange(slopes, "h -> 1 h 1 1") * (places[:, None] - places).norm(dim=2)

"""Leaving out the work of a vision transformer that its logits do not depend on."""

from typing import Any

from torch import Tensor, nn

_TIMM_VIT = "timm.models.vision_transformer"
_PER_TOKEN = ("LayerNorm", "RmsNorm", "Identity")


def skip_unread_tokens(model: Any) -> bool:
    """A head that reads only the class token needs the last block's output projection and MLP for that token alone.

    Logits and gradients stay the same, but the last block's other outputs become meaningless. Returns whether `model`
    is such a transformer of timm's.
    """
    if (type(model).__module__, type(model).__name__) != (_TIMM_VIT, "VisionTransformer"):
        return False
    if model.global_pool != "token" or model.attn_pool is not None or type(model.norm).__name__ not in _PER_TOKEN:
        return False
    last = model.blocks[-1]
    if [type(part).__name__ for part in (last, getattr(last, "mlp", None))] != ["Block", "Mlp"]:
        return False
    if type(last.attn).__name__ != "Attention" or type(last.norm2).__name__ not in _PER_TOKEN:
        return False
    for layer in (last.attn.proj, last.norm2):
        layer.register_forward_pre_hook(_first_token)
    return True


def _first_token(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :1]  # the residual sum broadcasts it back

"""Causal language models."""

from dstrain.errors import needing_extra

with needing_extra("lm"):
    import transformers  # noqa: F401

"""Choosing the ZeRO stage, offload, micro-batch and recomputation that are fastest within the memory."""

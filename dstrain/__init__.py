"""A training engine for large models, built on DeepSpeed."""

__version__ = "0.1.0"

"""Optimizers, parameter groups and rate schedulers."""

"""Pairs of partial point clouds, with the motion between them."""

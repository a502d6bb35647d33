"""Finding the rigid motion between two point clouds that overlap in part."""

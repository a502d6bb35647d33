"""Image data sets, their decoding and their augmentation."""

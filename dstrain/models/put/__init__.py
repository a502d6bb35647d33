"""PUT (Liu et al., CVPR 2022): pluralistic inpainting with a patch codec and a transformer.

Images are [b, 3, h, w] from -1 to 1. A mask `known` is [b, 1, h, w], and False in the holes.
"""

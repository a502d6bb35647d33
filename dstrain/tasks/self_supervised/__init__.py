"""Pre-training a backbone without labels, and judging what it has learned."""

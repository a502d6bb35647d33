"""Pre-training a backbone without labels, and evaluating its features."""

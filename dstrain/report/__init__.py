"""What a run shows and leaves behind: the console, its folder, metrics, TensorBoard and plots."""

"""The only code that imports DeepSpeed: its config, precision, and sharded state by name."""

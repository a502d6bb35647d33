"""The one training loop, with evaluation, optimizers and schedules."""

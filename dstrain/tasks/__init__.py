"""What is learned: losses and metrics."""

from dstrain.tasks.base import Loss, Pass, Step, Task

__all__ = ["TASKS", "Loss", "Pass", "Step", "Task"]

TASKS = {"classification": "dstrain.tasks.classification.Classification"}

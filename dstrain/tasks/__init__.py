"""What is learned: losses and metrics."""

from dstrain.tasks.base import Loss, Pass, Step, Task
from dstrain.tasks.services import Phase, Prediction

__all__ = ["TASKS", "Loss", "Pass", "Phase", "Prediction", "Step", "Task"]

TASKS = {
    "classification": "dstrain.tasks.classification.Classification",
}

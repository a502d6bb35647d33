"""Tasks define what is learned: the losses and the metrics. Subclass `Task` to write your own."""

from dstrain.tasks.base import Loss, Pass, Step, Task
from dstrain.tasks.services import Phase, Prediction

__all__ = ["TASKS", "Loss", "Pass", "Phase", "Prediction", "Step", "Task"]

TASKS = {
    "classification": "dstrain.tasks.classification.Classification",
    "lm": "dstrain.tasks.lm.task.LanguageModelling",
    "moco": "dstrain.tasks.self_supervised.moco.Moco",
    "simclr": "dstrain.tasks.self_supervised.simclr.SimClr",
    "npid": "dstrain.tasks.self_supervised.npid.Npid",
    "deepcluster": "dstrain.tasks.self_supervised.deepcluster.DeepCluster",
    "odc": "dstrain.tasks.self_supervised.odc.Odc",
    "linear_probe": "dstrain.tasks.self_supervised.linear_probe.LinearProbe",
    "pvqvae": "dstrain.tasks.inpainting.codec.CodecTraining",
    "put": "dstrain.tasks.inpainting.completion.Completion",
    "omnet": "dstrain.tasks.registration.task.Registration",
    "bignas": "dstrain.tasks.supernet.task.BigNas",
}

"""The sandwich rule: which subnets learn from a batch, and what they learn from the largest."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from dstrain.models.supernet.design import Design
from dstrain.models.supernet.space import Space
from dstrain.tasks.base import Step
from dstrain.tasks.supernet.settings import Role, Sandwich


def subnets_of(step: Step, sandwich: Sandwich, space: Space) -> list[tuple[Role, Design]]:
    """Returns the subnets that this update trains. They depend only on the seed and the update's index."""
    count = sandwich.per_update or len(sandwich.subnets)
    roles = [sandwich.subnets[(step.index * count + place) % len(sandwich.subnets)] for place in range(count)]
    random: np.random.Generator = step.random().spawn(1)[0]  # mixup draws from the step's own
    return [
        (role, space.at(random.random(len(space.knobs))) if role == "random" else space.named(role)) for role in roles
    ]


def distance(kind: str, student: Tensor, teacher: Tensor) -> Tensor:
    """Returns the distillation loss between two batches of logits, summed over the samples."""
    if kind == "l2":
        return F.mse_loss(F.normalize(student), F.normalize(teacher), reduction="sum")
    return F.kl_div(student.log_softmax(dim=1), teacher.log_softmax(dim=1), reduction="sum", log_target=True)

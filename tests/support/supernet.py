"""A subnet and the sandwich rule written out on a state dict, and a supernet task that a signal can hit."""

import os

import torch
import torch.nn.functional as F

from dstrain.tasks import Step
from dstrain.tasks.supernet import ranking
from dstrain.tasks.supernet.sandwich import subnets_of
from dstrain.tasks.supernet.settings import Sandwich
from dstrain.tasks.supernet.task import BigNas
from support import plain, zoo


def logits(state, design, images, bottleneck=True, training=False):
    def unit(name, x, outputs, kernel=1, stride=1, groups=1):
        weight = state[f"{name}.conv.weight"]
        margin = (weight.shape[-1] - kernel) // 2
        weight = weight[:outputs, : x.shape[1] // groups, margin : margin + kernel, margin : margin + kernel]
        norm = [state[f"{name}.norm.{key}"][:outputs] for key in ("running_mean", "running_var", "weight", "bias")]
        return F.batch_norm(F.conv2d(x, weight, None, stride, kernel // 2, 1, groups), *norm, training)

    x = F.interpolate(images, design.size, mode="bicubic")
    x = unit("stem", x, design.stem.width, design.stem.kernel, design.stem.stride).relu()
    x = F.max_pool2d(x, 3, 2, 1) if design.stem.pool else x
    for number, stage in enumerate(design.stages):
        for block in range(stage.depth):
            values = (stage.width, stage.kernel, stage.expansion, stage.group_width)
            width, kernel, expansion, group = (v[block] if isinstance(v, tuple) else v for v in values)
            name, stride, inner = f"stages.{number}.{block}", 1 if block else stage.stride, int(width * expansion)
            if bottleneck:
                y = unit(f"{name}.units.0", x, inner).relu()
                y = unit(f"{name}.units.1", y, inner, kernel, stride, inner // (group or inner)).relu()
                y = unit(f"{name}.units.2", y, width)
            else:
                y = unit(f"{name}.units.1", unit(f"{name}.units.0", x, inner, kernel, stride).relu(), width, kernel)
            x = (y + (unit(f"{name}.shortcut", x, width, 1, stride) if stride > 1 or x.shape[1] != width else x)).relu()
    return x.mean(dim=(2, 3)) @ state["head.weight"][:, : x.shape[1]].T + state["head.bias"]


def train(supernet, steps, micro_batch=16, sandwich=None):
    """Plain SGD on the summed gradients of each update's subnets. Only their choice is taken from the task."""
    sandwich, state, parameters = (
        Sandwich(**sandwich or {}),
        supernet.state_dict(keep_vars=True),
        [*supernet.parameters()],
    )
    optimizer = plain.make_optimizer("sgd", parameters)
    for step, (all_images, all_labels) in enumerate(plain.batches(steps)):
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        for images, labels in zip(all_images.split(micro_batch), all_labels.split(micro_batch), strict=True):
            teacher = None
            for role, design in subnets_of(Step(step, 0, 0), sandwich, supernet.space):
                own = logits(state, design, images, training=True)
                loss = F.cross_entropy(own, labels, label_smoothing=0.1)
                if role == "largest":
                    teacher = own.detach()
                elif teacher is not None:
                    kl = (teacher.softmax(1) * (teacher.log_softmax(1) - own.log_softmax(1))).sum(1).mean()
                    l2 = (2 - 2 * F.cosine_similarity(own, teacher)).mean()
                    loss = (
                        sandwich.label_weight * loss + sandwich.distillation * {"kl": kl, "l2": l2}[sandwich.distance]
                    )
                (loss * micro_batch / len(all_labels)).backward()
        optimizer.step()
    return supernet.state_dict()


class Troubled(BigNas):
    """STOP_UPDATE or STOP_TICK says when rank 0 gets a signal. Rounds are small, so that a table takes several."""

    def before_update(self, micro_batches, step):
        if str(step.index + 1) == os.environ.get("STOP_UPDATE") and zoo.rank() == 0:
            zoo.act("SIGTERM")
        super().before_update(micro_batches, step)

    def __setattr__(self, name, value):
        if name == "solver":
            ranking.GROUP = 2
            value.tick = _striking(value.tick, int(os.environ.get("STOP_TICK", 0)))
        super().__setattr__(name, value)


def _striking(tick, left):
    def counted():
        nonlocal left
        if (left := left - 1) == 0 and zoo.rank() == 0:
            zoo.act("SIGTERM")
        tick()

    return counted

"""Tiny backbones and configs for pre-training, and the methods written out plainly."""

import copy
import os
import pkgutil
import signal

import torch
import torch.nn.functional as F
from torch import nn

from dstrain.config.loading import finish_config
from dstrain.data.loader import BatchLayout, TrainLoader
from dstrain.solver.task_and_data import build_task_and_data
from dstrain.tasks import TASKS
from support.launch import OPTIMIZERS, config, whole_state
from support.zoo import rank

AUGMENT = {"crop_scale": [0.4, 1], "flip": 0.5, "color_jitter": {"contrast": 0.4, "hue": 0.1}}
IMAGES = {"count": 24, "size": 8, "num_classes": 3}
METHODS = {
    "moco": {"queue_size": 19, "momentum": 0.7, "dimensions": 5, "hidden": 9, "bn_groups": 2},
    "simclr": {"temperature": 0.5, "dimensions": 5, "hidden": 9},
    "npid": {"temperature": 0.3, "negatives": 11, "dimensions": 5},
    "deepcluster": {"clusters": 4, "pca_dimensions": 3},
    "odc": {"clusters": 4, "min_cluster_size": 5, "centroid_interval": 2, "dimensions": 7, "hidden": 15},
}
STEPS = 5


class Maps(nn.Module):
    """A user's backbone."""

    def __init__(self, noisy: bool = False):
        super().__init__()
        noise = [nn.BatchNorm2d(5), nn.Dropout(0.3)] if noisy else []
        self.layers = nn.Sequential(nn.Conv2d(3, 5, 3), *noise, nn.Tanh(), nn.Conv2d(5, 7, 3, 2), nn.Tanh())

    def forward(self, images):
        return self.layers(images)


class Stoppable:
    """STOP is `update N` or `clustering N`: a signal comes then, in that update or in the sweep before that epoch."""

    place = None

    def _strike(self, place):
        if place and os.environ.get("STOP") == place and rank() == 0:
            os.kill(os.getpid(), signal.SIGTERM)

    def before_epoch(self, step, weights):
        self.place = f"clustering {step.epoch + 1}"
        super().before_epoch(step, weights)
        self.place = None

    def features(self, images):
        self._strike(self.place)
        return super().features(images)

    def before_update(self, micro_batches, step):
        self._strike(f"update {step.index + 1}")
        super().before_update(micro_batches, step)


for _method in METHODS:
    globals()[_method] = type(_method, (Stoppable, pkgutil.resolve_name(TASKS[_method])), {})


def settings(method, layout="zero0", noisy=False, **changes):
    """Epochs of three updates, so the fourth follows a re-clustering."""
    target = f"support.self_supervised.{method}" if method in METHODS else method
    common = {
        "task": {"target": target, "params": METHODS.get(method, {})},
        "model": {"target": "support.self_supervised.Maps", "params": {"noisy": noisy}},
        "dataloader__train": {"target": "synthetic_images", "params": IMAGES | {"augment": AUGMENT}},
        "dataloader__global_batch_size": 8,
        "dataloader__eval_batch_size": 6,
        "dataloader__shuffle": True,
        "solver__max_iterations": STEPS,
    }
    return config(layout, "sgd", **common | changes)


def built(tree):
    return build_task_and_data(finish_config(tree, [], "test"), pretrained=False)


def updates(data, count=STEPS, batch=8, micro=8):
    loader = TrainLoader(
        data.train_set, BatchLayout(0, 1, batch, micro), seed=0, device=torch.device("cpu"), num_workers=0
    )
    return [list(update.micro_batches) for update in loader.updates(0, count)]


def saved_state(run, step=STEPS):
    return {name.removeprefix("weights/"): tensor for name, tensor in whole_state(run, step).items()}


def info_nce(query, positive, negatives, temperature):
    scores = (torch.cat([positive[None], negatives]) @ query / temperature).exp()
    return -(scores[0] / scores.sum()).log()


def nt_xent(first, second, temperature):
    rows, count = torch.cat([first, second]), len(first)
    total = 0
    for i in range(2 * count):
        partner = (i + count) % (2 * count)
        total += info_nce(rows[i], rows[partner], rows[[j not in (i, partner) for j in range(2 * count)]], temperature)
    return total / (2 * count)


def embed(encoder, images):
    return F.normalize(encoder["neck"](encoder["model"](images).mean((2, 3))))


def train_plainly(method):
    """A contrastive method on whole batches, from the task's starting values. Returns its state and its losses."""
    data = built(settings(method))
    task, params, losses = data.task, METHODS[method], []
    encoder = nn.ModuleDict({"model": task.model, "neck": task.neck})
    optimizer, key = torch.optim.SGD(encoder.parameters(), **OPTIMIZERS["sgd"]), copy.deepcopy(encoder)
    queue = list(getattr(task, "queue", []))
    for (batch,) in updates(data):
        if method == "simclr":
            loss = nt_xent(*embed(encoder, batch.images).chunk(2), params["temperature"])
        elif method == "moco":
            for own, leader in zip(key.parameters(), encoder.parameters(), strict=True):
                own.data = 0.7 * own.data + 0.3 * leader.data
            queries, keys = embed(encoder, batch.images[:8]), embed(key, batch.images[8:]).detach()
            loss = sum(info_nce(q, k, torch.stack(queue), 0.2) for q, k in zip(queries, keys, strict=True)) / 8
            queue = queue[8:] + list(keys)
        else:
            queries, bank = embed(encoder, batch.images), task.bank.clone()
            rows = zip(queries, batch.indices, task.draw_negatives(batch), strict=True)
            loss = sum(info_nce(q, bank[own], bank[others], params["temperature"]) for q, own, others in rows) / 8
            task.bank[batch.indices] = F.normalize(0.5 * bank[batch.indices] + 0.5 * queries.detach())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    state = encoder.state_dict() | ({"bank": task.bank} if method == "npid" else {})
    return state | ({"queue": torch.stack(queue).roll(8 * STEPS, 0)} if queue else {}), losses

"""The reference: a plain PyTorch loop on one process, with whole batches in order."""

import copy

import torch
import torch.nn.functional as F

from support import zoo
from support.launch import OPTIMIZERS


class Lars(torch.optim.Optimizer):
    def __init__(self, params, **settings):
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for w in group["params"]:
            decay, trust = (group["weight_decay"] if w.ndim > 1 else 0), 1
            if w.ndim > 1 and w.norm() and w.grad.norm():
                trust = group["trust_coefficient"] * w.norm() / (w.grad.norm() + decay * w.norm())
            self.state[w]["v"] = 0.9 * self.state[w].get("v", 0) + group["lr"] * trust * (w.grad + decay * w)
            w -= self.state[w]["v"]


def make_optimizer(name, parameters):
    if name is None:
        return torch.optim.SGD(parameters, lr=0.1)
    if name == "lamb":
        from timm.optim import Lamb

        return Lamb(parameters, max_grad_norm=None, always_adapt=True, **OPTIMIZERS[name])
    kinds = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "lars": Lars}
    return kinds[name](parameters, **OPTIMIZERS[name])


def fresh(kind=zoo.Net, **params):
    torch.manual_seed(0)
    return kind(**params)


def batches(steps, data=None, size=16):
    data = data or zoo.Pictures()
    for step in range(steps):
        first = step % (len(data) // size) * size
        yield data.images[first : first + size], data.labels[first : first + size]


def backward(loss, parameters):
    """Unused parameters get a zero gradient, as they do under ZeRO."""
    for parameter, gradient in zip(
        parameters, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True
    ):
        parameter.grad = gradient.clone()


def train(model=None, optimizer=None, steps=6, clip=None, decay=None, skip=(), data=None, loss=None, rate=None):
    """The final state dict or, given `decay`, its moving average."""
    model = model or fresh()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optimizer if isinstance(optimizer, torch.optim.Optimizer) else make_optimizer(optimizer, parameters)
    average = copy.deepcopy(model.state_dict())
    rates = [group["lr"] for group in optimizer.param_groups]
    for step, (inputs, labels) in enumerate(batches(steps, data)):
        if step + 1 in skip:
            continue
        for group, base in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = base * (rate(step) if rate else 1)
        backward(loss(model, inputs, labels) if loss else F.cross_entropy(model(inputs), labels), parameters)
        if clip:
            torch.nn.utils.clip_grad_norm_(parameters, clip)
        optimizer.step()
        for name, value in model.state_dict().items() if decay else []:
            average[name] = decay * average[name] + (1 - decay) * value if value.is_floating_point() else value
    return average if decay else model.state_dict()


def metrics(model, weights, data):
    model.load_state_dict(weights)
    with torch.no_grad():
        logits = model.eval()(data.images)
    place = (logits > logits.gather(1, data.labels[:, None])).sum(dim=1)
    return {
        "count": len(data),
        "loss": F.cross_entropy(logits, data.labels).item(),
        "top1": (place == 0).double().mean().item(),
        "top5": (place < 5).double().mean().item(),
    }

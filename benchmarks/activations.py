"""Time against activation memory: budgets beside no recomputation and beside recomputing every block.

Memory is the allocator's own count of bytes in use after the forward pass, above that before it.
"""

import argparse
import copy
import ctypes
import gc
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path

import timm
import torch
import transformers
from dstrain.engine.recompute.blocks import recompute_in_backward, repeated_blocks
from dstrain.engine.recompute.budget import Budget
from harness import machine
from torch import Tensor, nn

from dstrain.engine.heap import keep_freed_memory, restart_to_reuse_freed_places
from dstrain.engine.precision import Precision, best_precision
from dstrain.models.replknet import replknet31b
from dstrain.ops import accelerate

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHARES = (1.0, 0.5, 0.25)
WARM_UP = 2


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = transformers.GPT2Model(transformers.GPT2Config(n_layer=8, n_embd=512, n_head=8, use_cache=False))

    def forward(self, vectors: Tensor) -> Tensor:
        return self.body(inputs_embeds=vectors).last_hidden_state


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "ResNet-50": (lambda: timm.create_model("resnet50"), (16, 3, 224, 224)),
    "ViT-S": (lambda: timm.create_model("vit_small_patch16_224"), (16, 3, 224, 224)),
    "RepLKNet-31B": (replknet31b, (8, 3, 224, 224)),
    "GPT": (Gpt, (4, 256, 512)),
}


class Heap(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def bytes_in_use() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.memory_allocated()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    return int((heap := mallinfo()).field7 + heap.field4)  # in the heap, and mapped


def forward(model: nn.Module, inputs: Tensor, budget: Budget | None) -> Tensor:
    with budget.forward_pass(0) if budget else nullcontext(), Precision(best_precision(DEVICE)).autocast(DEVICE, False):
        return model(inputs).float().mean()


def step(model: nn.Module, inputs: Tensor, budget: Budget | None = None) -> tuple[float, int]:
    """The seconds of a forward and backward pass, and the bytes held between them."""
    model.zero_grad()
    before, began = bytes_in_use(), time.perf_counter()
    loss = forward(model, inputs, budget)
    counted_at, held = time.perf_counter(), bytes_in_use() - before
    began += time.perf_counter() - counted_at  # counting walks the whole heap
    loss.backward()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began, held


def peak_in_backward(model: nn.Module, inputs: Tensor, budget: Budget | None) -> int:
    """The most bytes held whenever a weight's gradient is done. That includes the gradients which flow at the time."""
    model.zero_grad(set_to_none=False)
    before, counts = bytes_in_use(), []
    with ExitStack() as hooks:
        for weight in model.parameters():
            hooks.enter_context(weight.register_post_accumulate_grad_hook(lambda _: counts.append(bytes_in_use())))
        forward(model, inputs, budget).backward()
    return max(counts) - before


def compare(name: str, rounds: int, scale: int) -> dict[str, tuple[float, float]]:
    """For each setting, the shares of the plain pass's memory and time."""
    make, (batch, *shape) = MODELS[name]
    model, inputs = make().to(DEVICE), torch.randn(batch * scale, *shape, device=DEVICE)
    accelerate(model)
    inputs = inputs.contiguous(memory_format=torch.channels_last) if inputs.ndim == 4 else inputs
    for block in repeated_blocks(every_block := copy.deepcopy(model)):
        recompute_in_backward(block)
    gc.freeze()  # as in a run, or each collection would walk all imported objects
    whole = [step(model, inputs)[1] for _ in range(WARM_UP)][-1]
    settings = {"none": (model, None), "every block": (every_block, None)}
    settings |= {f"{share:.0%}": (model, Budget(int(share * whole))) for share in SHARES}
    found: dict[str, list[tuple[float, int]]] = {setting: [] for setting in settings}
    for _ in range(WARM_UP + rounds):
        for setting, (module, budget) in settings.items():
            found[setting].append(step(module, inputs, budget))
    seconds = {setting: statistics.median(s for s, _ in steps[WARM_UP:]) for setting, steps in found.items()}
    print(f"{name}, batch {len(inputs)}: {whole / 2**20:.0f} MiB and {seconds['none']:.3f} s")
    shares = {s: (max(held for _, held in found[s][1:]) / whole, seconds[s] / seconds["none"]) for s in settings}
    for setting, (memory, duration) in shares.items():
        peak = peak_in_backward(settings[setting][0], inputs, settings[setting][1]) / whole
        print(f"  {setting:12} holds {memory:6.1%}, in backward {peak:6.1%}, time {duration - 1:+.1%}", flush=True)
    return shares


def plot(results: dict[str, dict[str, tuple[float, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="tight")
    axes = figure.add_subplot(xlabel="activations held after the forward pass, %", ylabel="added time, %")
    for name, shares in results.items():
        points = {setting: (100 * memory, 100 * (duration - 1)) for setting, (memory, duration) in shares.items()}
        (line,) = axes.plot(*zip(*(points[f"{share:.0%}"] for share in SHARES), strict=True), "o-", label=name)
        axes.plot(*points["every block"], "x", color=line.get_color(), markersize=9)
    axes.plot([], [], "kx", label="every block")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, help="a picture to write")
    options = parser.parse_args()
    restart_to_reuse_freed_places()
    keep_freed_memory()
    print(machine())
    results = {name: compare(name, options.rounds, 6 if DEVICE.type == "cuda" else 1) for name in options.models}
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()

"""Time against activation memory: budgets, eager and compiled, beside the eager pass that recomputes nothing.

Memory is the allocator's own count of bytes in use after the forward pass, above that before it.
"""

import argparse
import copy
import ctypes
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import timm
import torch
import transformers
from harness import machine
from torch import Tensor, nn

from dstrain.engine.layout import Layout
from dstrain.engine.precision import Precision, best_precision
from dstrain.engine.prepare import Preparation, prepare_model
from dstrain.engine.user_json import UserJson
from dstrain.heap import keep_freed_memory
from dstrain.models.replknet import replknet31b
from dstrain.solver.planning.workload import measure
from dstrain.tasks import Loss, Step, Task

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARM_UP = 2


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_hidden_layers": 8}
        self.body = transformers.LlamaModel(transformers.LlamaConfig(**sizes, vocab_size=8, use_cache=False))

    def forward(self, vectors: Tensor) -> Tensor:
        return self.body(inputs_embeds=vectors.to(self.body.dtype)).last_hidden_state


class Mean(Task):
    def loss(self, batch: Tensor, step: Any) -> Loss:
        return Loss(self.model(batch).float().mean())


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "Llama": (Llama, (4, 256, 512)),
    "ViT-S": (lambda: timm.create_model("vit_small_patch16_224"), (16, 3, 224, 224)),
    "ResNet-50": (lambda: timm.create_model("resnet50"), (16, 3, 224, 224)),
    "RepLKNet-31B": (replknet31b, (8, 3, 224, 224)),
    "tiny": (lambda: timm.create_model("test_vit", img_size=64), (4, 3, 64, 64)),
}


class Heap(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def bytes_in_use() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.memory_allocated()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    return int((heap := mallinfo()).field7 + heap.field4)  # in the heap, and mapped


def step(task: Task, inputs: Tensor, layout: Layout) -> tuple[float, int]:
    """The seconds of a forward and backward pass, and the bytes held between them."""
    task.zero_grad()
    before, began = bytes_in_use(), time.perf_counter()
    with layout.precision.autocast(DEVICE, cache=False):
        loss = task.loss(inputs, None).total
    counted_at, held = time.perf_counter(), bytes_in_use() - before
    began += time.perf_counter() - counted_at  # counting walks the whole heap
    loss.backward()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began, held


def compare(name: str, rounds: int, compiled: bool) -> None:
    make, (batch, *shape) = MODELS[name]
    precision = Precision(best := best_precision(DEVICE), half_weights=name == "Llama" and best != "fp32")  # as `auto`
    layout = Layout(DEVICE, precision, UserJson({}, ""), {"stage": 0})
    model = make().to(DEVICE, precision.weight_type)
    inputs = torch.randn(batch * (6 if DEVICE.type == "cuda" else 1), *shape, device=DEVICE)
    inputs = inputs.contiguous(memory_format=torch.channels_last) if inputs.ndim == 4 else inputs
    stored = measure(Mean(model), inputs[:2].clone(), 2, Step(0, 0, 0), layout, real=True).activations(len(inputs))
    half = stored.within(stored.peak() // 2)
    settings = {"eager": Preparation(), "eager, half": Preparation(recomputation=half)}
    settings |= {"compiled, half": Preparation(recomputation=half, compilation="blocks")} if compiled else {}
    tasks = {setting: Mean(copy.deepcopy(model)) for setting in settings}
    compilers = [prepare_model(tasks[setting], layout, preparation) for setting, preparation in settings.items()]
    found: dict[str, list[tuple[float, int]]] = {setting: [] for setting in settings}
    for number in range(WARM_UP + rounds):
        for setting, task in tasks.items():
            found[setting].append(step(task, inputs, layout))
        if number < WARM_UP:
            gc.collect()
            gc.freeze()  # as in a run, or each collection would walk all imported objects
    if not all(compiler.active for compiler in compilers if compiler):
        raise SystemExit(f"{name} could not be compiled.")
    seconds = {setting: statistics.median(s for s, _ in steps[WARM_UP:]) for setting, steps in found.items()}
    held = {setting: max(size for _, size in steps[WARM_UP:]) for setting, steps in found.items()}
    print(f"{name}, batch {len(inputs)}: {held['eager'] / 2**20:.0f} MiB and {seconds['eager']:.3f} s")
    for setting in list(settings)[1:]:
        memory, duration = held[setting] / held["eager"], seconds[setting] / seconds["eager"]
        print(f"  {setting:15} holds {memory:6.1%}, time {duration - 1:+.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:-1])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--eager", action="store_true", help="leave out the compiled pass")
    options = parser.parse_args()
    keep_freed_memory()
    print(machine())
    for name in options.models:
        compare(name, options.rounds, not options.eager)


if __name__ == "__main__":
    main()

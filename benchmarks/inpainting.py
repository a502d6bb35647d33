"""Times PUT's updates and sampling beside straightforward forms: python benchmarks/inpainting.py --help

The straightforward forms are the tests' references. They use the same weights, precision and allocator setting.
"""

import argparse
import copy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import timm
import torch
from harness import ROOT, machine
from safetensors.torch import save_file

from dstrain.data.images.synthetic import SyntheticImages
from dstrain.data.sampler import SampleRng
from dstrain.data.transfer import map_tensors
from dstrain.distributed.parallel_dims import ParallelDims
from dstrain.heap import keep_freed_memory
from dstrain.models.put.codec import PatchCodec
from dstrain.models.put.sampling import Sampling, complete
from dstrain.models.put.transformer import UqTransformer
from dstrain.ops import accelerate
from dstrain.tasks import Step, Task
from dstrain.tasks.inpainting.codec import CodecTraining
from dstrain.tasks.inpainting.completion import Completion
from dstrain.tasks.inpainting.data import Batch
from dstrain.tasks.inpainting.perceptual import Perceptual

sys.path.insert(0, str(ROOT / "tests"))
from support import inpainting as plain

Contenders = tuple[Callable[[], object], Callable[[], object]]


def autocast(args: argparse.Namespace) -> torch.autocast:
    return torch.autocast(args.device, torch.bfloat16, enabled=args.precision == "bf16")


def batch_for(task: Task, args: argparse.Namespace) -> Batch:
    source = task.validation_data(SyntheticImages(size=args.size))
    batch = source.finish(source.stack([source.sample(index, SampleRng()) for index in range(args.batch)]))
    task.to(args.device).solver = SimpleNamespace(dims=ParallelDims())
    return map_tensors(lambda tensor: tensor.to(args.device), batch)


def optimizers_for(task: Task) -> dict[str, torch.optim.Optimizer]:
    return {name: torch.optim.Adam(part.parameters(), 1e-5, fused=True) for name, part in task.parts().items()}


def update(task: Task, batch: Batch, optimizers: dict[str, torch.optim.Optimizer], args: argparse.Namespace) -> None:
    """The solver's calls, without an engine."""
    step, parts = Step(0, 0, 0), task.parts()
    task.before_update([batch], step)
    counts = {"samples": args.batch} | task.counts(batch)
    for one in task.passes(step):
        for name, part in parts.items():
            part.requires_grad_(name == one.part)
        with autocast(args):
            loss = one.loss(batch, step)
        (loss.total / counts[loss.per]).backward()
    for name, optimizer in optimizers.items():
        parts[name].requires_grad_(True)
        optimizer.step()
        optimizer.zero_grad()
    task.after_update(step, torch.nn.Module.named_parameters)


def stage_one(args: argparse.Namespace) -> Contenders:
    """With all the late losses. VGG-19 has random weights, which cost as much as trained ones."""
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
        vgg = timm.create_model("vgg19").state_dict()
        save_file({name: tensor for name, tensor in vgg.items() if name.startswith("features.")}, file.name)
        task = CodecTraining(PatchCodec(), late_losses_from=0, perceptual=Perceptual(weights=file.name))
    batch, optimizers = batch_for(task, args), optimizers_for(task)
    stock = copy.deepcopy(task)
    accelerate(task)
    theirs = optimizers_for(stock).values()
    straightforward = partial(plain.codec_update, stock, batch, *theirs, True, partial(autocast, args))
    return straightforward, partial(update, task, batch, optimizers, args)


def stage_two(args: argparse.Namespace) -> Contenders:
    task = Completion(UqTransformer(image_size=args.size, depth=args.depth))
    batch, optimizers = batch_for(task, args), optimizers_for(task)

    def straightforward() -> None:
        with autocast(args):
            loss = plain.transformer_loss(task.model, batch)
        loss.backward()
        optimizers["main"].step()
        optimizers["main"].zero_grad()

    return straightforward, partial(update, task, batch, optimizers, args)


def sampling(args: argparse.Namespace) -> Contenders:
    """Both in the same number of rounds."""
    task = Completion(UqTransformer(image_size=args.size, depth=args.depth)).eval()
    batch = batch_for(task, args)
    given = task.model, batch.images, batch.known, batch.chances[:, 0]
    straightforward = partial(autocast(args)(plain.complete), *given, args.rounds, 50)
    return straightforward, partial(autocast(args)(complete), *given, Sampling(args.rounds, 50))


def seconds(work: Callable[[], object], args: argparse.Namespace) -> float:
    clock = time.process_time if args.cpu_time else time.perf_counter
    synchronize = torch.get_device_module(args.device).synchronize
    synchronize()
    start = clock()
    work()
    synchronize()
    return clock() - start


def main() -> None:
    works = {work.__name__: work for work in (stage_one, stage_two, sampling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=works, default=list(works))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--depth", type=int, default=4, help="of the transformer; the published 30 layers are alike")
    parser.add_argument("--rounds", type=int, default=8, help="of sampling")
    parser.add_argument("--repeats", type=int, default=3, help="alternating runs, after one to warm up")
    parser.add_argument("--cpu_time", action="store_true", help="instead of the wall clock, for a busy machine")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    keep_freed_memory()
    print(f"{machine()}\n| Work | Straightforward, s | dstrain, s | Ratio |\n|---|---|---|---|")
    for name in args.only:
        contenders = works[name](args)
        runs = [[seconds(work, args) for work in contenders] for _ in range(1 + args.repeats)]
        theirs, ours = (statistics.median(times) for times in zip(*runs[1:], strict=True))
        print(f"| {name} | {theirs:.3f} | {ours:.3f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""Times updates of the published OMNet beside its straightforward form: python benchmarks/registration.py --help

Each contender has a process of its own, and all get the same weights, the same pairs of 768 points and fused Adam.
The outputs are compared first, in float64: an untrained network magnifies rounding from one iteration to the next.
"""

import argparse
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

import torch
from harness import machine
from plain_omnet import PlainOmNet
from torch import Tensor

from dstrain.data.clouds.sources import SyntheticShapes
from dstrain.data.sampler import SampleRng
from dstrain.engine.precision import DTYPES, Precision
from dstrain.heap import keep_freed_memory
from dstrain.models.omnet import OmNet
from dstrain.tasks import Step
from dstrain.tasks.registration.task import Registration

CONTENDERS = ("dstrain", "straightforward", "straightforward+allocator")


def pairs(count: int, points: int | None = None) -> list[Tensor]:
    shapes = SyntheticShapes(count=count, points=points)
    return shapes.stack([shapes.sample(index, SampleRng(index)) for index in range(count)])


def seeded_model() -> OmNet:
    torch.manual_seed(0)
    return OmNet()


@torch.no_grad()
def largest_difference() -> float:
    model, plain, batch = seeded_model().double(), PlainOmNet().double(), [part.double() for part in pairs(16, 8)]
    plain.take(model.state_dict())
    return (model(*batch[:2])[-1].pose - plain(*batch)[1]).abs().max().item()


def contend(name: str, args: argparse.Namespace, pipe: Connection) -> None:
    """Answers each request with one update's seconds."""
    if name != "straightforward":
        keep_freed_memory()
    device = torch.device(args.device)
    batch = [part.to(device) for part in pairs(args.batch)]
    if name == "dstrain":
        model = Registration(seeded_model())
    else:
        model = PlainOmNet()
        model.take(seeded_model().state_dict())
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=1e-4, fused=True)
    clock = time.process_time if args.cpu_time else time.perf_counter
    pipe.send("ready")
    while pipe.recv():
        start = clock()
        with Precision(args.precision).autocast(device):
            loss = model.loss(batch, Step(0, 0, 0)).total / args.batch if name == "dstrain" else model(*batch)[0]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(device).synchronize()
        pipe.send(clock() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--peers", nargs="+", choices=CONTENDERS[1:], default=CONTENDERS[1:])
    parser.add_argument("--repeats", type=int, default=3, help="alternating rounds, after one to warm up")
    parser.add_argument("--cpu_time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    print(f"{machine()}; {args.precision}, batch {args.batch}. The poses differ by {largest_difference():.0e}.\n")
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in (CONTENDERS[0], *args.peers):
        pipes[name], theirs = context.Pipe()
        context.Process(target=contend, args=(name, args, theirs), daemon=True).start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()
    seconds: dict[str, list[float]] = {name: [] for name in pipes}
    for _ in range(1 + args.repeats):
        for name, pipe in pipes.items():
            pipe.send(True)
            seconds[name].append(pipe.recv())
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    print("| Form | Seconds per update | Against dstrain | Each round |\n|---|---|---|---|")
    for name, pipe in pipes.items():
        rounds = " ".join(f"{taken:.2f}" for taken in seconds[name][1:])
        print(f"| {name} | {medians[name]:.3f} | {medians[name] / medians['dstrain']:.2f} | {rounds} |")
        pipe.send(False)


if __name__ == "__main__":
    main()

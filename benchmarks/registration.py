"""Times updates of the published OMNet beside its straightforward form: python benchmarks/registration.py --help

Each contender has a process of its own, and all get the same weights, the same pairs of 768 points and fused Adam.
dstrain skips masked points on a CPU, so the masks are set to keep as many points as truly overlap, as after training.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from harness import machine
from plain_omnet import PlainOmNet
from safetensors.torch import load_file, save_file
from torch import Tensor

from dstrain.data.clouds.sources import SyntheticShapes
from dstrain.data.order import Draws
from dstrain.engine.precision import DTYPES, Precision
from dstrain.engine.start import keep_freed_memory
from dstrain.models.omnet import OmNet
from dstrain.ops import poses
from dstrain.tasks import Step
from dstrain.tasks.registration.task import Registration

CONTENDERS = ("dstrain", "straightforward", "straightforward+allocator")


def pairs(count: int) -> list[Tensor]:
    shapes = SyntheticShapes(count=count)
    return shapes.stack([shapes.sample(index, Draws(index)) for index in range(count)])


def true_overlap(source: Tensor, reference: Tensor, truth: Tensor) -> float:
    near = torch.cdist(poses.move(truth, source), reference) < 0.1
    return torch.cat([near.any(dim=1), near.any(dim=2)]).float().mean().item()


@torch.no_grad()
def weights_that_keep(share: float, source: Tensor, reference: Tensor) -> dict[str, Tensor]:
    torch.manual_seed(0)
    model = OmNet()
    for number in (1, 2):  # the iterations whose logits become masks
        logits = torch.cat(model(source, reference)[number].logits)
        threshold = (logits[..., 1] - logits[..., 0]).quantile(1 - share, interpolation="midpoint")
        model.iterations[number].overlap.bias[1] -= threshold if share < 1 else threshold - 1
    return model.state_dict()


def contend(name: str, weights: Path, args: argparse.Namespace, pipe: Connection) -> None:
    """Answers each request with one update's seconds and loss."""
    if name != "straightforward":
        keep_freed_memory()
    device = torch.device(args.device)
    batch = [part.to(device) for part in pairs(args.batch)]
    model = Registration(OmNet()) if name == "dstrain" else PlainOmNet()
    (model.model.load_state_dict if name == "dstrain" else model.take)(load_file(weights))
    # At a rate of zero the work is the same, and the masks stay as they were set.
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0, fused=True)
    clock = time.process_time if args.cpu_time else time.perf_counter
    pipe.send("ready")
    while pipe.recv():
        start = clock()
        with Precision(args.precision).autocast(device):
            loss = model.loss(batch, Step(0, 0, 0)).total / args.batch if name == "dstrain" else model(*batch)[0]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()  # which waits for a GPU
        pipe.send((clock() - start, value))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--kept", type=float, help="another share of points for the masks to keep; 1 is the worst case")
    parser.add_argument("--peers", nargs="+", choices=CONTENDERS[1:], default=CONTENDERS[1:])
    parser.add_argument("--repeats", type=int, default=3, help="alternating rounds, after one to warm up")
    parser.add_argument("--cpu_time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    kept = args.kept or true_overlap(*pairs(32))
    context, pipes = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as scratch:
        save_file(weights_that_keep(kept, *pairs(args.batch)[:2]), weights := Path(scratch, "weights.safetensors"))
        for name in (CONTENDERS[0], *args.peers):
            pipes[name], theirs = context.Pipe()
            context.Process(target=contend, args=(name, weights, args, theirs), daemon=True).start()
            theirs.close()
        for pipe in pipes.values():
            pipe.recv()
    seconds: dict[str, list[float]] = {name: [] for name in pipes}
    losses = {}
    for _ in range(1 + args.repeats):
        for name, pipe in pipes.items():
            pipe.send(True)
            taken, losses[name] = pipe.recv()
            seconds[name].append(taken)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    print(f"{machine()}; {args.precision}, batch {args.batch}, masks keep {kept:.0%}\n")
    print("| Form | Seconds per update | Against dstrain | Loss |\n|---|---|---|---|")
    for name, pipe in pipes.items():
        print(f"| {name} | {medians[name]:.3f} | {medians[name] / medians['dstrain']:.2f} | {losses[name]:.5f} |")
        pipe.send(False)


if __name__ == "__main__":
    main()

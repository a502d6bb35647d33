"""How long saving holds training up, and how long loading takes: dstrain beside DeepSpeed's own checkpoints.

A model of 302M parameters takes AdamW updates on two ranks. The two sides have their own launches and take turns.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml
from harness import deepspeed_command, machine, run
from torch import nn

SAVES = 3


class Wide(nn.Sequential):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__(*(nn.Linear(width, width) for _ in range(layers)))


class Vectors(torch.utils.data.TensorDataset):
    def __init__(self, width: int) -> None:
        super().__init__(torch.randn(64, width), torch.zeros(64, dtype=torch.long))


def timed(name: str, work: Callable[..., Any]) -> Callable[..., Any]:
    """From the moment when all ranks are ready to that when the slowest is done."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        torch.distributed.barrier()
        began = time.perf_counter()
        result = work(*args, **kwargs)
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 0:
            print(f"\nTIMED {json.dumps([name, time.perf_counter() - began])}", flush=True)
        return result

    return wrapper


def dstrain_side(arguments: list[str]) -> None:
    """The real command, with a clock around the two calls."""
    from dstrain.checkpoint.saver import Saver
    from dstrain.cli.train import main
    from dstrain.solver import run as solver
    from dstrain.solver.callbacks.checkpointing import Checkpointing

    savers, queue_save, save = [], Saver.save, timed("save", Checkpointing.save)

    def note_saver(self: Saver, *args: Any, **kwargs: Any) -> None:
        savers.append(self)
        queue_save(self, *args, **kwargs)

    def save_and_finish(self: Checkpointing, trainer: Any) -> None:
        if trainer.saved_position != trainer.state.position:
            save(self, trainer)
            # Real saves lie minutes apart, so the next one does not find this one still being written.
            timed("background", savers.pop().finish)()

    Saver.save, Checkpointing.save, solver.resume = note_saver, save_and_finish, timed("load", solver.resume)
    main(arguments)


def deepspeed_side(folder: str, stage: int, layers: int, width: int, loading: bool) -> None:
    import deepspeed

    from dstrain.distributed.watchdog import exit_now
    from dstrain.engine.start import start_ranks

    start_ranks()
    model = Wide(layers, width)
    settings = {"train_batch_size": 4, "zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000_000}}
    engine = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters(), fused=True), config=settings
    )[0]
    if loading:
        assert timed("load", engine.load_checkpoint)(folder)[0]
    for _ in range(0 if loading else SAVES):
        engine.backward(engine(torch.randn(2, width, device=engine.device)).square().mean())
        engine.step()
        timed("save", engine.save_checkpoint)(folder)
    exit_now(0)


def launches(side: str, folder: Path, stage: int, layers: int, width: int) -> list[list[str]]:
    """One that saves, and one that starts afresh and loads."""
    if side == "deepspeed":
        tails = [[folder / "run", stage, layers, width, mode] for mode in ("save", "load")]
    else:
        config = {
            "model": {"target": "__main__.Wide", "params": {"layers": layers, "width": width}},
            "dataloader": {"train": {"target": "__main__.Vectors", "params": {"width": width}}, "global_batch_size": 4},
            "solver": {"max_iterations": SAVES, "save_iterations": 1, "precision": "fp32"},
            "deepspeed": f"zero{stage}",
        }
        (folder / "run.yaml").write_text(yaml.safe_dump(config))
        tails = [["--config_file", folder / "run.yaml", "--output", folder, "--auto_resume"]] * 2
    return [deepspeed_command(2, side, *tail, script=Path(__file__)) for tail in tails]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--layers", type=int, default=18)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--folder", help="where to write about 15 GB (default: the temporary folder)")
    options = parser.parse_args()
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        for side in ["dstrain", "deepspeed"] * options.rounds:
            for command in launches(side, Path(scratch), options.stage, options.layers, options.width):
                for line in run(command).splitlines():
                    if line.startswith("TIMED"):
                        name, value = json.loads(line.removeprefix("TIMED"))
                        seconds[side, name].append(value)
            shutil.rmtree(Path(scratch, "run"))
    print(f"{machine()}, ZeRO-{options.stage}")
    for (side, name), values in seconds.items():
        print(
            f"{side:10} {name:11} median {statistics.median(values):6.2f} s  ({' '.join(f'{v:.2f}' for v in values)})"
        )
    for name in ("save", "load"):
        ratio = statistics.median(seconds["dstrain", name]) / statistics.median(seconds["deepspeed", name])
        print(f"{name}: dstrain takes {ratio:.2f} of DeepSpeed's time")


if __name__ == "__main__":
    if not sys.argv[1:2] or not sys.argv[1].startswith("--local_rank"):
        main()
    elif sys.argv[2] == "dstrain":
        dstrain_side(sys.argv[3:])
    else:
        deepspeed_side(sys.argv[3], *map(int, sys.argv[4:7]), sys.argv[7] == "load")

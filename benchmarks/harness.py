"""What the benchmarks share: starting dstrain as a user does, and describing the machine."""

import json
import os
import platform
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[1]


def deepspeed_command(ranks: int, *arguments: object, script: Path = ROOT / "dstrain/train_net.py") -> list[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--quiet", "--num_accelerators", ranks]
    return [str(word) for word in [*launcher, "--master_port", port, script, *arguments]]


def run(command: list[str]) -> str:
    """The command's output. A failure ends the benchmark."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} ended with status {done.returncode}:\n{done.stdout[-4000:]}")
    return done.stdout


def seconds_to_first_update(*arguments: object) -> float:
    """From typing the command to the line that logs update 1."""
    with tempfile.TemporaryDirectory() as scratch:
        command = deepspeed_command(1, *arguments, "--output", scratch, "--log_frequency", 1, "solver.max_iterations=1")
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            moments = [time.perf_counter() for line in process.stdout or [] if line.startswith("step 1/")]
    if process.returncode:
        sys.exit(f"{' '.join(command)} ended with status {process.returncode}.")
    return moments[0] - began


def print_step(step: int, interval: int) -> None:
    """A peer's line for every `interval` updates. Like dstrain's, it follows the update's end on the device."""
    import torch

    if step % interval == 0:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        print(f"step {step}/", flush=True)


def machine() -> str:
    import torch

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else torch.backends.cpu.get_cpu_capability()
    return f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, {device}, torch {torch.__version__}"


@dataclass(frozen=True)
class Result:
    process_seconds: float
    update_seconds: list[float]
    top1: float | None
    data_wait: list[float] = field(default_factory=list)


def train(contender: str, config: dict[str, Any]) -> Result:
    """One whole process. A contender is `dstrain`, or a peer's loop with its switches, such as `timm+tuned`."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "run.yaml")).write_text(yaml.safe_dump(config))
        loop, *switches = contender.split("+")
        began = time.perf_counter()
        if loop != "dstrain":
            output = run(
                [sys.executable, str(ROOT / "benchmarks/peer.py"), str(file), loop, *(f"--{s}" for s in switches)]
            )
            result = json.loads(output.rpartition("\nRESULT")[2].splitlines()[0])
            return Result(time.perf_counter() - began, result["seconds"], result["top1"])
        overrides = ["solver.compile=true"] * ("compiled" in switches)
        command = [sys.executable, "-m", "dstrain", "train"] if "direct" in switches else deepspeed_command(1)
        run([*command, "--config_file", str(file), "--output", scratch, "--log_frequency", "1", *overrides])
        seconds = time.perf_counter() - began
        rows = [json.loads(line) for line in Path(scratch, "run/logs/metrics.jsonl").read_text().splitlines()]
        updates, batch = [row for row in rows if row["split"] == "train"], config["dataloader"]["global_batch_size"]
        durations = [batch / row["samples_per_second"] for row in updates]
        return Result(seconds, durations, rows[-1].get("top1"), [row["data_wait"] for row in updates])

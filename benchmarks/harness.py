"""What the benchmarks share: starting dstrain as a user does, and describing the machine."""

import os
import platform
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def deepspeed_command(ranks: int, *arguments: object, script: Path = ROOT / "dstrain/train_net.py") -> list[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [Path(sys.executable).with_name("deepspeed"), "--quiet", "--num_accelerators", ranks]
    return [str(word) for word in [*launcher, "--master_port", port, script, *arguments]]


def run(command: list[str]) -> str:
    """The command's output. A failure ends the benchmark."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} ended with status {done.returncode}:\n{done.stdout[-4000:]}")
    return done.stdout


def machine() -> str:
    import torch

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else torch.backends.cpu.get_cpu_capability()
    return f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, {device}, torch {torch.__version__}"

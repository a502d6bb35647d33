"""Kill a two-rank run with SIGKILL at random moments, and compare its end with an unbroken run's."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import yaml
from harness import deepspeed_command

IMAGES = {"count": 112, "size": 12, "augment": {"crop_scale": [0.3, 1], "flip": 0.5}}
# A checkpoint of 40 MB after every update keeps a save in flight much of the time.
CONFIG = {
    "task": {"target": "classification", "params": {"mixup_alpha": 0.8}},
    "model": {"target": "convnet", "params": {"widths": [16, 64, 384, 640], "dropout": 0.2}},
    "dataloader": {
        "train": {"target": "synthetic_images", "params": IMAGES},
        "val": {"target": "synthetic_images", "params": {"count": 21, "size": 12, "split": "val"}},
        "global_batch_size": 16,
        "num_workers": 1,
    },
    "solver": {"ema": {"decay": 0.9}, "scheduler": "cosine", "save_iterations": 1, "keep_checkpoints": 2},
    "deepspeed": "zero2",
}
UPDATES_PER_KILL = 1.5


def start(output: Path, name: str, updates: int) -> subprocess.Popen[bytes]:
    flags = ["--config_file", output / "config.yaml", "--output", output, "--name", name, "--auto_resume"]
    command = deepspeed_command(2, *flags, "--log_frequency", 1, "solver.max_iterations", updates)
    with open(output / f"{name}.log", "a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)


def rows(run: Path) -> list[dict[str, float]]:
    lines = (run / "logs/metrics.jsonl").read_text().splitlines()
    return [{key: json.loads(line).get(key) for key in ("step", "split", "loss", "lr", "top1")} for line in lines]


def alive(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    found = []
    for candidate in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(candidate.pid) == process.pid and candidate.status() != psutil.STATUS_ZOMBIE:
                found.append(candidate)
    return found


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Waited in vain for {what}.")
        time.sleep(0.005)


def kill_once(output: Path, updates: int, dice: random.Random, update_seconds: float) -> list[str]:
    """Start the run, let it take up to two updates and part of another, and kill it. Returns what was hit."""
    log, run = output / "killed.log", output / "killed"
    log.touch()
    seen, process = len(log.read_text()), start(output, "killed", updates)
    awaited = dice.choice([0, 1, 1, 2, 2])

    def ready() -> bool:
        news = log.read_text()[seen:]
        return process.poll() is not None or ("Training" in news and news.count("samples/s") >= awaited)

    wait_until(ready, "training to start")
    time.sleep(dice.uniform(0, update_seconds))
    if process.poll() is not None:
        sys.exit(f"The run ended by itself, with status {process.returncode}:\n{log.read_text()[seen:]}")
    hit = ["one rank" if dice.random() < 0.15 else "all processes"]
    if hit == ["one rank"]:
        dice.choice(psutil.Process(process.pid).children()[0].children()).kill()
    else:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    wait_until(lambda: not alive(process), "the last process to end")
    return hit + ["mid-save"] * any(run.rglob("*.partial"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="an empty folder to keep the runs in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        output, updates = options.output or Path(scratch), int(UPDATES_PER_KILL * options.kills) + 12
        output.mkdir(parents=True, exist_ok=True)
        (output / "config.yaml").write_text(yaml.safe_dump(CONFIG))
        if start(output, "unbroken", updates).wait():
            sys.exit((output / "unbroken.log").read_text())
        speed = json.loads((output / "unbroken/summary.json").read_text())["samples_per_second"]
        dice, hits = random.Random(options.seed), Counter[str]()
        for number in range(1, options.kills + 1):
            hits.update(kill_once(output, updates, dice, 1.5 * 16 / speed))
            print(f"kill {number}: {dict(hits)}", flush=True)
        if start(output, "killed", updates).wait():
            sys.exit((output / "killed.log").read_text()[-3000:])
        unbroken, killed = output / "unbroken", output / "killed"
        for name in ("model.safetensors", "ema.safetensors", "best.safetensors"):
            if (unbroken / name).read_bytes() != (killed / name).read_bytes():
                sys.exit(f"{name} differs.")
        trained = [row["step"] for row in rows(killed) if row["split"] == "train"]
        if rows(killed) != rows(unbroken) or trained != list(range(1, updates + 1)):
            sys.exit("metrics.jsonl differs.")
        story = (output / "killed.log").read_text()
        if "is damaged" in story:
            sys.exit("A kill damaged a checkpoint.")
        print(
            f"After {options.kills} kills ({hits['mid-save']} mid-save) and {story.count('Resumed from')} resumes, "
            f"the weights are bit for bit the unbroken run's, and each of {updates} steps is logged once."
        )


if __name__ == "__main__":
    main()

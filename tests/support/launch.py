"""Real launches, and reading what they leave."""

import base64
import copy
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
import yaml
from safetensors.torch import load_file

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.weights import open_weights

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
TRAIN_NET = ROOT / "dstrain/train_net.py"

BASE = {
    "task": {"target": "support.zoo.Troubled"},
    "model": {"target": "support.zoo.Net"},
    "dataloader": {"train": {"target": "support.zoo.Pictures"}, "global_batch_size": 16, "shuffle": False},
    "solver": {"max_iterations": 6, "precision": "fp32", "optimizer": {"target": "sgd", "params": {"lr": 0.1}}},
}
VAL = {"target": "support.zoo.Pictures", "params": {"size": 21, "seed": 1}}
OPTIMIZERS = {
    "sgd": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True},
    "adam": {"lr": 0.003, "weight_decay": 0.01, "eps": 1e-6},
    "adamw": {"lr": 0.003, "weight_decay": 0.1, "betas": [0.8, 0.95], "eps": 1e-6},
    "lars": {"lr": 0.2, "weight_decay": 0.01, "trust_coefficient": 0.05},
    "lamb": {"lr": 0.01, "weight_decay": 0.05},
}
# By default stage 3 keeps small tensors whole and has one sub-group, which would hide most of its workings.
SPLIT = {"stage": 3, "stage3_param_persistence_threshold": 12, "sub_group_size": 300}
LAYOUTS = {
    **{name: name for name in ("zero0", "zero1", "zero2", "zero2_offload", "zero3_offload")},
    "zero1_offload": {"zero_optimization": {"stage": 1, "offload_optimizer": {"device": "cpu"}}},
    "zero3": {"zero_optimization": SPLIT},
}
STAGES = ["zero0", "zero1", "zero2", "zero3"]


def config(layout="zero0", optimizer=None, **changes):
    """The base config, where a keyword such as `solver__ema` sets that key."""
    tree = copy.deepcopy(BASE) | {"deepspeed": copy.deepcopy(LAYOUTS.get(str(layout), layout))}
    if optimizer:
        tree["solver"]["optimizer"] = {"target": optimizer, "params": dict(OPTIMIZERS[optimizer])}
    for key, value in changes.items():
        *parents, last = key.split("__")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = copy.deepcopy(value)
    return tree


@dataclass
class Case:
    config: dict
    flags: list = field(default_factory=list)
    env: dict = field(default_factory=dict)
    folder: str | None = None
    """The run's name, if it is not the case's."""


@dataclass
class Run:
    folder: Path
    status: int = 0
    error: str = ""
    output: str = ""

    def weights(self, name="model"):
        assert self.status == 0, self.error
        return load_file(self.folder / f"{name}.safetensors")

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    def rows(self, split):
        rows = [json.loads(line) for line in (self.folder / "logs/metrics.jsonl").read_text().splitlines()]
        return [row for row in rows if row["split"] == split]

    @property
    def steps(self):
        return sorted(int(path.name.removeprefix("step_")) for path in self.folder.glob("checkpoint/step_*"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(extra=None, gpu=False):
    # TF32 would round fp32 convolutions to ten bits.
    hardware = (
        {"NVIDIA_TF32_OVERRIDE": "0"}
        if gpu
        else {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    )
    python = {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT}", "PYTHONDONTWRITEBYTECODE": ""}
    return os.environ | python | hardware | (extra or {})


def deepspeed(ranks, script=TRAIN_NET):
    return [BIN / "deepspeed", "--quiet", "--num_accelerators", str(ranks), "--master_port", str(free_port()), script]


def node_launcher(ranks):
    """What the deepspeed command starts on each node. Without the command, torch is imported once less."""
    world = base64.urlsafe_b64encode(json.dumps({"localhost": list(range(ranks))}).encode()).decode()
    options = [f"--world_info={world}", "--master_addr=127.0.0.1", f"--master_port={free_port()}", "--quiet"]
    return [sys.executable, "-u", "-m", "deepspeed.launcher.launch", *options]


def arguments(folder, name, case):
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(case.config))
    flags = ["--config_file", folder / f"{name}.yaml", "--output", folder, "--name", case.folder or name, *case.flags]
    return [str(flag) for flag in flags]


def run_cases(folder, ranks, cases, gpu=False, seconds=90):
    """Many runs in one launch, in order. Their faults must be such that every rank raises them."""
    plan = folder / f"plan-{time.monotonic_ns()}.json"
    plan.write_text(json.dumps({name: (arguments(folder, name, case), case.env) for name, case in cases.items()}))
    process = start([*node_launcher(ranks), ROOT / "tests/support/many_runs.py", plan], folder, gpu=gpu)
    status, output = finish(process, seconds + 3 * len(cases))
    assert status == 0, output.rpartition("=== ")[2]
    told = {part.partition("\n")[0]: part for part in output.split("=== ")}
    results = json.loads(plan.with_suffix(".results").read_text())
    return {name: Run(folder / (cases[name].folder or name), **results[name], output=told[name]) for name in cases}


def start(command, cwd, env=None, gpu=False):
    return subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env=environment(env, gpu),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def members(process):
    """The live processes that `process` and its descendants started, orphans included."""
    found = []
    for candidate in psutil.process_iter():
        try:
            if os.getsid(candidate.pid) == process.pid and candidate.status() != psutil.STATUS_ZOMBIE:
                found.append(candidate)
        except (OSError, psutil.Error):
            continue
    return found


def finish(process, seconds=120):
    """The status and output, once every process that holds the pipe has ended. None may be left behind."""
    try:
        output = process.communicate(timeout=seconds)[0]
        wait_for(lambda: not members(process), 10)
    finally:
        for member in members(process):
            member.kill()
    return process.returncode, output


def train(folder, name, case, ranks=None):
    """One run through train_net.py: under the launcher or, without `ranks`, under plain Python."""
    command = deepspeed(ranks) if ranks else [sys.executable, TRAIN_NET]
    status, output = finish(start([*command, *arguments(folder, name, case)], folder, case.env))
    return Run(folder / (case.folder or name), status, output, output)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def read_all(path):
    weights = open_weights(Location.parse(path))
    tensors = {name: torch.empty(shape) for name, shape in weights.shapes.items()}
    for name, tensor in tensors.items():
        middle = tensor.numel() // 3
        weights.read_into(name, 0, tensor.view(-1)[:middle])
        weights.read_into(name, middle, tensor.view(-1)[middle:])
    return tensors


def distance(first, second):
    assert first.keys() == second.keys()
    return torch.stack([(first[name].double() - second[name].double()).abs().max() for name in first]).max().item()


def whole_state(run, step):
    """Every tensor of a run's checkpoint, by its stored name."""
    assert run.status == 0, run.error
    checkpoint = Checkpoint(Location.parse(run.folder / f"checkpoint/step_{step}"))
    state = {name: torch.empty(shape, dtype=checkpoint.dtype(name)) for name, shape in checkpoint.shapes.items()}
    for name, tensor in state.items():
        checkpoint.read_into(name, 0, tensor.view(-1))
    return state

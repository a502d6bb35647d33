"""Two real ranks under each launcher, all of which must learn what a plain loop does."""

import os
import shutil
import signal
import subprocess

import pytest
from support import plain
from support.launch import (
    BIN,
    ROOT,
    TRAIN_NET,
    Case,
    Run,
    arguments,
    config,
    distance,
    finish,
    read_all,
    start,
    wait_for,
)

CASE = Case(config("zero2", "adamw"))
HOSTS = ("10.213.0.1", "10.213.0.2")
# Slurm's commands, as far as launch/slurm.sh uses them.
SRUN = """shift 2
export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 SLURM_NODEID=0 SLURM_STEP_NODELIST=localhost
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!"""


def require_plain_weights(folder, *outcomes):
    assert [status for status, _ in outcomes] == [0] * len(outcomes), outcomes
    told = "".join(output for _, output in outcomes)
    assert (told.count("2 CPU ranks"), told.count("step 6/6")) == (1, 1), told
    assert distance(Run(folder / "run").weights(), plain.train(optimizer="adamw")) < 1e-5


def with_commands(folder, **scripts):
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{BIN}:{os.environ['PATH']}"}


@pytest.fixture
def two_hosts():
    """Network namespaces that are joined to each other, and to nothing else."""
    names = [f"dstrain-{os.getpid()}-{number}" for number in (0, 1)]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
    for name, host in zip(names, HOSTS, strict=True):
        steps += [f"-n {name} address add {host}/30 dev wire", *(f"-n {name} link set {n} up" for n in ("wire", "lo"))]
    if not shutil.which("ip"):
        pytest.skip("needs the ip command")
    try:
        if any(subprocess.run(["ip", *step.split()], capture_output=True).returncode for step in steps):
            pytest.skip("this machine gives no network namespaces")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_a_hostfile_saved_on_windows_across_two_hosts(tmp_path, two_hosts):
    hostfile = tmp_path / "mes nœuds.TXT"
    hostfile.write_bytes(f"\ufeff# two hosts\r\n\r\n{HOSTS[0]} slots=1 \r\n{HOSTS[1]}\tslots=1\r\n".encode())
    command = [ROOT / "launch/hostfile.sh", hostfile, *arguments(tmp_path, "run", CASE)]
    env = with_commands(tmp_path)
    nodes = [start([*host, *command], tmp_path, env | {"NODE_RANK": str(n)}) for n, host in enumerate(two_hosts)]
    wait_for(lambda: any(node.poll() is not None for node in nodes), 180)
    first_to_end, other = sorted(nodes, key=lambda node: node.returncode is None)
    if first_to_end.returncode:  # the other would wait for it in silence
        os.killpg(other.pid, signal.SIGTERM)
        pytest.fail(finish(first_to_end)[1])
    require_plain_weights(tmp_path, *map(finish, nodes))


def test_torchrun(tmp_path):
    launcher = [BIN / "torchrun", "--standalone", "--local_addr", "127.0.0.1", "--nproc_per_node", 2, TRAIN_NET]
    require_plain_weights(tmp_path, finish(start([*launcher, *arguments(tmp_path, "run", CASE)], tmp_path), 240))


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_mpirun(tmp_path):
    allowed = ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"]
    env = dict.fromkeys(allowed, "1") | {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
    command = ["mpirun", "-np", 2, BIN / "dstrain", "train", *arguments(tmp_path, "run", CASE)]
    require_plain_weights(tmp_path, finish(start(command, tmp_path, env), 240))


def test_slurms_variables(tmp_path):
    env = with_commands(tmp_path, srun=SRUN) | {"SLURM_JOB_ID": str(os.getpid())}
    command = [ROOT / "launch/slurm.sh", *arguments(tmp_path, "run", CASE)]
    require_plain_weights(tmp_path, finish(start(command, tmp_path, env), 240))


@pytest.mark.parametrize(
    ("status", "state", "requeued"), [(143, "RUNNING", True), (143, "COMPLETING", False), (1, "RUNNING", False)]
)
def test_the_slurm_script_outlasts_a_signal_and_requeues_only_a_saved_run(tmp_path, status, state, requeued):
    scripts = {"srun": f"kill -TERM $PPID; exit {status}", "squeue": f"echo {state}", "scontrol": 'echo "$@"'}
    env = with_commands(tmp_path, **scripts) | {"SLURM_JOB_ID": "7"}
    assert finish(start([ROOT / "launch/slurm.sh"], tmp_path, env)) == (status, "requeue 7\n" * requeued)


def test_num_gpus_checks_both_ranks_and_then_saves_on_a_signal(tmp_path):
    case = Case(config("zero3", solver__max_iterations=100_000), ["--num_gpus", 2, "--test_gpu", "--log_frequency", 1])
    process = start([BIN / "dstrain", "train", *arguments(tmp_path, "run", case)], tmp_path, {"SLOW": "0.05"})
    metrics = tmp_path / "run/logs/metrics.jsonl"
    wait_for(lambda: process.poll() is not None or (metrics.exists() and metrics.read_text().count("\n") > 1), 240)
    process.send_signal(signal.SIGUSR1)
    (status, output), run = finish(process), Run(tmp_path / "run")
    assert (status, run.summary["status"]) == (143, "stopped"), output
    assert distance(read_all(run.folder), plain.train(steps=run.steps[-1])) < 1e-4
    checks = [line for line in output.splitlines() if " rank " in line[:12]]
    assert [line.split()[:4] for line in checks] == [
        ["ok", "rank", rank, check] for rank in "01" for check in ("products", "all-reduce")
    ]

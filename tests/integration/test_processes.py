"""Signals, failing ranks, full disks and second jobs, each through train_net.py and the real launcher."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import plain, zoo
from support.launch import (
    BIN,
    ROOT,
    TRAIN_NET,
    VAL,
    Case,
    Run,
    arguments,
    config,
    deepspeed,
    distance,
    finish,
    free_port,
    read_all,
    start,
    train,
    wait_for,
)

ENDLESS = config("zero2", solver__max_iterations=100_000, solver__save_iterations=100_000, dataloader__num_workers=1)


def start_training(folder, settings=ENDLESS):
    process = start(
        [*deepspeed(2), *arguments(folder, "run", Case(settings, ["--log_frequency", 1]))], folder, {"SLOW": "0.05"}
    )
    metrics = folder / "run/logs/metrics.jsonl"
    wait_for(lambda: process.poll() is not None or (metrics.exists() and metrics.read_text().count("\n") > 1))
    return process


@pytest.mark.parametrize(
    ("number", "receiver"),
    [
        (signal.SIGTERM, "command"),
        (signal.SIGTERM, "launcher"),
        (signal.SIGTERM, "group"),
        (signal.SIGINT, "group"),
        (signal.SIGUSR1, "group"),
    ],
)
def test_a_signal_saves_and_leaves_no_process(tmp_path, number, receiver):
    process = start_training(tmp_path)
    if receiver == "group":
        os.killpg(process.pid, number)
    else:
        (process if receiver == "command" else psutil.Process(process.pid).children()[0]).send_signal(number)
    output, run = finish(process, 25)[1], Run(tmp_path / "run")
    assert run.summary["status"] == "stopped", output
    assert run.steps == [run.summary["step"]] == [run.rows("train")[-1]["step"]]
    assert distance(read_all(run.folder), plain.train(steps=run.steps[0])) < 1e-4


def test_a_signal_to_one_rank_during_evaluation_gives_status_143(tmp_path):
    settings = config("zero3", dataloader__val=VAL, dataloader__eval_batch_size=2)
    run = train(tmp_path, "run", Case(settings, env={"FAULT": "SIGINT 1 evaluation 2"}), ranks=2)
    assert (run.status, run.steps, run.rows("val")) == (143, [3], [])
    assert "Traceback" not in run.output


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("raise 1", ["Rank 1 failed", "ValueError: the user's code broke"]),
        ("SIGKILL 1", ["Rank 1 died or froze"]),
        ("SIGKILL 0", ["Rank 0 died or froze"]),
        ("hang 1", ["The job stalled", "Rank 1 is furthest behind", "time.sleep(600)"]),
    ],
)
def test_a_failing_rank_ends_the_job_with_its_error(tmp_path, fault, told):
    settings = config("zero2", solver__stall_timeout=4, dataloader__num_workers=1)
    run = train(tmp_path, "run", Case(settings, env={"FAULT": f"{fault} update 5", "SLOW": "0.2"}), ranks=2)
    assert run.status not in (0, 2, 143)
    assert all(run.output.count(words) == 1 for words in told), run.output
    assert "Connection" not in run.output
    assert run.steps == [3]
    assert fault == "SIGKILL 0" or run.summary["status"] == "failed"


def test_two_jobs_cannot_write_one_folder(tmp_path):
    first = start_training(tmp_path)
    second = train(tmp_path, "second", Case(ENDLESS, ["--auto_resume"], folder="run"))
    assert first.poll() is None
    first.terminate()
    finish(first)
    assert (second.status, len(second.output.splitlines())) == (2, 1)
    assert "in use by another job" in second.output


def in_private_mount(path, size, command):
    """Run `command` with a small disk of its own at `path`, which no other process sees."""
    script = f'mount -t tmpfs -o size={size} tmpfs "$0" && "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, path, *command]


@pytest.fixture
def private_mounts(tmp_path):
    try:
        subprocess.run([str(word) for word in in_private_mount(tmp_path, "1m", ["true"])], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this machine gives no mount namespace")


def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint(tmp_path, private_mounts):
    (tmp_path / "disk").mkdir()
    settings = config(
        "zero2", "adamw", model="support.zoo.WideNet", solver__save_iterations=2, solver__keep_checkpoints=1
    )
    training = [*deepspeed(2), *arguments(tmp_path, "run", Case(settings, ["--output", "disk"]))]
    then_copy = ["sh", "-c", '"$@"; status=$?; cp -r disk/run .; exit $status', "sh", *training]
    status, output = finish(start(in_private_mount(tmp_path / "disk", "20m", then_copy), tmp_path))
    assert status == 1
    assert output.count("step_4 failed") == output.count("No space left on device") == 1, output
    assert os.listdir(tmp_path / "run/checkpoint") == ["step_2"]
    assert distance(read_all(tmp_path / "run"), plain.train(plain.fresh(zoo.WideNet), "adamw", steps=2)) < 1e-4


def two_nodes(folder, wrap=lambda command: command):
    (folder / "hostfile").write_text("first slots=1\nsecond slots=1\n")
    launcher = [
        BIN / "deepspeed",
        "--hostfile",
        "hostfile",
        "--no_ssh",
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
    ]
    flags = arguments(folder, "run", Case(config("zero3", "adamw"), ["--output", folder / "runs"]))
    first = start([*launcher, "--node_rank", 0, TRAIN_NET, *flags], folder)
    second = start(wrap([*launcher, "--node_rank", 1, TRAIN_NET, *flags]), folder)
    return finish(first), finish(second)


def test_nodes_without_a_shared_disk_find_out_at_the_start(tmp_path, private_mounts):
    (tmp_path / "runs").mkdir()
    (first_status, output), (second_status, _) = two_nodes(
        tmp_path, lambda command: in_private_mount(tmp_path / "runs", "1m", command)
    )
    assert first_status == second_status == 2
    assert "is not shared: rank 1" in output


def test_a_run_survives_kills_at_random_moments(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/kill_storm.py", "--kills", 3, "--output", tmp_path]
    status, output = finish(start(command, tmp_path), 300)
    assert status == 0, output
    assert "bit for bit" in output

"""Runs whose folder is in S3, against a moto server on this machine."""

import json
import subprocess
import sys
import urllib.request

import pytest
import s3fs
from safetensors.torch import load
from support import plain
from support.launch import (
    VAL,
    Case,
    arguments,
    config,
    deepspeed,
    distance,
    finish,
    free_port,
    run_cases,
    start,
    train,
    wait_for,
)

SETTINGS = config("zero3", "adamw", dataloader__val=VAL, solver__save_iterations=2, solver__keep_checkpoints=1)


class Store:
    def __init__(self, folder):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "dummy-id",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
        self.server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def make_bucket(self):
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(urllib.request.Request(f"{self.url}/bucket", method="PUT"))
        except OSError:
            return None


@pytest.fixture
def store(tmp_path, monkeypatch):
    store = Store(tmp_path)
    for name, value in store.env.items():
        monkeypatch.setenv(name, value)
    try:
        wait_for(store.make_bucket)
        store.fs = s3fs.S3FileSystem(endpoint_url=store.url, use_listings_cache=False, skip_instance_cache=True)
        yield store
    finally:
        store.server.kill()
        store.server.wait()


def test_a_run_stops_resumes_and_is_fine_tuned_from_a_store(tmp_path, store):
    remote = ["--output", "s3://bucket/runs", "--log_frequency", 1]
    store.fs.pipe("bucket/runs/run/checkpoint/step_99/rank0-0-unfinished.safetensors", b"")
    store.fs.pipe("bucket/runs/run/.lock", b"process 1 on a node that died\n")
    still = config(solver__optimizer__params={"lr": 0}, solver__max_iterations=1, seed=5)
    cases = {
        "stopped": Case(SETTINGS, remote, {"FAULT": "SIGTERM 1 update 5"}, "run"),
        "refused": Case(SETTINGS, remote, folder="run"),
        "resumed": Case({}, [*remote, "--resume_name", "run", "deepspeed", "zero1"], folder="run"),
        "from-run": Case(still, ["--load_path", "s3://bucket/runs/run"]),
        "from-file": Case(still, ["--load_path", "s3://bucket/runs/run/model.safetensors"]),
    }
    runs, expected = run_cases(tmp_path, 2, cases), plain.train(optimizer="adamw")
    assert [run.status for run in runs.values()] == [143, 2, 0, 0, 0]
    files = {
        path.removeprefix("bucket/runs/run/"): data
        for path, data in store.fs.cat("bucket/runs/run", recursive=True, on_error="omit").items()
    }
    assert distance(load(files["model.safetensors"]), expected) < 1e-5
    assert distance(runs["from-run"].weights(), expected) == distance(runs["from-file"].weights(), expected) < 1e-5
    rows = [json.loads(line) for line in files["logs/metrics.jsonl"].splitlines()]
    assert [row["step"] for row in rows if row["split"] == "train"] == [1, 2, 3, 4, 5, 6]
    summary = json.loads(files["summary.json"])
    assert summary["status"] == "finished"
    assert {name.split("/")[1] for name in files if name.startswith("checkpoint/")} == {
        "step_6",
        f"step_{summary['best']['step']}",
    }
    assert not [name for name in files if name.startswith(".")]
    assert not any(b"dummy-secret" in data for data in files.values())
    assert not (tmp_path / "run").exists()


def test_a_second_job_is_kept_out_and_a_store_that_goes_away_ends_the_first(tmp_path, store):
    case = Case(SETTINGS, ["--output", "s3://bucket/runs", "--auto_resume", "solver.max_iterations", 100_000])
    first = start([*deepspeed(2), *arguments(tmp_path, "run", case)], tmp_path, {"SLOW": "0.3"})
    wait_for(lambda: first.poll() is not None or store.fs.glob("bucket/runs/run/checkpoint/*/manifest.json"))
    second = train(tmp_path, "run", case)
    store.server.kill()
    status, output = finish(first, 240)
    assert (second.status, "in use by another job" in second.output) == (2, True)
    assert status == 1
    assert "s3://bucket/runs/run/checkpoint" in output
    assert "Traceback" not in output

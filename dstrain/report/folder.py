"""A run's folder: its lock, and the files that describe the run. Only rank 0 writes them."""

import json
import logging
import math
import os
import platform
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch

from dstrain import __version__
from dstrain.checkpoint.export import WEIGHT_FILES, weight_files
from dstrain.checkpoint.ledger import Ledger
from dstrain.checkpoint.location import Location
from dstrain.checkpoint.lock import Lock, lock_folder
from dstrain.checkpoint.saved_config import CONFIG, ENVIRONMENT, INPUTS, SUMMARY
from dstrain.checkpoint.store import CheckpointStore
from dstrain.config.saved_form import saved_tree
from dstrain.config.schema import Config
from dstrain.config.secrets import hide_secrets
from dstrain.config.yaml_text import dump_yaml
from dstrain.distributed import ranks
from dstrain.distributed.failure import Failure
from dstrain.errors import RunError, UserError, name_some
from dstrain.report.console import LOGGER, Formatter
from dstrain.tasks.services import Inputs

METRICS, _LOG = "logs/metrics.jsonl", "logs/log.txt"
_RECORDS = (
    *(CONFIG, ENVIRONMENT, INPUTS, SUMMARY, METRICS, _LOG),
    *(f"configs/{name}.json" for name in ("classes", "deepspeed", "plan", "trackers")),
)
_SHARED_DISK_SECONDS = 5


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignores a full disk here. The next write of metrics or of a checkpoint reports it once."""


class RunFolder:
    """Locks a run's folder and writes its config, logs and summary.

    An object store cannot append to a file, so there the logs are written to the temporary folder `local` and then
    uploaded. On rank 0, `location` refuses to replace any file that the run did not make.
    """

    def __init__(self, location: Location) -> None:
        self.location, self.store = location, CheckpointStore(location)
        self.local = Path(location.path)
        self._lock: Lock | None = None
        self._ledger: Ledger | None = None
        self._staging: tempfile.TemporaryDirectory[str] | None = None
        self._log: logging.Handler | None = None
        # The log file waits for `begin`, so that a start that is refused changes nothing.
        self._early = BufferingHandler(capacity=10_000)
        LOGGER.addHandler(self._early)
        self._uploaded: dict[Path, tuple[int, int]] = {}
        found: tuple[list[int], bool] = self._claim() if ranks.rank() == 0 else ([], False)
        self.steps, self.holds_a_run = ranks.from_first(found)
        """The steps of its checkpoints, newest first, and whether it holds checkpoints or weights."""
        self.require_free(_RECORDS)

    def require_free(self, patterns: Sequence[str]) -> None:
        """Raises an error if a file that the run did not make matches a glob pattern. All ranks must call it."""
        if problem := ranks.from_first(self._ledger and self._ledger.conflict(patterns)):
            self.close()
            raise UserError(problem)

    def local_file(self, name: str) -> Path:
        """Returns the local path at which to write a file of the run. For a store, it is uploaded with the logs."""
        (self.location / name).claim()
        return self.local / name

    def require_ready_to_train(self, resume: bool) -> None:
        """Raises an error if training would overwrite a run or a user's files, or if a rank cannot see the folder."""
        if self.holds_a_run and not resume:
            remedy = "Continue that with --auto_resume, or choose another --name."
            raise UserError(f"{self.location} is already in use: it holds a run. {remedy}")
        if self.holds_a_run and not self.steps:
            raise UserError(f"{self.location} holds weights but no checkpoint to go on from. Choose another --name.")
        self.require_free([*WEIGHT_FILES, "curves.png", "images/*_step_*.png"])
        if ranks.world_size() > 1:
            self._require_shared()

    def _require_shared(self) -> None:
        token = ranks.from_first(uuid.uuid4().hex)
        probe = replace(self.location, guard=None) / f".probe-{token}"
        if ranks.rank() == 0:
            probe.replace(b"")
        ranks.barrier()
        deadline = time.monotonic() + _SHARED_DISK_SECONDS
        while not (seen := probe in self.location.children()) and time.monotonic() < deadline:
            time.sleep(0.2)
        blind = ranks.gather_objects(None if seen else f"rank {ranks.rank()} on {socket.gethostname()}")
        if ranks.rank() == 0:
            probe.remove()
        if who := name_some(list(filter(None, blind))):
            raise UserError(
                f"{self.location} is not shared: {who} cannot see what rank 0 writes there, so the run could never "
                "resume.\nGive --output a shared disk, or an address such as s3://bucket/runs."
            )

    def begin(self, config: Config, deepspeed_json: Any, inputs: Inputs, step: int, evaluated_step: int) -> None:
        """Writes the files that describe the run, and drops the metrics that an earlier start logged after `step`."""
        if ranks.rank() != 0:
            return
        self.store.sweep()
        self._write(ENVIRONMENT, json.dumps(_environment(), indent=2))
        for name, text in model_description(config, inputs).items():
            self._write(name, text)
        self._write("configs/deepspeed.json", json.dumps(hide_secrets(deepspeed_json), indent=2))
        limits = {"train": step, "val": evaluated_step or -1}
        kept = [row for row in self.read_metrics() if row["step"] <= limits.get(row["split"], step)]
        self._write(METRICS, "".join(json.dumps(row) + "\n" for row in kept))
        self.write_summary({"status": "running", "step": step})
        if self._log:  # a second try, after the first ran out of memory
            return
        self._log = _LogFile(self.local_file(_LOG), encoding="utf-8")
        self._log.setFormatter(Formatter("%(asctime)s %(label)s%(message)s", "%Y-%m-%d %H:%M:%S"))
        LOGGER.removeHandler(self._early)
        for record in self._early.buffer:
            self._log.handle(record)
        LOGGER.addHandler(self._log)
        self.flush_logs()

    def read_metrics(self) -> list[dict[str, Any]]:
        """Returns the logged rows, except a line that a kill has left incomplete."""
        path, rows = self.local / METRICS, []
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with suppress(ValueError):
                rows.append(json.loads(line))
        return rows

    def append_metrics(self, row: dict[str, Any]) -> None:
        with _writing(self.local / METRICS), open(self.local_file(METRICS), "a") as file:
            file.write(json.dumps(_finite(row)) + "\n")

    def read_summary(self) -> dict[str, Any]:
        return dict(json.loads(path.read_text())) if (path := self.local / SUMMARY).exists() else {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        self._write(SUMMARY, json.dumps(_finite(summary), indent=2) + "\n")

    def flush_logs(self) -> None:
        """Checks that this job still holds the lock, and syncs the logs to disk or uploads them."""
        if not self._lock:
            return
        self._lock.check()
        if self.location.is_local:
            if (self.local / METRICS).exists():
                with open(self.local / METRICS, "a") as file:
                    os.fsync(file.fileno())
            return
        for path in self.local.rglob("[!.]*"):
            if path.is_file() and self._uploaded.get(path) != (stamp := (path.stat().st_mtime_ns, path.stat().st_size)):
                (self.location / path.relative_to(self.local).as_posix()).replace(path.read_bytes())
                self._uploaded[path] = stamp

    def record_failure(self, failure: Failure) -> None:
        if self._log:
            step = max([row["step"] for row in self.read_metrics()] + self.store.steps(), default=0)
            self.write_summary(self.read_summary() | {"status": "failed", "step": step, "error": failure.message})
        self.close()

    def close(self) -> None:
        self.flush_logs()
        LOGGER.removeHandler(self._early)
        if self._log:
            LOGGER.removeHandler(self._log)
            self._log.close()
        if self._lock:
            self._lock.release()
            self._lock = None
        if self._staging:
            self._staging.cleanup()

    def _claim(self) -> tuple[list[int], bool]:
        try:
            self._lock = lock_folder(self.location)
            steps = self.store.steps()
            has_weights = any(weight_files(self.location / f"{name}.safetensors") for name in ("model", "best", "ema"))
            self._ledger = Ledger(self.location)
            self.location = replace(self.location, guard=self._ledger)
        except UserError:
            raise
        except Exception as error:  # each store's client has errors of its own
            raise UserError(f"Cannot write to {self.location}: {error}") from None
        if not self.location.is_local:
            self._staging = tempfile.TemporaryDirectory(prefix="dstrain-run-")
            self.local = Path(self._staging.name)
            for name in (METRICS, _LOG, SUMMARY):
                if (self.location / name).exists() and self._ledger.may_change(self.location / name):
                    Location.parse(self.local / name).replace((self.location / name).read())
        return steps, bool(steps or has_weights)

    def _write(self, name: str, text: str) -> None:
        with _writing(self.local / name):
            Location.parse(self.local_file(name)).replace(text.encode())


def model_description(config: Config, inputs: Inputs) -> dict[str, str]:
    """Returns the names and contents of the files from which a run's model can be rebuilt."""
    classes = json.dumps(inputs.classes, indent=2, ensure_ascii=False)
    return {
        CONFIG: dump_yaml(saved_tree(config)),
        INPUTS: json.dumps(asdict(inputs), ensure_ascii=False),
    } | ({"configs/classes.json": classes} if inputs.classes else {})


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. Earlier checkpoints are intact.") from None


def _finite(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, by None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _environment() -> dict[str, Any]:
    """Returns the versions and hardware. Environment variables are left out, since any might hold a credential."""
    return {
        "dstrain": __version__,
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "deepspeed", "timm")},
        "platform": platform.platform(),
        "device": torch.cuda.get_device_name() if torch.cuda.is_initialized() else platform.machine(),
        "ranks": ranks.world_size(),
        "threads": torch.get_num_threads(),
    }

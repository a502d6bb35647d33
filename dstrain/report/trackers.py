"""Weights & Biases and MLflow, each set up by its own environment variables. A resumed run continues its record."""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.saved_config import saved_settings
from dstrain.config.secrets import leaves
from dstrain.errors import UserError
from dstrain.report.folder import RunFolder

RUN_IDS = "configs/trackers.json"
PROJECT = "dstrain"
CLOSING_SECONDS = 60

log = logging.getLogger(__name__)


class Wandb:
    def __init__(self, folder: RunFolder, config: dict[str, Any], run_id: str | None) -> None:
        import wandb

        self._wandb, self._alone = wandb, wandb.run is None
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", folder.location.name),
            dir=os.environ.get("WANDB_DIR", folder.local if folder.location.is_local else None),
            id=run_id,
            resume="allow" if run_id else None,
            reinit="create_new",
            # Its metadata holds the command line, and so any credential in an override.
            settings=wandb.Settings(x_disable_meta=True, console="off", quiet=True),
        )
        self._run.config.update(config, allow_val_change=True)
        # wandb's step cannot go back, but a resumed run repeats the updates since its checkpoint.
        self._run.define_metric("*", step_metric="step")
        self.run_id: str = self._run.id

    def record(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values | {"step": step})

    def close(self, status: str) -> None:
        self._run.finish(exit_code={"finished": 0, "stopped": 143}.get(status, 1))
        if self._alone:
            self._wandb.teardown()


class Mlflow:
    def __init__(self, folder: RunFolder, config: dict[str, Any], run_id: str | None) -> None:
        import mlflow

        # The light client has no database, so without a server the records go to files.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        self._entities = mlflow.entities
        self._client = client = mlflow.MlflowClient(None if mlflow.is_tracking_uri_set() else os.path.abspath("mlruns"))
        if run_id:
            with suppress(mlflow.MlflowException):  # it may have been deleted, or be on another server
                client.update_run(run_id, status="RUNNING")
                self.run_id = run_id
                return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        self.run_id = client.create_run(experiment, run_name=folder.location.name).info.run_id
        params = [self._entities.Param(_mlflow_name(key), str(value)[:6000]) for key, value in leaves(config)]
        client.log_batch(self.run_id, params=params)

    def record(self, step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        metrics = [self._entities.Metric(_mlflow_name(name), value, now, step) for name, value in values.items()]
        self._client.log_batch(self.run_id, metrics)

    def close(self, status: str) -> None:
        self._client.set_terminated(self.run_id, {"finished": "FINISHED", "stopped": "KILLED"}.get(status, "FAILED"))


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)


class Trackers:
    """Sends metrics to the trackers from a thread. A tracker that fails is dropped, so that it cannot end the run."""

    def __init__(self, names: Sequence[str], folder: RunFolder) -> None:
        config = saved_settings(Location.parse(folder.local))
        ids_file = folder.location / RUN_IDS
        ids = json.loads(ids_file.read()) if folder.steps and ids_file.exists() else {}
        self._open: dict[str, Wandb | Mlflow] = {}
        self._sender = ThreadPoolExecutor(1, "dstrain-trackers")
        for name in names:
            try:
                self._open[name] = (Wandb if name == "wandb" else Mlflow)(folder, config, ids.get(name))
            except Exception as error:  # each client has errors of its own
                self.close("failed")
                raise UserError(f"--{name}: {error}") from None
        ids_file.replace(json.dumps(ids | {name: tracker.run_id for name, tracker in self._open.items()}).encode())

    def record(self, step: int, values: dict[str, float]) -> None:
        self._sender.submit(self._call_each, lambda tracker: tracker.record(step, values))

    def close(self, status: str) -> None:
        closing = self._sender.submit(self._call_each, lambda tracker: tracker.close(status))
        if late := wait([closing], CLOSING_SECONDS).not_done:
            names = " or ".join(self._open)
            log.warning(f"{names} has not answered for {CLOSING_SECONDS} s, and lacks the last points.")
        self._sender.shutdown(wait=not late, cancel_futures=True)

    def _call_each(self, call: Callable[[Wandb | Mlflow], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                call(tracker)
            except Exception as error:
                del self._open[name]
                log.warning(f"--{name} failed, and the run goes on without it: {error}")

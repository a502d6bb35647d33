"""The Python API in this very process, as in a notebook, and what is built on a run: trackers, ONNX, the example."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file
from support import plain, zoo
from support.launch import ROOT, Run, config, distance
from support.self_supervised import saved_state

import dstrain
from dstrain.cli import export
from dstrain.data.images.cache import PixelCache
from dstrain.engine import doctor
from dstrain.errors import STOP_SIGNALS, RunError, UserError
from dstrain.report import trackers
from dstrain.tasks.classification import Classification


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setattr(
        "dstrain.solver.callbacks.logging.draw_curves", lambda rows, path: None
    )  # it takes longer than these runs


@pytest.fixture
def leaves_nothing_behind():
    def state():
        children = {child.pid for child in psutil.Process().children()}
        handlers = [signal.getsignal(number) for number in STOP_SIGNALS]
        return set(threading.enumerate()), children, handlers, "RANK" in os.environ, list(sys.path)

    before = state()
    yield
    assert state() == before


def test_objects_are_trained_twice_as_a_plain_loop_would(leaves_nothing_behind):
    names = []
    for layout in ("zero3", "zero0"):
        model, settings = plain.fresh(zoo.Net), config(layout, "adamw", dataloader__num_workers=1)
        result = dstrain.train(settings, model=model, train_set=zoo.Pictures(), val_set=zoo.Pictures(21, 1))
        assert distance(model.state_dict(), plain.train(optimizer="adamw")) < 1e-5
        names.append(os.path.basename(result.folder))
    images, labels = zoo.Pictures(21, 1).images, zoo.Pictures(21, 1).labels
    assert result.metrics["loss"] == pytest.approx(torch.nn.functional.cross_entropy(model(images), labels).item())
    assert (names, [row["split"] for row in result.history()]) == (["run", "run-2"], ["val", "train", "val"])
    with pytest.raises(UserError, match="it was a Python object"):
        dstrain.load_model(result.folder)


def test_a_run_is_evaluated_and_loaded():
    result = dstrain.train("demo", {"solver.max_iterations": 2, "model.params.widths": (4, 4)}, name="digits")
    assert dstrain.evaluate(result.folder) == result.metrics
    assert (
        distance(dstrain.load_model(result.folder).state_dict(), load_file(f"{result.folder}/model.safetensors")) == 0
    )


def test_a_model_from_the_working_directory_is_loaded(tmp_path, leaves_nothing_behind):
    (tmp_path / "own_net.py").write_text("from support.zoo import Net\n")
    folder = dstrain.train(config(model="own_net.Net")).folder
    del sys.modules["own_net"]
    assert distance(dstrain.load_model(folder).state_dict(), plain.train()) < 1e-5


@pytest.mark.parametrize(("epochs", "decoded"), [(1, 0), (2, 32)])
def test_only_images_that_are_read_again_are_cached(epochs, decoded, monkeypatch):
    stored = set()
    monkeypatch.setattr(PixelCache, "put", lambda cache, index, image: stored.add(index))
    images = {"target": "synthetic_images", "params": {"count": 32, "size": 4}}
    loader = {"train": images, "val": images, "global_batch_size": 16, "num_workers": 0}
    dstrain.train("demo", {"dataloader": loader, "solver.max_epochs": epochs})
    assert len(stored) == decoded


def test_mocos_key_encoder_keeps_the_statistics_that_are_frozen():
    result = dstrain.train("demo/moco", {"solver.max_iterations": 2, "solver.freeze": "model.blocks.0"})
    state = saved_state(Run(Path(result.folder)), step=2)
    assert [bool(state[f"key.model.blocks.{n}.1.running_mean"].any()) for n in (0, 1)] == [False, True]


class Interrupted(Classification):
    def before_update(self, micro_batches, step):
        if step.index == 1:
            signal.raise_signal(signal.SIGINT)


class Broken(Classification):
    def after_update(self, step, weights):
        if step.index == 4:
            raise ZeroDivisionError("the user's code broke")


def test_an_interrupt_saves_and_the_next_call_goes_on(leaves_nothing_behind):
    with pytest.raises(KeyboardInterrupt, match="auto_resume"):
        dstrain.train(config(), task=Interrupted)
    assert os.listdir("OUTPUT/run/checkpoint") == ["step_2"]
    result = dstrain.train(config(), task=Interrupted, auto_resume=True)
    assert distance(load_file(f"{result.folder}/model.safetensors"), plain.train()) < 1e-5


def test_errors_are_raised_and_the_folder_is_free_again(leaves_nothing_behind, tmp_path):
    with pytest.raises(UserError, match="Did you mean 'max_epochs'"):
        dstrain.train(config(), {"solver.max_epoch": 1})
    with pytest.raises(UserError, match="Did you mean 'auto_resume'"):
        dstrain.train(config(), autoresume=True)
    with pytest.raises(ZeroDivisionError) as kept:  # a notebook keeps the traceback too
        dstrain.train(config("zero2", dataloader__num_workers=1), task=Broken)
    assert kept.traceback and not psutil.Process().children()
    assert json.loads((tmp_path / "OUTPUT/run/summary.json").read_text())["status"] == "failed"
    assert dstrain.train(config(), auto_resume=True, accept_changes=True).summary["step"] == 6


def test_the_detector_example_learns(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT / "examples")
    assert len((ROOT / "examples/detector.py").read_text().splitlines()) < 80
    smaller = {"solver.max_iterations": 100, "dataloader.val.params.count": 20}
    assert dstrain.train("detector.yaml", smaller, output=tmp_path).metrics["f1"] > 0.5


@pytest.fixture
def offline(monkeypatch, tmp_path):
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    folders = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    files = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (quiet | folders | files | {"DO_NOT_TRACK": "true"}).items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("wandb")
    return pytest.importorskip("mlflow").MlflowClient()


def wandb_points(file):
    """Records follow a header of 7 bytes, each after 7 of its own. A short run's file is one block of them."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = file.read_bytes()[7:]
    while content:
        end = 7 + int.from_bytes(content[4:6], "little")
        record, content = Record.FromString(content[7:end]), content[end:]
        if record.HasField("history"):
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


class Secretive(Interrupted):
    def __init__(self, model, api_key: str):
        super().__init__(model)


def test_the_trackers_get_every_point_of_a_resumed_run_and_no_credential(offline, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["dstrain", "task.params.api_key=hunter2"])
    flags = {"wandb": True, "mlflow": True, "log_frequency": 1, "auto_resume": True}
    with pytest.raises(KeyboardInterrupt):
        dstrain.train(config(), {"task.params.api_key": "hunter2"}, task=Secretive, **flags)
    result = dstrain.train(config(), {"task.params.api_key": "hunter2"}, task=Secretive, **flags)
    losses = [(row["step"], row["loss"]) for row in result.history()]
    assert len(losses) == 6

    (run,) = offline.search_runs([offline.get_experiment_by_name("dstrain").experiment_id])
    assert (run.info.status, run.data.params["solver.optimizer.params.lr"]) == ("FINISHED", "0.1")
    assert [(point.step, point.value) for point in offline.get_metric_history(run.info.run_id, "train/loss")] == losses
    files = sorted(tmp_path.glob("OUTPUT/run/wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert [(point["step"], point["train/loss"]) for file in files for point in wandb_points(file)] == losses
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_tracker_that_fails_costs_no_run(offline, monkeypatch, capsys):
    monkeypatch.setattr(trackers.Mlflow, "record", lambda *arguments: 1 / 0)
    assert dstrain.train(config(), mlflow=True, log_frequency=1).summary["status"] == "finished"
    assert capsys.readouterr().err.count("--mlflow failed") == 1


def test_onnx_gives_the_averaged_models_outputs_at_any_batch_size():
    onnxruntime = pytest.importorskip("onnxruntime")
    tiny = {"widths": [8], "depths": [1], "kernels": [7]}
    settings = {"model.params": tiny, "solver.max_iterations": 3, "solver.ema.decay": 0.5, "dataloader.val": None}
    run = dstrain.train("demo/replknet", settings).folder
    export.main([run, "model.onnx", "--ema"])
    session, images = onnxruntime.InferenceSession("model.onnx"), torch.randn(5, 1, 32, 32)
    found = session.run(["output"], {"input": images.numpy()})[0]
    with torch.no_grad():
        assert np.abs(found - dstrain.load_model(run, f"{run}/ema.safetensors")(images).numpy()).max() < 1e-5
        assert np.abs(found - dstrain.load_model(run)(images).numpy()).max() > 1e-3
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list("0123456789")
    with pytest.raises(UserError, match="add --force"):
        export.main([run, "model.onnx"])
    with pytest.raises(UserError, match="does not take 3x32x32"):
        export.main([run, "other.onnx", "--input", "3x32x32"])


def test_doctor_finds_a_device_that_miscalculates(monkeypatch):
    assert doctor.matrix_products(torch.device("cpu")).state == "ok"
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.mm(a, b).index_fill(0, torch.tensor(9), 65))
    assert doctor.matrix_products(torch.device("cpu")).state == "FAIL"


@pytest.mark.gpu
def test_doctor_passes_a_gpu():
    device = torch.device("cuda", 0)
    assert [check(device).state for check in (doctor.devices, doctor.matrix_products)] == ["ok", "ok"]


class Headless(Classification):
    def __init__(self, model, new_head=False):
        model[1] = torch.nn.Sequential(torch.nn.Linear(4, 2)) if new_head else torch.nn.Identity()
        super().__init__(model)


def test_a_model_gets_the_trained_weights_though_the_task_drops_its_head():
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Linear(4, 2))
    data, head = [(torch.ones(2) * n, n % 2) for n in range(8)], model[1].weight.clone()
    settings = {"dataloader": {"global_batch_size": 4, "num_workers": 0}, "solver": {"max_epochs": 1}}
    result = dstrain.train(settings, model=model, train_set=data, task=Headless)
    assert torch.equal(model[0].weight, load_file(Path(result.folder, "model.safetensors"))["0.weight"])
    assert torch.equal(model[1].weight, head)
    with pytest.raises(RunError, match=r"1\.0\.weight in place of 1\.weight"):
        dstrain.train(settings, {"task.params.new_head": True}, model=model, train_set=data, task=Headless)

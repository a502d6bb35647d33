"""The command line as a user meets it."""

import json
import os
import pty
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from support.launch import (
    BIN,
    ROOT,
    TRAIN_NET,
    Case,
    arguments,
    config,
    deepspeed,
    distance,
    environment,
    finish,
    run_cases,
    start,
    train,
)

FOLDER = {"target": "image_folder", "params": {"root": "no/such/folder"}}
MISTAKES = {
    "target": (config(solver__optimizer="adamv"), "solver.optimizer.target: 'adamv' is neither built in"),
    "param": (config(solver__optimizer__params={"lr": 1, "momentun": 0}), "Did you mean 'momentum'?"),
    "type": (config(solver__optimizer__params={"lr": "fast"}), "solver.optimizer.params.lr: should be a valid number"),
    "range": (config(solver__optimizer__params={"lr": -1}), "Invalid learning rate"),
    "timm": (config(model="timm:resnet81"), "timm has no model 'resnet81'. Did you mean"),
    "timm-param": (config(model={"target": "timm:resnet18", "params": {"drop_rat": 1}}), "Did you mean 'drop_rate'?"),
    "folder": (config(dataloader__train=FOLDER), "no/such/folder"),
    "micro": (config(dataloader__micro_batch_size=3), "cannot be divided among 2 ranks into"),
    "labels": (config(model__params={"classes": 2}), "but the model has 2 classes"),
    "freeze": (config(solver__freeze=["blocs"]), "Did you mean 'blocks'?"),
    "length": (config(solver__max_iterations=None), "give max_epochs or max_iterations"),
    "metric": (
        config(solver__best_metric="top_1", solver__best_mode="max", dataloader__val="support.zoo.Pictures"),
        "Did you mean 'top1'?",
    ),
    "evaluate": (config(task="support.zoo.Tokens", dataloader__val="support.zoo.Pictures"), "has no evaluate()"),
    "layout": (config() | {"deepspeed": "zero_2"}, "Did you mean 'zero2'?"),
}


@pytest.fixture(scope="module")
def mistakes(tmp_path_factory):
    cases = {name: Case(settings) for name, (settings, _) in MISTAKES.items()}
    cases["fp16"] = Case(config(solver__precision="fp16"))
    return run_cases(tmp_path_factory.mktemp("mistakes"), 2, cases)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_told_in_a_few_lines(mistakes, name):
    assert mistakes[name].status == 2
    assert MISTAKES[name][1] in mistakes[name].error
    assert len(mistakes[name].error.splitlines()) <= 3


@pytest.mark.skipif(torch.ops.mkldnn._is_mkldnn_fp16_supported(), reason="this CPU has fp16")
def test_a_precision_that_the_hardware_lacks_is_refused(mistakes):
    assert (mistakes["fp16"].status, "this CPU has no fp16" in mistakes["fp16"].error) == (2, True)


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        (config(solver__max_epoch=1), "Did you mean 'max_epochs'?"),
        (config(dataloader__global_batch_size=15), "Try 14 or 16."),
    ],
)
def test_the_launcher_ends_with_status_2_and_tells_it_once(tmp_path, settings, told):
    run = train(tmp_path, "run", Case(settings), ranks=2)
    assert (run.status, run.output.count(told)) == (2, 1), run.output
    assert "Traceback" not in run.output
    assert len(run.output.splitlines()) <= 4


def test_the_demo_learns_digits_without_a_compiler_and_labels_files(tmp_path):
    flags = ["--config_file", ROOT / "model_configs/demo/classification.yaml", "deepspeed", "zero2_offload"]
    nothing_to_build_with = {"PATH": str(BIN), "CXX": "false", "TORCH_EXTENSIONS_DIR": str(tmp_path / "built")}
    status, output = finish(start([*deepspeed(1), *flags], tmp_path, nothing_to_build_with))
    assert status == 0, output[-4000:]
    metrics = json.loads((tmp_path / "OUTPUT/classification/summary.json").read_text())["metrics"]
    assert (metrics["count"], metrics["top1"] >= 0.97) == (360, True)
    assert not (tmp_path / "built").exists()
    assert "\x1b" not in output

    (folder := tmp_path / "my digits/é").mkdir(parents=True)
    for digit, pixels in enumerate(load_digits().images[10:20]):
        Image.fromarray((pixels * 15.9).astype(np.uint8)).convert("RGB").save(folder / f"{digit}.PNG")
    (folder / "torn.png").write_bytes(b"\x89PNG")
    command = [BIN / "dstrain", "predict", "OUTPUT/classification", "my digits", "--top", "2"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(line["file"], line["label"]) for line in lines] == [(f"my digits/é/{n}.PNG", str(n)) for n in range(10)]
    assert len(lines[0]["probabilities"]) == 2
    assert (done.returncode, "1 of 11 files cannot be read" in done.stderr) == (2, True)


def test_a_terminal_gets_a_bar_and_a_users_modules_are_not_shadowed(tmp_path):
    for name in ("models", "data"):
        shutil.copy(ROOT / "tests/support/zoo.py", tmp_path / f"{name}.py")
    case = Case(config(model="models.Net", dataloader__train="data.Pictures"))
    screen, terminal = pty.openpty()
    env = environment({"TERM": "xterm", "COLUMNS": "120"})
    command = [sys.executable, TRAIN_NET, *arguments(tmp_path, "run", case)]
    assert subprocess.run(command, cwd=tmp_path, env=env, stdout=terminal, timeout=120).returncode == 0
    shown = os.read(screen, 2**16).decode()
    assert all(word in shown for word in ("━", "loss", "lr", "samples/s", "data", "GiB", "left", "Finished"))
    assert "step 6/6" not in shown


def test_a_pack_made_by_the_command_trains_like_its_folder(tmp_path):
    for index in range(8):
        (folder := tmp_path / "images" / f"class {index % 2}").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(256, size=(20, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.JPG")
    status, output = finish(start([BIN / "dstrain", "pack", "images", "pack"], tmp_path))
    assert (status, "Packed 8 images" in output) == (0, True)
    common = {"model": "timm:test_resnet", "dataloader__global_batch_size": 4, "solver__max_iterations": 3}
    params = {"size": 32, "augment": {"crop_scale": [0.3, 1], "rand_augment": {}}}
    sources = {"image_folder": "images", "packed": "pack"}
    cases = {
        target: Case(config(**common, dataloader__train={"target": target, "params": params | {"root": root}}))
        for target, root in sources.items()
    }
    runs = run_cases(tmp_path, 1, cases)
    assert distance(runs["packed"].weights(), runs["image_folder"].weights()) == 0
    assert runs["packed"].weights()["fc.bias"].shape == (2,)
    assert json.loads((runs["packed"].folder / "configs/classes.json").read_text()) == ["class 0", "class 1"]

"""Fine-tuning from each kind of file, none of which may run code."""

import argparse
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import plain, zoo
from support.launch import ROOT, Case, config, deepspeed, distance, finish, read_all, run_cases, start

from dstrain.checkpoint.export import export_weights
from dstrain.checkpoint.location import Location
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.weights import open_weights
from dstrain.errors import UserError

STILL = {"solver__optimizer__params": {"lr": 0}, "solver__max_iterations": 1, "seed": 5}
TRAINED = {name: tensor.clone() for name, tensor in plain.train().items()}
FILES = ["plain.safetensors", "plain.pth", "legacy.pth", "wrapped.pth", "untied.safetensors"]


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("load")
    save_file(TRAINED, folder / "plain.safetensors")
    save_file(
        {name: tensor for name, tensor in TRAINED.items() if name != "tied.weight"}, folder / "untied.safetensors"
    )
    torch.save(TRAINED, folder / "plain.pth")
    torch.save(TRAINED, folder / "legacy.pth", _use_new_zipfile_serialization=False)
    wrapped = {f"module.{name}": tensor for name, tensor in TRAINED.items()} | {"module.extra": torch.ones(2)}
    torch.save(
        {"state_dict": wrapped, "args": argparse.Namespace(lr=1), "metric": np.float64(1)}, folder / "wrapped.pth"
    )
    save_file(zoo.WideNet(5).state_dict(), folder / "other.safetensors")
    status, output = finish(start([*deepspeed(2, ROOT / "tests/support/deepspeed_itself.py"), folder], folder))
    assert status == 0, output
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    cases = {"source": Case(config("zero1"))}
    for path in [*FILES, "source", "source/checkpoint/step_6", "stage3", "other.safetensors", "absent.pth"]:
        cases[path.replace("/", "-") + "-run"] = Case(config("zero3", **STILL), ["--load_path", folder / path])
    flags = ["--load_path", folder / "plain.pth"]
    cases["new-head"] = Case(config("zero2", **STILL, model__params={"classes": 9}), flags)
    for layout in ("zero0", "zero2", "zero3", "zero2_offload", "zero3_offload"):
        cases[f"tuned-{layout}"] = Case(config(layout, "adamw", seed=5, solver__ema={"decay": 0.7}), flags)
    cases["again"] = Case({}, ["--config_file", folder / "plain.pth-run/configs/config.yaml"])
    return run_cases(folder, 2, cases)


@pytest.mark.parametrize("source", [*FILES, "source", "source-checkpoint-step_6"])
def test_each_kind_of_source_loads(runs, source):
    assert distance(runs[f"{source}-run"].weights(), TRAINED) < 1e-5
    assert "Loaded 26 tensors" in runs[f"{source}-run"].output


@pytest.mark.parametrize("layout", ["zero0", "zero2", "zero3", "zero2_offload", "zero3_offload"])
def test_training_and_its_average_go_on_from_the_loaded_weights(runs, layout):
    for name, decay in [("model", None), ("ema", 0.7)]:
        model = zoo.Net()
        model.load_state_dict(TRAINED)
        assert distance(runs[f"tuned-{layout}"].weights(name), plain.train(model, "adamw", decay=decay)) < 1e-5


def test_the_saved_config_starts_from_the_same_weights(runs):
    assert distance(runs["again"].weights(), TRAINED) == 0


def test_a_head_of_another_size_is_made_anew_and_reported(runs):
    torch.manual_seed(5)
    head = {f"head.{name}": tensor for name, tensor in zoo.Net(classes=9).head.state_dict().items()}
    assert distance(runs["new-head"].weights(), TRAINED | head) == 0
    assert "2 of another shape, so made anew: head.weight, head.bias" in runs["new-head"].output
    assert "1 of the file skipped: extra" in runs["wrapped.pth-run"].output


def test_a_missing_or_foreign_file_is_an_error(runs):
    assert (runs["absent.pth-run"].status, runs["other.safetensors-run"].status) == (2, 2)
    assert "absent.pth does not exist" in runs["absent.pth-run"].error
    assert "matches only 1 of the model's 26 parameters" in runs["other.safetensors-run"].error


@pytest.mark.parametrize("name", ["stage0", "stage1", "stage2", "stage3", "stage3/global_step1"])
def test_deepspeeds_own_checkpoints_load(folder, name):
    assert distance(read_all(folder / name), plain.train(steps=1)) < 1e-6


def test_a_deepspeed_checkpoint_gives_its_fp32_masters_to_a_run(folder, runs):
    half = read_all(folder / "half")
    assert distance(half, plain.train(steps=1)) < 1e-2
    assert not half["head.weight"].equal(half["head.weight"].bfloat16().float())
    assert distance(runs["stage3-run"].weights(), plain.train(steps=1)) < 1e-6


def test_split_weights_load_through_their_index(runs, tmp_path):
    checkpoint = Checkpoint(Location.parse(runs["source"].folder / "checkpoint/step_6"))
    export_weights(checkpoint, Location.parse(tmp_path / "model.safetensors"))
    export_weights(checkpoint, Location.parse(tmp_path / "model.safetensors"), max_file_bytes=4500)
    assert len(list(tmp_path.glob("model-0000?-of-00003.safetensors"))) == 3
    assert not (tmp_path / "model.safetensors").exists()
    assert distance(read_all(tmp_path), runs["source"].weights()) == 0


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", ["weights.pth", "tag/mp_rank_00_model_states.pt"])
def test_pickled_code_is_never_run(tmp_path, name, zipped):
    (tmp_path / "tag").mkdir()
    content = {"module": TRAINED, "note": Payload(tmp_path / "ran")}
    torch.save(content, tmp_path / name, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match="code"):
        open_weights(Location.parse(tmp_path / name.partition("/")[0]))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["plain.safetensors", "plain.pth", "legacy.pth"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_named(folder, tmp_path, name, share):
    content = (folder / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * share)])
    with pytest.raises(UserError, match=name):
        open_weights(Location.parse(tmp_path / name))

"""Both stages of PUT through the launcher: against plain loops, resumed, and used to predict."""

import copy
import json
import shutil

import numpy as np
import pytest
import timm
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file
from support import inpainting as plain
from support.launch import ROOT, STAGES, Case, config, distance, run_cases, whole_state

from dstrain.checkpoint.manifest import WEIGHTS
from dstrain.inference.prediction import predict
from dstrain.models.put.codec import PatchCodec

SIZES = {"widths": [3, 5, 6], "depth": 1, "codes": 7}
MASKS = {"stroke_width": [40, 90], "blank_probability": 0.2, "snap_probability": 0.2}
STEPS, STOP = 4, 3
COMMON = {
    "dataloader": {
        "train": {"target": "synthetic_images", "params": {"count": 16, "size": 16, "augment": {"flip": 0.5}}},
        "global_batch_size": 8,
        "micro_batch_size": 2,
    },
    "solver__max_iterations": STEPS,
}
VAL = {"dataloader__val": {"target": "synthetic_images", "params": {"count": 5, "size": 16, "split": "val"}}}
SGD = {"target": "sgd", "params": {"lr": 0.05, "momentum": 0.9}}
RESUME = ["--auto_resume"]


def stage_one(folder, layout, **changes):
    params = {"masks": MASKS, "erase_probability": 0.5, "late_losses_from": 1, "discriminator_widths": [5, 7]}
    settings = COMMON | {
        "task": {"target": "pvqvae", "params": params},
        "model": {"target": "pvqvae", "params": SIZES},
        "load_path": str(folder / "codec.safetensors"),
        "solver__optimizer": SGD,
        "solver__parts": {"discriminator": {"optimizer": {"target": "sgd", "params": {"lr": 0.2, "momentum": 0.5}}}},
    }
    return config(layout, **settings | changes)


def stage_two(codec, layout, **changes):
    sizes = {"codec": SIZES, "image_size": 16, "depth": 2, "width": 10, "heads": 2, "hole_vector": True}
    settings = COMMON | {
        "task": {"target": "put", "params": {"codec": codec and str(codec), "masks": MASKS, "rounds": 5, "top_k": 3}},
        "model": {"target": "uq_transformer", "params": sizes},
        "solver__optimizer": SGD,
    }
    return config(layout, **settings | changes)


def as_published(folder, layout):
    perceptual = {"target": "timm:test_resnet", "weights": str(folder / "net.safetensors")}
    perceptual |= {"content_layers": ["act1", "layer1"], "style_layers": ["layer1"]}
    return stage_one(folder, layout, task__params__revive_below=0, task__params__perceptual=perceptual)


def with_adam(tree):
    tree, adam = copy.deepcopy(tree), {"target": "adam", "params": {"lr": 0.002, "betas": [0.5, 0.9], "eps": 1e-4}}
    for part in (tree["solver"], *tree["solver"].get("parts", {}).values()):
        part["optimizer"] = copy.deepcopy(adam)
    return tree


def resumable(folder, codec, layout):
    one = stage_one(folder, layout, task__params__revive_below=0.5, task__params__codebook_decay=0.5, **VAL)
    return {"one": with_adam(one), "two": with_adam(stage_two(codec, layout, **VAL))}


def demo(name, *overrides):
    tree = yaml.safe_load((ROOT / f"model_configs/demo/{name}.yaml").read_text()) | {"deepspeed": "zero3"}
    return Case(tree, ["solver.max_iterations=2", "dataloader.val=null", *overrides])


def weights_of(run):
    return {
        name.removeprefix(WEIGHTS): value for name, value in whole_state(run, STEPS).items() if name.startswith(WEIGHTS)
    }


def write_start(folder):
    torch.manual_seed(6)  # no two codes come out equal, between which rounding would decide
    start = plain.lively_codec(PatchCodec(**SIZES)).state_dict()
    save_file(start, folder / "codec.safetensors")
    save_file(timm.create_model("test_resnet").state_dict(), folder / "net.safetensors")
    return start


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("inpainting")


@pytest.fixture(scope="module")
def start(folder):
    return write_start(folder)


@pytest.fixture(scope="module")
def runs(folder, start):
    codec, passing = (
        folder / "codec.safetensors",
        shutil.copy(folder / "codec.safetensors", folder / "gone.safetensors"),
    )
    cases = {f"one-{stage}": Case(as_published(folder, stage)) for stage in STAGES}
    cases["two"] = Case(stage_two(codec, "zero3"))
    for name, tree in resumable(folder, passing, "zero3").items():
        cases[f"{name}-whole"] = Case(tree, [f"solver.save_iterations={STOP}"])
        cases[f"{name}-begun"] = Case(tree, [f"solver.max_iterations={STOP}"], folder=f"{name}-resumed")
        cases[f"{name}-resumed"] = Case(tree, RESUME)
    cases["pvqvae"] = demo("pvqvae", "task.params.late_losses_from=1")
    cases["put"] = demo("put", f"task.params.codec={folder / 'pvqvae'}")
    found = run_cases(folder, 2, cases, seconds=240)

    passing.unlink()
    cases = {}
    for name, tree in resumable(folder, passing, "zero0").items():
        shutil.copytree(
            folder / f"{name}-whole/checkpoint/step_{STOP}", folder / f"{name}-moved/checkpoint/step_{STOP}"
        )
        cases[f"{name}-moved"] = Case(tree, [*RESUME, "dataloader.micro_batch_size=8"])
    cases["no-codec"] = Case(stage_two(None, "zero0"))
    cases["tuned"] = Case(stage_two(None, "zero0"), ["--load_path", folder / "two-whole"])
    return found | run_cases(folder, 1, cases, seconds=180)


@pytest.fixture(scope="module")
def plain_gan(folder, start):
    return plain.train_codec(as_published(folder, "zero0"), start)


@pytest.mark.parametrize("stage", STAGES)
def test_stage_one_learns_what_a_plain_gan_loop_does(runs, plain_gan, stage):
    found = weights_of(runs[f"one-{stage}"])
    assert found.pop("codes_used").min() > 0
    assert distance(found, {name: value for name, value in plain_gan.items() if name != "codes_used"}) < 1e-5


def test_both_optimizers_of_the_plain_loop_move_far(folder, start, plain_gan):
    fresh = plain.task_and_batches(as_published(folder, "zero0"))[0].discriminator.layers[0].weight
    assert (plain_gan["discriminator.layers.0.weight"] - fresh).abs().max() > 1e-3
    assert (plain_gan["model.encoder.embed.weight"] - start["encoder.embed.weight"]).abs().max() > 1e-3


def test_stage_two_learns_what_a_plain_loop_does(runs, start):
    assert distance(runs["two"].weights(), plain.train_transformer(stage_two(None, "zero0"), start)) < 1e-5


@pytest.mark.parametrize("name", ["one", "two"])
def test_a_resumed_run_is_the_same_bit_for_bit(runs, name):
    whole, resumed = runs[f"{name}-whole"], runs[f"{name}-resumed"]
    assert "Resumed from" in resumed.output
    assert distance(whole_state(resumed, STEPS), whole_state(whole, STEPS)) == 0
    assert resumed.summary["metrics"] == whole.summary["metrics"]


@pytest.mark.parametrize("name", ["one", "two"])
def test_a_run_goes_on_in_another_layout_and_without_the_codecs_file(runs, name):
    whole, moved = runs[f"{name}-whole"], runs[f"{name}-moved"]
    assert "Resumed from" in moved.output
    assert distance(weights_of(moved), weights_of(whole)) < 1e-5
    assert moved.summary["metrics"] == pytest.approx(whole.summary["metrics"], abs=1e-4)
    assert moved.summary["metrics"]["count"] == 5


def test_the_demos_run_one_after_the_other_and_leave_previews(runs):
    codec, both = runs["pvqvae"].weights(), runs["put"].weights()
    assert distance(codec, {name: both[f"codec.{name}"] for name in codec}) == 0
    assert runs["pvqvae"].rows("train")[-1]["discriminator_loss"] > 0
    for name, picture in [("pvqvae", "reconstruction"), ("put", "completion_2")]:
        assert (runs[name].folder / f"images/{picture}_step_0.png").exists()


def test_stage_two_needs_a_codec_from_somewhere(runs, start):
    assert runs["no-codec"].status == 2
    assert "task.params.codec: is required" in runs["no-codec"].error
    assert torch.equal(runs["tuned"].weights()["codec.codebook.codes"], start["codebook.codes"])


def test_a_run_predicts_without_the_codecs_file(runs, tmp_path):
    image = np.random.default_rng(0).integers(256, size=(45, 70, 3), dtype=np.uint8)
    holes = np.zeros((45, 70), bool)
    holes[5:30, 20:60] = True
    Image.fromarray(image).save(tmp_path / "a.png")
    Image.fromarray(holes).save(tmp_path / "holes.png")
    options = {"mask": str(tmp_path / "holes.png"), "draws": 2}
    (line,) = predict(str(runs["two-whole"].folder), None, [str(tmp_path / "a.png")], tmp_path / "out", options)
    first, second = (np.asarray(Image.open(file)) for file in json.loads(line)["completions"])
    assert (first[~holes] == image[~holes]).all() and (second[~holes] == image[~holes]).all()
    assert (first != second).any()


@pytest.mark.gpu
def test_both_stages_on_a_gpu(tmp_path):
    start, codec = write_start(tmp_path), tmp_path / "codec.safetensors"
    cases = {"one": Case(as_published(tmp_path, "zero3")), "two": Case(stage_two(codec, "zero3"))}
    mixed = {name: Case(tree, ["solver.precision=auto"]) for name, tree in resumable(tmp_path, codec, "zero2").items()}
    runs = run_cases(tmp_path, 1, cases | {f"mixed-{name}": case for name, case in mixed.items()}, gpu=True)
    expected = plain.train_codec(cases["one"].config, start)
    assert distance(runs["one"].weights(), {name: expected[f"model.{name}"] for name in start}) < 1e-3
    assert distance(runs["two"].weights(), plain.train_transformer(cases["two"].config, start)) < 1e-3
    assert all(runs[f"mixed-{name}"].summary["metrics"]["psnr"] > 5 for name in mixed)

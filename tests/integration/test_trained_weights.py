"""Trained weights keep their values and their meaning under --load_path, --evaluate and predict."""

import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support.colours import COLOURS, classifier, write_colours
from support.launch import Case, config, distance, run_cases
from timm.layers import resample_abs_pos_embed

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.weights import open_weights
from dstrain.errors import UserError
from dstrain.inference.prediction import open_run, predict
from dstrain.models.replknet import RepLKNet

VIT = {"embed_dim": 12, "depth": 1, "num_heads": 2, "patch_size": 4, "num_classes": 3}
SWIN = {"embed_dim": 8, "depths": [1], "num_heads": [2], "patch_size": 2, "num_classes": 3}
REPLK = {"widths": [4, 8], "depths": [1, 1], "kernels": [7, 5], "small_kernel": 3, "num_classes": 3}
STILL = {"solver__optimizer__params": {"lr": 0}, "solver__max_iterations": 1}


def tuning(target, params, source, size=16, **changes):
    images = {"target": "synthetic_images", "params": {"count": 16, "num_classes": 3, "size": size}}
    model = {"target": target, "params": params}
    changes = {
        "task": "classification",
        "model": model,
        "dataloader__train": images,
        "load_path": str(source),
    } | changes
    return Case(config("zero3", **STILL | changes))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    torch.manual_seed(0)
    swin = timm.create_model("swin_tiny_patch4_window7_224", img_size=8, window_size=4, **SWIN)
    models = {"vit": timm.create_model("test_vit", img_size=8, **VIT), "swin": swin}
    models |= {"merged": RepLKNet(**REPLK).reparameterize()}
    for name, model in models.items():
        save_file({key: value.clone() for key, value in model.state_dict().items()}, folder / f"{name}.safetensors")
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    colours, gone = write_colours(folder / "colours"), {"target": "image_folder", "params": {"root": "gone"}}
    fewer = write_colours(folder / "fewer", COLOURS[1:])
    renamed = write_colours(folder / "renamed", ("teal", "green", "red"), COLOURS)
    vit, merged = folder / "vit.safetensors", folder / "merged.safetensors"
    padded = {"model__params__num_classes": 3}
    cases = {
        "colours": Case(classifier(colours, colours)),
        "fewer": Case(classifier(gone, fewer), ["--evaluate", "--load_path", folder / "colours"]),
        "fewer-too": Case(classifier(fewer, fewer), ["--evaluate", "--load_path", folder / "colours/best.safetensors"]),
        "renamed": Case(classifier(None, renamed), ["--evaluate"], folder="colours"),
        "bare": Case(classifier(None, fewer, **padded), ["--evaluate", "--load_path", vit]),
        "larger": tuning("timm:test_vit", VIT | {"img_size": 16, "num_classes": 5}, vit),
        "oblong": tuning("timm:test_vit", VIT | {"img_size": [8, 32]}, vit, size=[8, 32]),
        "square": tuning("timm:test_vit", VIT | {"img_size": 16}, folder / "oblong"),
        "grey": tuning("timm:test_vit", VIT | {"img_size": 8, "in_chans": 1}, vit, dataloader__train="digits"),
        "windows": tuning(
            "timm:swin_tiny_patch4_window7_224", SWIN | {"img_size": 16, "window_size": 8}, folder / "swin.safetensors"
        ),
        "deeper": tuning("timm:test_vit", VIT | {"img_size": 8, "depth": 2}, vit, size=8),
        "named": tuning(
            "timm:test_vit", VIT | {"img_size": 8, "depth": 2}, vit, size=8, fresh_weights=["blocks.1", "pos_embed"]
        ),
        "misspelt": tuning("timm:test_vit", VIT | {"img_size": 8}, vit, size=8, fresh_weights="pos_embd"),
        "unmerged": tuning("replknet", REPLK, merged),
        "merged": tuning("replknet", REPLK | {"merged": True}, merged),
    }
    cases["grey"].config["model"]["params"]["num_classes"] = 10
    return run_cases(folder, 2, cases)


def stored(folder, name):
    return load_file(folder / f"{name}.safetensors")


def test_a_position_table_is_resampled_and_only_the_head_is_new(folder, runs):
    source, found = stored(folder, "vit"), runs["larger"].weights()
    source["pos_embed"] = resample_abs_pos_embed(source["pos_embed"], [4, 4])
    assert distance(found, source | {name: found[name] for name in ("head.weight", "head.bias")}) < 1e-7
    assert len(found["head.bias"]) == 5


def test_a_table_is_resampled_from_the_grid_that_its_run_had(folder, runs):
    oblong = runs["oblong"].weights()["pos_embed"]
    assert oblong.allclose(resample_abs_pos_embed(stored(folder, "vit")["pos_embed"], [2, 8], [2, 2]))
    assert runs["square"].weights()["pos_embed"].allclose(resample_abs_pos_embed(oblong, [4, 4], [2, 8]))


def test_other_windows_and_grey_images_are_fitted_too(folder, runs):
    name = "layers.0.blocks.0.attn.relative_position_bias_table"
    table = timm.layers.resize_rel_pos_bias_table(stored(folder, "swin")[name], (8, 8), (225, 2))
    assert runs["windows"].weights()[name].allclose(table)
    name = "patch_embed.proj.weight"
    assert runs["grey"].weights()[name].allclose(timm.models.adapt_input_conv(1, stored(folder, "vit")[name]))


def test_only_what_the_config_names_starts_fresh(folder, runs):
    assert runs["deeper"].status == 2 and "blocks.1.norm1.weight is not in the file" in runs["deeper"].error
    source, found = stored(folder, "vit"), runs["named"].weights()
    assert [name for name in source if not source[name].equal(found[name])] == ["pos_embed"]
    assert runs["misspelt"].status == 2 and "Did you mean 'pos_embed'" in runs["misspelt"].error


def test_merged_kernels_are_tuned_in_their_own_form(folder, runs):
    assert runs["unmerged"].status == 2 and "model.params.merged: true" in runs["unmerged"].error
    source, found = stored(folder, "merged"), runs["merged"].weights()
    assert all(found[name].equal(source[name]) for name, _ in RepLKNet(**REPLK, merged=True).named_parameters())
    model, merged, images = RepLKNet(**REPLK).eval(), RepLKNet(**REPLK, merged=True).eval(), torch.randn(2, 3, 32, 32)
    expected = model(images)
    merged.load_state_dict(model.reparameterize().state_dict())
    assert merged(images).allclose(expected, atol=1e-5)


def test_evaluation_numbers_the_classes_as_the_run_did(runs):
    assert [runs[name].summary["metrics"]["top1"] for name in ("colours", "fewer", "fewer-too")] == [1, 1, 1]
    assert runs["renamed"].status == 2 and "no class 'teal'" in runs["renamed"].error
    assert runs["bare"].status == 2 and "not known which outputs" in runs["bare"].error


@pytest.mark.parametrize("data", ["renamed", "gone"])
@pytest.mark.parametrize("kind", ["0.1.0", "config"])
def test_predictions_have_the_runs_classes_whatever_became_of_its_data(folder, runs, tmp_path, kind, data):
    run = shutil.copytree(runs["colours"].folder, tmp_path / "run")
    file = run / "configs/config.yaml"
    file.write_text(file.read_text().replace(str(folder / "colours"), str(folder / data)))
    if kind == "0.1.0":
        (run / "configs/inputs.json").unlink()
    places = (str(run), None) if kind == "0.1.0" else (str(file), str(run))
    lines = predict(*places, [str(folder / "colours" / name / "0.bmp") for name in COLOURS], tmp_path, {})
    assert [json.loads(line)["label"] for line in lines] == list(COLOURS)
    assert open_run(*places)[2].preprocessing == open_run(str(runs["colours"].folder), None)[2].preprocessing


def test_damage_never_gives_older_weights_in_silence(runs, tmp_path):
    run = shutil.copytree(runs["colours"].folder, tmp_path / "run")
    shutil.copytree(run / "checkpoint/step_40", run / "checkpoint/step_1")
    next(run.glob("checkpoint/step_40/rank*")).unlink()
    assert open_weights(Location.parse(run)).origin.name == "model.safetensors"
    (run / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"step_40 is damaged.*--load_path .*step_1"):
        open_weights(Location.parse(run))

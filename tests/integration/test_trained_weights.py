"""Trained weights keep their values and their meaning: under --load_path, --evaluate, predict and a resume."""

import json
import shutil
from types import SimpleNamespace

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support.launch import Case, config, distance, run_cases
from timm.layers import resample_abs_pos_embed
from torch import nn

from dstrain.checkpoint.heads import head_tensors
from dstrain.checkpoint.location import Location
from dstrain.checkpoint.matching import fill_module
from dstrain.checkpoint.weights import open_weights
from dstrain.config.loading import finish_config
from dstrain.errors import UserError
from dstrain.inference.prediction import open_run, predict
from dstrain.models.replknet import RepLKNet
from dstrain.solver.identity import describe_run, require_same_run
from dstrain.solver.task_and_data import build_task_and_data
from dstrain.tasks.classification import unpack

COLOURS = ("blue", "green", "red")
VIT = {"embed_dim": 12, "depth": 1, "num_heads": 2, "patch_size": 4, "num_classes": 3}
SWIN = {"embed_dim": 8, "depths": [1], "num_heads": [2], "patch_size": 2, "num_classes": 3}
REPLK = {"widths": [4, 8], "depths": [1, 1], "kernels": [7, 5], "small_kernel": 3, "num_classes": 3}
STILL = {"solver__optimizer__params": {"lr": 0}, "solver__max_iterations": 1}


def write_colours(root, names=COLOURS, colours=None):
    for name, colour in zip(names, colours or names, strict=True):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(4):
            Image.new("RGB", (8, 8), colour).save(root / name / f"{number}.bmp")
    return {"target": "image_folder", "params": {"root": str(root), "size": 8}}


def classifier(train, val, **changes):
    model = {"target": "convnet", "params": {"widths": [8]}}
    common = {"task": "classification", "model": model, "dataloader__global_batch_size": 12, "solver__sync_bn": True}
    solver = {"solver__max_iterations": 40, "solver__eval_iterations": 40, "solver__save_iterations": 40}
    return config(**common | solver | {"dataloader__train": train, "dataloader__val": val} | changes)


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


def test_the_head_of_a_model_that_declares_none_is_its_output_layer():
    def heads(model, other):
        shapes = ({name: tuple(value.shape) for name, value in m.state_dict().items()} for m in (model, other))
        return head_tensors(model, *shapes)

    def stack(*widths):
        return nn.Sequential(nn.Embedding(*widths[:2]), nn.Linear(*widths[1:3]), nn.Linear(*widths[2:]))

    assert heads(stack(2, 3, 4, 5), stack(2, 3, 4, 9)) == heads(stack(9, 3, 4, 5), stack(2, 3, 4, 5)[:2])
    assert heads(stack(2, 3, 4, 5), stack(2, 3, 4, 9)) == {"2.weight", "2.bias"}


def test_weights_of_a_deeper_model_are_not_evaluated_in_part(folder):
    save_file(timm.create_model("test_vit", **VIT | {"depth": 2}).state_dict(), file := folder / "two.safetensors")
    with pytest.raises(UserError, match="more layers"):
        fill_module(timm.create_model("test_vit", **VIT), open_weights(Location.parse(file)))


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


def identity_of(tree):
    settings = finish_config(tree, [], "test")
    return describe_run(settings, build_task_and_data(settings, pretrained=False))


def is_comparable(then, now):
    checkpoint = SimpleNamespace(folder="step_1", shapes={}, manifest=SimpleNamespace(state={"identity": then}))
    return require_same_run(checkpoint, now, {}, accept_changes=False)


def as_recorded_earlier(identity):
    facts = {name: value for name, value in identity["facts"].items() if not name.endswith("contents")}
    return {"facts": facts, "settings": identity["settings"]}


def test_replaced_images_end_the_best_score_or_the_run(tmp_path):
    tree = classifier(write_colours(tmp_path / "train"), write_colours(tmp_path / "val"))
    then = identity_of(tree)
    assert is_comparable(then, identity_of(tree)) and is_comparable(as_recorded_earlier(then), then)
    write_colours(tmp_path / "val", ["red"], ["pink"])
    assert not is_comparable(then, identity_of(tree))
    write_colours(tmp_path / "train", ["red"], ["pink"])
    with pytest.raises(UserError, match="the training set's contents was"):
        is_comparable(then, identity_of(tree))


def test_a_run_whose_override_was_ignored_does_not_go_on_as_another_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 257, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2, rope_theta=5e5))
    base.save_pretrained(run := tmp_path / "run")
    (tmp_path / "text.txt").write_text("a few words " * 20)
    tree = config(
        task={"target": "lm", "params": {"tokenizer": "bytes"}},
        model={"target": f"hf:{run}", "params": {"rope_theta": 8e6}},
        dataloader__train={"target": "text", "params": {"files": str(tmp_path / "text.txt"), "length": 8}},
    )
    now = identity_of(tree)
    assert is_comparable(now, now)
    with pytest.raises(UserError, match=r"rope_theta was 500000\.0 and is 8000000\.0"):
        is_comparable(as_recorded_earlier(now), now)
    (run / "configs").mkdir()
    (run / "configs/config.yaml").write_text(json.dumps(tree))
    (run / "configs/inputs.json").write_text('{"version": 2}')
    assert open_run(str(run), None)[1].model.config.rope_parameters["rope_theta"] == 8e6
    (run / "configs/inputs.json").write_text("{}")
    with pytest.raises(UserError, match="built another model"):
        open_run(str(run), None)


def test_a_label_that_is_no_class_number_is_refused():
    inputs = torch.zeros(2, 1)
    assert unpack([inputs, torch.tensor([2.0, 0.0])])[1].tolist() == [2, 0]
    for label in (0.7, -0.5, torch.nan, torch.inf):
        with pytest.raises(UserError, match="class's number"):
            unpack([inputs, torch.tensor([1.0, label])])


def test_unlabelled_images_give_no_accuracy(tmp_path):
    labelled = write_colours(tmp_path)
    with pytest.raises(UserError, match=r"dataloader\.val: classification needs labelled"):
        identity_of(classifier(labelled, labelled | {"target": "images"}))


def test_two_trained_tensors_are_not_loaded_into_one_tied_one(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    save_file(model.state_dict(), tmp_path / "apart.safetensors")
    table = torch.randn(5, 3)
    save_file({"0.weight": table, "1.weight": table.bfloat16()}, tmp_path / "alike.safetensors")
    model[1].weight = model[0].weight
    with pytest.raises(UserError, match="one tensor in the model"):
        fill_module(model, open_weights(Location.parse(tmp_path / "apart.safetensors")))
    fill_module(model, open_weights(Location.parse(tmp_path / "alike.safetensors")))
    assert torch.equal(model[1].weight, table)


def test_a_widened_layer_that_feeds_the_head_is_no_part_of_it():
    model = nn.ModuleDict({"hidden": nn.Linear(4, 9, bias=False), "fc": nn.Linear(9, 3, bias=False)})
    shapes = {"hidden.weight": (9, 4), "fc.weight": (3, 9)}
    assert head_tensors(model, shapes, {"hidden.weight": (8, 4), "fc.weight": (3, 8)}) == {"fc.weight"}

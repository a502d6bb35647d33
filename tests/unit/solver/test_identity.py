"""Which changes of data or model keep a run from resuming."""

import json
from types import SimpleNamespace

import pytest
from support.colours import classifier, write_colours
from support.launch import config

from dstrain.config.loading import finish_config
from dstrain.errors import UserError
from dstrain.inference.prediction import open_run
from dstrain.solver.identity import describe_run, require_same_run
from dstrain.solver.task_and_data import build_task_and_data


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


def test_unlabelled_images_give_no_accuracy(tmp_path):
    labelled = write_colours(tmp_path)
    with pytest.raises(UserError, match=r"dataloader\.val: classification needs labelled"):
        identity_of(classifier(labelled, labelled | {"target": "images"}))

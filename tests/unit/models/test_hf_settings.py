"""Every param of an `hf:` model reaches the built model, or is refused."""

import json

import pytest
import torch

from dstrain.errors import UserError

transformers = pytest.importorskip("transformers")

from dstrain.models.from_hf import hf_target  # noqa: E402

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
THETA = {"rope_type": "default", "rope_theta": 5e5}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}


def built(target, **params):
    return hf_target("model", str(target), {"pretrained": False} | params).build()


def stored(folder, name, **settings):
    transformers.AutoConfig.for_model(name, **settings).save_pretrained(folder)
    return folder


def frequencies(model):
    return torch.cat([buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")])


@pytest.mark.parametrize("older_file", [False, True])
@pytest.mark.parametrize(
    ("before", "params", "after"),
    [
        (THETA, {"rope_theta": 8e6}, THETA | {"rope_theta": 8e6}),
        (THETA, {"rope_parameters": {"rope_theta": 8e6}}, THETA | {"rope_theta": 8e6}),
        (THETA, {"rope_scaling": YARN}, THETA | YARN),
        (THETA, {"rope_parameters": YARN, "rope_theta": 1e3}, YARN | {"rope_theta": 1e3}),
        (THETA, {"rope_scaling": {"type": "linear", "factor": 2.0}}, THETA | {"rope_type": "linear", "factor": 2.0}),
        (THETA | LLAMA3, {"rope_scaling": {"factor": 8.0}}, THETA | LLAMA3 | {"factor": 8.0}),
        (THETA | LLAMA3, {"rope_scaling": YARN}, THETA | YARN),
        (THETA | LLAMA3, {"rope_scaling": None}, THETA),
        (THETA | LLAMA3, {"rope_theta": 1e3}, LLAMA3 | {"rope_theta": 1e3}),
    ],
)
def test_a_rotary_setting_changes_just_what_it_names(tmp_path, older_file, before, params, after):
    file = stored(tmp_path, "llama", **SIZES, rope_parameters=dict(before)) / "config.json"
    if older_file:
        settings = json.loads(file.read_text())
        rope = settings.pop("rope_parameters")
        file.write_text(json.dumps(settings | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}))
    model = built(tmp_path, **params)
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, rope_parameters=dict(after)))
    assert model.config.rope_parameters == after and frequencies(model).equal(frequencies(stock))


def test_rotary_settings_by_layer_type_follow_the_architecture(tmp_path):
    def thetas(**params):
        return {name: one["rope_theta"] for name, one in built(tmp_path, **params).config.rope_parameters.items()}

    stored(tmp_path, "gemma3_text", **SIZES, **MIXED, rope_local_base_freq=50.0)
    assert thetas(rope_theta=7.0) == {"full_attention": 7, "sliding_attention": 50}
    assert thetas(rope_parameters={"sliding_attention": {"rope_theta": 7.0}}) == {
        "full_attention": 1e6,
        "sliding_attention": 7,
    }
    with pytest.raises(UserError, match="for each layer type"):
        thetas(rope_parameters={"rope_theta": 7.0})


def test_a_setting_that_the_architecture_spells_otherwise_arrives(tmp_path):
    assert built("gpt_neox", hidden_size=16, num_attention_heads=2, num_hidden_layers=1, intermediate_size=8,
                 vocab_size=50, rope_theta=7.0).config.rope_parameters["rope_theta"] == 7  # fmt: skip
    file = stored(tmp_path, "gpt2", n_embd=8, n_head=2, n_layer=3, vocab_size=50) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": 3}))
    assert [len(built(tmp_path, **{name: 1}).transformer.h) for name in ("n_layer", "num_hidden_layers")] == [1, 1]
    with pytest.raises(UserError, match="given twice"):
        built(tmp_path, n_layer=1, num_hidden_layers=2)


@pytest.mark.parametrize("nested", [False, True])
def test_a_nested_configuration_keeps_its_other_settings(tmp_path, nested):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    stored(tmp_path, "gemma3", text_config=SIZES, vision_config=vision)
    params = {"attention_dropout": 0.25, "num_hidden_layers": 3}
    layers = built(tmp_path, **{"text_config": params} if nested else params).model.language_model.layers
    assert [(layer.self_attn.attention_dropout, layer.hidden_size) for layer in layers] == [(0.25, 16)] * 3
    with pytest.raises(UserError, match=r"params.text_config.hiden_size .* 'hidden_size'"):
        built(tmp_path, text_config={"hiden_size": 8})


def test_the_stored_layer_types_follow_the_settings_that_they_came_from(tmp_path):
    stored(tmp_path, "qwen3", **SIZES)
    model = built(tmp_path, use_sliding_window=True, sliding_window=4, max_window_layers=1)
    assert [layer.self_attn.sliding_window for layer in model.model.layers] == [None, 4]
    stored(tmp_path, "qwen3", **SIZES, **MIXED, use_sliding_window=True)
    with pytest.raises(UserError, match=r"Give params.layer_types too"):
        built(tmp_path, max_window_layers=0)


def test_a_special_token_reaches_generation(tmp_path):
    transformers.GenerationConfig(eos_token_id=2).save_pretrained(stored(tmp_path, "llama", **SIZES))
    assert built(tmp_path, pretrained=True, eos_token_id=7).generation_config.eos_token_id == 7


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"sliding_window": 4}, "would have no effect"),
        ({"rope_scaling": {"factor": 2.0}}, "without a rope_type"),
        ({"rope_scaling": {"rope_type": "yarm", "factor": 2.0}}, "Did you mean 'yarn'"),
        ({"rope_scaling": YARN | {"beta_fats": 2}}, "Did you mean 'beta_fast'"),
        ({"rope_scaling": "yarn"}, "should be a mapping"),
        ({"rope_theta": 1.0, "rope_parameters": {"rope_theta": 2.0}}, "given twice"),
        ({"torch_dtype": "bfloat16"}, "solver.precision"),
        ({"model_type": "llama"}, "follows from the target"),
    ],
)
def test_a_setting_without_effect_is_refused(tmp_path, params, message):
    with pytest.raises(UserError, match=message):
        built(stored(tmp_path, "qwen3", **SIZES), **params)


def test_a_model_knows_what_earlier_versions_built_from_its_params(tmp_path):
    stored(tmp_path, "qwen3", **SIZES, rope_theta=5e5)
    assert built(tmp_path, rope_scaling=YARN).once_ignored == {"rope_parameters.rope_theta": (1e4, 5e5)}
    assert built(tmp_path, rope_parameters=THETA | YARN, attention_dropout=0.1).once_ignored == {}

"""What an lm run takes in and gives out: lengths, causality, stop tokens, adapters, its files and `dstrain inspect`."""

import json
from pathlib import Path

import peft
import pytest
import torch
import yaml
from support import text
from support.launch import ROOT, Case, config, run_cases
from support.text import LLAMA, SIZES, build, chat, stock
from transformers import AutoModelForCausalLM, AutoTokenizer

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.matching import fill_module
from dstrain.checkpoint.weights import open_weights
from dstrain.cli import inspect
from dstrain.data.text.sources import TextFiles
from dstrain.errors import UserError
from dstrain.inference.prediction import predict
from dstrain.tasks.lm.causality import require_causal
from dstrain.tasks.lm.lora import Lora

TURNS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<over>{% endfor %}{{ 'a:' if add_generation_prompt }}"
ENCODER = SIZES | {"intermediate_size": 24, "initializer_range": 0.02}
TOKENS = torch.arange(9)[None]


def chats(folder, *sizes):
    return text.write_lines(folder / "chats.jsonl", [chat("q", "a" * size) for size in sizes])


@pytest.mark.parametrize(
    ("sizes", "limit", "length", "lost"),
    [((5, 900), 4096, 1024, 0), ((5, 1500), 4096, 1536, 0), ((5, 1500), 1200, 1200, 307), ((5,), 64, 64, 0)],
)
def test_the_default_length_follows_the_data(tmp_path, sizes, limit, length, lost):
    task = build("llama", LLAMA | {"max_position_embeddings": limit}, chat_template=text.TEMPLATE)
    source = TextFiles(files=[chats(tmp_path, *sizes)])
    assert task.sample_batch(source, 1).tokens.shape == (1, length)
    assert task.training_data(source).length == task.validation_data(source).length == length
    for entry in task.summary_entries()["text"].values():
        assert (entry["length"], entry["truncated"], entry["lost_tokens"]) == (length, bool(lost), lost)


def test_a_run_that_began_at_the_least_length_keeps_it(tmp_path):
    task = build("llama", LLAMA | {"max_position_embeddings": 4096}, chat_template=text.TEMPLATE)
    source = TextFiles(files=[chats(tmp_path, 5, 1500)])
    for length in (1024, 1536):
        packing = source.rows(task.tokenizer, length, packing=True).fingerprint()["packing"]
        task.resumed_from = {"facts": {f"the {name} set's packing": packing for name in ("training", "validation")}}
        assert task.training_data(source).length == task.validation_data(source).length == length


def test_one_long_chat_does_not_pad_other_batches(tmp_path):
    rows = TextFiles(files=[chats(tmp_path, 5, 3000)]).rows(text.chat_tokenizer(), 3072, packing=False)
    assert [rows.stack([rows.documents(row)]).tokens.shape[1] for row in range(2)] == [1024, 3072]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("architecture", "params", "is_causal"),
    [
        ("roberta", ENCODER, False),
        ("roberta", ENCODER | {"is_decoder": True}, True),
        ("xlnet", {"vocab_size": 257, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 8}, False),
        ("gemma3_text", LLAMA | {"head_dim": 4, "use_bidirectional_attention": True}, False),
        ("mixtral", LLAMA | {"num_local_experts": 3}, True),
        ("mamba", {"vocab_size": 257, "hidden_size": 16, "num_hidden_layers": 2}, True),
    ],
)
def test_causality_is_found_by_trial(architecture, params, is_causal, dtype):
    model = (
        build(architecture, params | ({"pad_token_id": 1} if architecture == "roberta" else {})).model.to(dtype).eval()
    )
    try:
        with torch.no_grad():
            require_causal(model, torch.device("cpu"))
    except UserError as error:
        assert not is_causal and "is not causal" in str(error)
    else:
        assert is_causal


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("architecture", "params", "one_layer"), [("gpt2", SIZES, "c_fc"), ("llama", LLAMA, "q_proj")])
@pytest.mark.parametrize("change", ["no adapters", "scale", "rank", "layers"])
def test_adapted_weights_give_the_same_outputs(tmp_path, architecture, params, one_layer, change):
    lora = {"scale": Lora(r=2), "rank": Lora(r=3), "layers": Lora(r=2, target_modules=[one_layer])}.get(change)
    base = text.publish(stock(architecture, params), tmp_path / "base")
    settings = {"r": 2, "lora_alpha": 5, "use_rslora": True, "init_lora_weights": False, "target_modules": "all-linear"}
    trained = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**settings)).eval()
    trained.peft_config["default"].save_pretrained(tmp_path / "run")
    torch.save({f"module.{k}": v for k, v in trained.base_model.model.state_dict().items()}, tmp_path / "run/a.pt")
    task = build(base, lora=lora).eval()
    fill_module(task.model, task.adapt_weights(open_weights(Location.parse(tmp_path / "run/a.pt"))))
    torch.testing.assert_close(task.model(TOKENS).logits, trained(TOKENS).logits, atol=1e-4, rtol=1e-4)
    if not lora:
        (tmp_path / "run/adapter_config.json").unlink()
        with pytest.raises(UserError, match="must be merged"):
            fill_module(task.model, task.adapt_weights(open_weights(Location.parse(tmp_path / "run/a.pt"))))


def test_published_names_are_loaded_under_adapters(tmp_path):
    params = LLAMA | {"num_local_experts": 3}
    base, other = (
        text.publish(stock("mixtral", params), tmp_path / "base"),
        stock("mixtral", params | {"initializer_range": 0.2}),
    )
    task = build(base, lora=Lora(target_modules=["q_proj"]))
    fill_module(task.model, task.adapt_weights(open_weights(Location.parse(text.publish(other, tmp_path / "other")))))
    torch.testing.assert_close(task.model(TOKENS).logits, other(TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lm_runs")
    model = stock("llama", LLAMA | {"vocab_size": 258})
    model.generation_config.eos_token_id = 256
    text.publish(model, folder / "base")
    tokenizer = text.chat_tokenizer()
    tokenizer.add_tokens(["<over>"])
    tokenizer.save_pretrained(folder / "base")
    encoder = stock("roberta", ENCODER)
    encoder.config.pad_token_id = 1
    text.publish(encoder, folder / "encoder")
    text.write_lines(folder / "chats.jsonl", [chat("Bird?", "wren")] * 8)
    for name, file in [("taken", "config.json"), ("taken_too", "tokenizer.json")]:
        (folder / name).mkdir()
        (folder / name / file).write_text("mine")
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    def case(layout="zero1", steps=1, rate=1e-9, model="base", start=None, **task):
        source = {"target": "text", "params": {"files": str(folder / "chats.jsonl"), "length": 16}}
        tree = config(
            layout,
            task={"target": "lm", "params": {"sample_tokens": 0} | task},
            model={"target": f"hf:{folder / model}"},
            dataloader={"train": source, "global_batch_size": 2},
            solver__max_iterations=steps,
            solver__save_iterations=steps,
            solver__optimizer={"target": "adamw", "params": {"lr": rate}},
        )
        return Case(tree, ["--load_path", folder / start] if start else [])

    lora = {"r": 4, "lora_alpha": 12}
    cases = {
        "full": case(steps=30, rate=0.03, chat_template=TURNS),
        "lora": case(steps=2, rate=0.03, lora=lora),
        "full_from_lora": case("zero3", start="lora"),
        "lora_from_full": case("zero3", start="full", lora=lora),
        "lora_with_new_stop": case(lora=lora, chat_template=TURNS),
        "sees_targets": case("zero3", model="encoder"),
        "taken": case(),
        "taken_too": case(lora=lora),
    }
    return run_cases(folder, 2, cases, seconds=300)


def exported(run):
    assert run.status == 0, run.error
    return AutoModelForCausalLM.from_pretrained(run.folder)


def test_a_base_model_stops_where_its_replies_ended(runs):
    tokenizer = AutoTokenizer.from_pretrained(runs["full"].folder)
    prompt = tokenizer("u:Bird?<over>a:", return_tensors="pt")
    assert tokenizer.decode(exported(runs["full"]).generate(**prompt, max_new_tokens=9)[0]).endswith("a:wren<over>")
    assert [json.loads(line)["text"] for line in predict(str(runs["full"].folder), None, ["Bird?"], Path(), {})] == [
        "wren"
    ]
    assert exported(runs["lora_with_new_stop"]).generation_config.eos_token_id == [256, 257]
    assert "'u:Bird?<over>a:⟦wren<over>⟧'" in (runs["full"].folder / "logs/log.txt").read_text()
    assert runs["full"].summary["text"]["train"]["documents"] == 8


@pytest.mark.parametrize(("name", "start"), [("full_from_lora", "lora"), ("lora_from_full", "full")])
def test_load_path_starts_from_what_the_other_run_exported(runs, folder, name, start):
    expected = exported(runs[start])(TOKENS).logits
    assert (expected - AutoModelForCausalLM.from_pretrained(folder / "base")(TOKENS).logits).abs().max() > 0.1
    torch.testing.assert_close(exported(runs[name])(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_an_adapter_names_the_base_that_it_was_trained_on(runs, folder):
    bases = {
        name: peft.PeftConfig.from_pretrained(folder / name).base_model_name_or_path
        for name in ("lora", "lora_from_full")
    }
    assert bases == {"lora": str(folder / "base"), "lora_from_full": str(folder / "lora_from_full/adapter_base")}


def test_a_sharded_pretrained_model_that_sees_its_targets_is_refused(runs):
    run = runs["sees_targets"]
    assert run.status == 2 and "is not causal" in run.error and not (run.folder / "summary.json").exists()


@pytest.mark.parametrize(("name", "file"), [("taken", "config.json"), ("taken_too", "tokenizer.json")])
def test_a_users_file_stops_the_run_before_training(runs, name, file):
    assert runs[name].status == 2 and file in runs[name].error and not runs[name].steps
    assert (runs[name].folder / file).read_text() == "mine"


def test_inspect_shows_what_is_learned(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("dstrain.report.console.start_logging", lambda quiet: None)
    monkeypatch.setattr(inspect, "find_targets_here", lambda: None)

    def printed(file, *arguments):
        inspect.main([str(file), *arguments])
        return capsys.readouterr().out.replace(text.END, "$").splitlines()

    records = [chat("q", "a", "r", "b"), {"text": "sea"}, chat("q", "a" * 20), {"prompt": "p", "completion": "c"}]
    tree = yaml.safe_load((ROOT / "model_configs/demo/lm.yaml").read_text())
    tree["task"]["params"]["chat_template"] = text.TEMPLATE
    source = {"files": text.write_lines(tmp_path / "a.jsonl", records), "length": 20}
    tree["dataloader"]["train"] = {"target": "text", "params": source}
    (file := tmp_path / "a.yaml").write_text(yaml.safe_dump(tree))
    assert list(map(json.loads, printed(file, "--json"))) == [
        {"text": "u:q$\na:a$\nu:r$\na:b$\n", "learned": ["a$", "b$"]},
        {"text": "sea$", "learned": ["ea$"]},
        {"text": "u:q$\na:" + "a" * 14, "learned": ["a" * 14], "lost_tokens": 7},
        {"text": "pc$", "learned": ["c$"]},
    ]
    assert printed(file, "--count", "1")[1:] == [r"  'u:q$\na:⟦a$⟧\nu:r$\na:⟦b$⟧\n'"]
    assert printed(file, "--json", "dataloader.train.params.part=[0.9,1]") == ['{"text": "pc$", "learned": ["c$"]}']

    file.write_text(yaml.safe_dump(config(dataloader__train={"target": "digits"}, model={"target": "convnet"})))
    first, second = map(json.loads, printed(file, "--json", "--count", "2"))
    assert first["name"] != second["name"] and any("float32 [1, 8, 8]" in field for field in first["fields"].values())

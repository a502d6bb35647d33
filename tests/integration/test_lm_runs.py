"""What an lm run gives out and refuses: stop tokens, adapters and its files."""

import json
from pathlib import Path

import peft
import pytest
import torch
from support import text
from support.launch import Case, config, run_cases
from support.text import ENCODER, LLAMA, chat, stock
from transformers import AutoModelForCausalLM, AutoTokenizer

from dstrain.inference.prediction import predict

TURNS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<over>{% endfor %}{{ 'a:' if add_generation_prompt }}"
TOKENS = torch.arange(9)[None]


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

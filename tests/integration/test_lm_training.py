"""Language models on two ranks: they learn what a plain loop does, and transformers loads the result."""

import json
from pathlib import Path

import peft
import pytest
import torch
import yaml
from support import text
from support.launch import LAYOUTS, ROOT, Case, config, distance, run_cases
from support.text import LLAMA, build, stock, stock_loss
from transformers import AutoModelForCausalLM, AutoTokenizer

from dstrain.checkpoint.matching import fill_module
from dstrain.data.text.sources import TextFiles
from dstrain.inference.prediction import predict
from dstrain.tasks.lm.lora import Lora

LORA = {"r": 2, "lora_alpha": 4.0, "target_modules": ["q_proj", "down_proj"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lm")
    text.publish(stock("llama", LLAMA | {"tie_word_embeddings": True}), folder / "base")
    text.write_lines(folder / "text.jsonl", text.mixed_records(60))
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    def case(layout, steps=3, task=None, flags=(), name=None, **changes):
        source = {"target": "text", "params": {"files": str(folder / "text.jsonl"), "length": 40}}
        tree = config(
            layout,
            "sgd",
            task={"target": "lm", "params": {"sample_tokens": 3} | (task or {})},
            model={"target": f"hf:{folder / 'base'}"},
            dataloader={
                "train": source,
                "val": source,
                "global_batch_size": 8,
                "shuffle": False,
                "eval_batch_size": 16,
            },
            solver__max_iterations=steps,
            **changes,
        )
        return Case(tree, list(flags), folder=name)

    demo = yaml.safe_load((ROOT / "model_configs/demo/lm.yaml").read_text()) | {"deepspeed": LAYOUTS["zero3"]}
    small = ["solver.max_iterations=2", "task.params.sample_tokens=2", "dataloader.val.params.part=[0.998,1]"]
    cases = {
        "zero2": case("zero2", dataloader__micro_batch_size=1),
        "begun": case("zero1", 1, name="zero3"),
        "zero3": case(
            "zero3", flags=["--auto_resume"], dataloader__micro_batch_size=2, solver__activation_checkpointing="80KiB"
        ),
        "lora": case("zero3", task={"lora": LORA}, solver__activation_checkpointing="full"),
        "demo": Case(demo, small),
    }
    return run_cases(folder, 2, cases, seconds=400)


def documents_of(folder, first=0, stop=None):
    rows = TextFiles(files=[str(folder / "text.jsonl")]).rows(text.chat_tokenizer(), 40, packing=True)
    return [document for row in range(first, stop or len(rows)) for document in rows.documents(row)]


def train_plainly(model, folder):
    optimizer = torch.optim.SGD(model.parameters(), **config(optimizer="sgd")["solver"]["optimizer"]["params"])
    for step in range(3):
        stock_loss(model, documents_of(folder, 8 * step, 8 * step + 8)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_two_ranks_learn_what_a_plain_loop_does_and_from_pretrained_loads_it(runs, folder, name):
    assert runs[name].status == 0, runs[name].error
    plain = train_plainly(AutoModelForCausalLM.from_pretrained(folder / "base"), folder)
    loaded, report = AutoModelForCausalLM.from_pretrained(runs[name].folder, output_loading_info=True)
    assert not any(report.values()) and loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert distance(loaded.state_dict(), plain.state_dict()) < 1e-5
    with torch.no_grad():
        perplexity = stock_loss(plain, documents_of(folder)).exp().item()
    assert runs[name].summary["metrics"]["perplexity"] == pytest.approx(perplexity, rel=1e-4)


def test_ranks_with_different_documents_share_one_choice_of_activations(runs):
    log = (runs["zero3"].folder / "logs/log.txt").read_text()
    assert "of activations, at most" in log and "trial pass failed" not in log


def test_lora_learns_what_peft_does_and_loads_as_an_adapter(runs, folder):
    assert runs["lora"].status == 0, runs["lora"].error
    first = build(folder / "base", lora=Lora(**LORA))
    fill_module(first.model, first.starting_weights())
    plain = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "base"), peft.LoraConfig(**LORA))
    plain.base_model.model.load_state_dict(first.model.state_dict())
    base = AutoModelForCausalLM.from_pretrained(folder / "base")
    tokens = torch.arange(9)[None]
    untrained = base(tokens).logits
    torch.testing.assert_close(plain(tokens).logits, untrained)
    expected = train_plainly(plain, folder)(tokens).logits
    assert (expected - untrained).abs().max() > 0.01
    merged = peft.PeftModel.from_pretrained(base, runs["lora"].folder).merge_and_unload()
    for model in (merged, AutoModelForCausalLM.from_pretrained(runs["lora"].folder)):
        torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["zero3", "lora"])
def test_predict_writes_what_the_exported_model_does(runs, name):
    run = runs[name].folder
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run), AutoTokenizer.from_pretrained(run)
    for options, prompt in [({}, f"u:sea{text.END}\na:"), ({"chat": False}, "sea")]:
        inputs = tokenizer(prompt, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
        (line,) = predict(str(run), None, ["sea"], Path(), options | {"max_new_tokens": 6})
        assert json.loads(line) == {"prompt": "sea", "text": tokenizer.decode(written, skip_special_tokens=True)}
    sampled = list(predict(str(run), None, ["sea", "sea"], Path(), {"temperature": 2, "max_new_tokens": 6}))
    assert sampled[0] != sampled[1]
    prompts, options = ["sea", "a much longer prompt", "s", "the sea"], {"chat": False, "max_new_tokens": 6}
    together, alone = (list(predict(str(run), None, prompts, Path(), options | {"batch_size": n})) for n in (3, 1))
    assert together == alone and [json.loads(line)["prompt"] for line in alone] == prompts


def test_the_demo_trains_and_writes_samples_under_zero3(runs):
    run = runs["demo"]
    assert run.status == 0, run.error
    assert run.summary["step"] == 2 and run.summary["metrics"]["perplexity"] < 257
    assert "sample  'The ' → " in (run.folder / "logs/log.txt").read_text()
    assert AutoTokenizer.from_pretrained(run.folder)("é").input_ids == text.chat_tokenizer()("é").input_ids
    assert AutoModelForCausalLM.from_pretrained(run.folder).generation_config.eos_token_id == 256

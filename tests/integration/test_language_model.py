import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from support import text
from support.launch import LAYOUTS, ROOT, Case, config, distance, run_cases
from support.text import LLAMA, SIZES, build, stock, stock_loss
from transformers import AutoModelForCausalLM, AutoTokenizer

from dstrain.checkpoint.matching import fill_module
from dstrain.config.loading import load_config
from dstrain.data.text.rows import rows_of
from dstrain.data.text.sources import TextFiles
from dstrain.errors import UserError
from dstrain.inference.prediction import predict
from dstrain.solver.task_and_data import resolve_targets
from dstrain.tasks.lm.lora import Lora
from dstrain.tasks.lm.task import LanguageModelling

NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
GEMMA = {"head_dim": 4, "sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
ARCHITECTURES = {
    "gpt2": SIZES | NO_DROPOUT,
    "llama": LLAMA,
    "gemma2": LLAMA | GEMMA,
    "granite": LLAMA | {"logits_scaling": 4.0},
    "mixtral": LLAMA | {"num_local_experts": 3, "sliding_window": 6, "router_aux_loss_coef": 0.0},
    "bloom": {"vocab_size": 257, "hidden_size": 16, "n_layer": 2, "n_head": 4},
}
LORA = {"r": 2, "lora_alpha": 4.0, "target_modules": ["q_proj", "down_proj"]}


def compare_with_stock(task, reference, rows, length):
    batch = rows_of(rows if task.packing else [[document] for row in rows for document in row], length)
    ours = task.loss(batch, None).total / task.counts(batch)["tokens"]
    theirs = stock_loss(reference, [document for row in rows for document in row])
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    (ours + theirs).backward()
    for (name, own), other in zip(task.model.named_parameters(), reference.parameters(), strict=True):
        assert (own.grad - other.grad).norm() <= 1e-4 * other.grad.norm() + 1e-6, name


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_published_weights_give_the_stock_loss_and_gradients(architecture, tmp_path):
    reference = stock(architecture, ARCHITECTURES[architecture])
    task = build(text.publish(reference, tmp_path, max_shard_size="20KB"))
    assert all(p.is_meta for p in task.parameters()) and not any(b.is_meta for b in task.buffers())
    assert task.scorer.head and task.packing == (architecture != "bloom")
    fill_module(task.model, task.starting_weights())
    draw = np.random.default_rng(0)
    rows = [[draw.integers(257, size=size, dtype=np.int32) for size in row] for row in [(14, 2, 11), (25,), (4, 9)]]
    rows[0][2][:6] = ~rows[0][2][:6]
    compare_with_stock(task, reference, rows, 24)


def test_a_head_that_cannot_be_chunked_still_gives_the_stock_loss():
    ours, reference = stock("llama", LLAMA), stock("llama", LLAMA)
    for model in (ours, reference):
        model.lm_head = torch.nn.Sequential(torch.nn.Tanh(), model.lm_head)
    task = LanguageModelling(ours)
    assert not task.scorer.head
    compare_with_stock(task, reference, [[np.arange(5, dtype=np.int32), np.arange(9, 2, -1, dtype=np.int32)]], 12)


def test_distilgpt2_from_the_hub(tmp_path):
    name, sentences = "distilbert/distilgpt2", ["Call me Ishmael.", "The capital of France is Paris."]
    try:
        reference = AutoModelForCausalLM.from_pretrained(name)
    except OSError:
        pytest.skip("the hub cannot be reached")
    task = build(name).eval()
    fill_module(task.model, task.starting_weights())
    file = text.write_lines(tmp_path / "a.jsonl", [{"text": sentence} for sentence in sentences])
    rows = task.validation_data(TextFiles(files=[file], length=16))
    documents = [np.array(AutoTokenizer.from_pretrained(name)(line + text.END).input_ids) for line in sentences]
    with torch.no_grad():
        metrics = task.summarise(task.evaluate(rows.stack([rows.documents(0)])))
        assert metrics["perplexity"] == pytest.approx(stock_loss(reference, documents).exp().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "params", "task_params", "told"),
    [
        ("gpt2", {}, {}, "is an architecture"),
        ("./nowhere", {}, {}, "no folder"),
        ("llama", {"hiden_size": 8}, {}, "Did you mean 'hidden_size'"),
        ("llama", LLAMA | {"hidden_size": "wide"}, {}, "hidden_size"),
        ("llama", LLAMA, {"lora": Lora()}, "needs a pretrained model"),
        ("bloom", ARCHITECTURES["bloom"], {"packing": True}, "would mix"),
        ("llama", LLAMA | {"vocab_size": 100}, {}, "vocab_size is 100"),
        ("llama", LLAMA | {"max_position_embeddings": 8}, {}, "only 8 positions"),
    ],
)
def test_mistakes_are_told(name, params, task_params, told, tmp_path):
    source = TextFiles(files=[text.write_lines(tmp_path / "a.jsonl", [{"text": "abc"}])], length=16)
    with pytest.raises(UserError, match=told):
        build(name, params, **task_params).training_data(source)


def test_a_folder_is_read_without_pickles_or_its_code(tmp_path):
    stock("llama", LLAMA).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="tokenizer"):
        len(build(tmp_path).tokenizer)
    with pytest.raises(UserError, match="Did you mean 'q_proj'"):
        build(tmp_path, lora=Lora(target_modules=["qproj"]))
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled weights"):
        build(tmp_path).starting_weights()
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    with pytest.raises(UserError, match="never run"):
        build(tmp_path)


def test_weights_without_the_base_models_prefix(tmp_path):
    reference = stock("gpt2", SIZES)
    file = text.publish(reference, tmp_path) / "model.safetensors"
    save_file({name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(file).items()}, file)
    task = build(tmp_path)
    fill_module(task.model, task.starting_weights())
    assert distance(task.model.state_dict(), reference.state_dict()) == 0


def test_the_recipes_are_valid_and_the_largest_needs_neither_hub_nor_data():
    files = (ROOT / "model_configs/lm").glob("*.yaml")
    recipes = {file.stem: resolve_targets(load_config(file, []), pretrained=True) for file in files}
    largest = recipes["llama_70b_pretrain"]
    with torch.device("meta"):
        task = largest["task"].build(largest["model"].build())
        batch = task.sample_batch(largest["train"].build(), 2)
    assert sum(p.numel() for p in task.parameters()) == 70_553_706_496
    assert task.scorer.head and task.counts(batch) == {"tokens": 2 * 8192}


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

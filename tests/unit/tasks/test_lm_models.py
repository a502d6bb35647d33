"""Language models give the loss and gradients of transformers, and are read safely."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import text
from support.launch import ROOT, distance
from support.text import LLAMA, SIZES, build, stock, stock_loss
from transformers import AutoModelForCausalLM, AutoTokenizer

from dstrain.checkpoint.matching import fill_module
from dstrain.config.loading import load_config
from dstrain.data.text.rows import rows_of
from dstrain.data.text.sources import TextFiles
from dstrain.errors import UserError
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

"""What the lm task takes in: the length of rows, causal models, and weights with adapters."""

import peft
import pytest
import torch
from support import text
from support.text import ENCODER, LLAMA, SIZES, build, chat, stock
from transformers import AutoModelForCausalLM

from dstrain.checkpoint.location import Location
from dstrain.checkpoint.matching import fill_module
from dstrain.checkpoint.weights import open_weights
from dstrain.data.text.sources import TextFiles
from dstrain.errors import UserError
from dstrain.tasks.lm.causality import require_causal
from dstrain.tasks.lm.lora import Lora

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


@pytest.mark.parametrize(
    ("architecture", "params"),
    [
        ("xlm", {"vocab_size": 258, "emb_dim": 16, "n_layers": 1, "n_heads": 2, "causal": True}),
        ("roberta", ENCODER | {"vocab_size": 258, "is_decoder": True}),
    ],
)
def test_an_architecture_that_needs_a_pad_token_asks_for_one(architecture, params):
    with pytest.raises(UserError, match=rf"{architecture} needs model\.params\.pad_token_id"):
        build(architecture, params)
    model = build(architecture, params | {"pad_token_id": 257 if architecture == "xlm" else 1}).model.eval()
    with torch.no_grad():
        require_causal(model, torch.device("cpu"))

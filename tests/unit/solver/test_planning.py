"""The memory plan, for hardware that is not here."""

import math

import pytest
import transformers
from support.launch import config

from dstrain.config.loading import finish_config
from dstrain.errors import UserError
from dstrain.solver.planning.forecast import forecast
from dstrain.solver.planning.hardware import imagined_hardware

GIB = 2**30


def planned(gpus, memory, deepspeed="auto", batch=2, model=None, task="lm", length=1024, **solver):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 8, "vocab_size": 32000}
    tree = {
        "task": task,
        "model": model or {"target": "hf:llama", "params": sizes},
        "dataloader": {
            "train": {"target": "python_manual", "params": {"length": length}},
            "global_batch_size": batch * gpus,
        },
        "solver": {"max_iterations": 10, **solver},
        "deepspeed": deepspeed,
    }
    planner = forecast(finish_config(tree, [], "x.yaml"), imagined_hardware(gpus, memory * GIB, 200 * GIB, None))
    assert all(parameter.is_meta for parameter in planner.data.task.parameters())
    return planner, planner.options(every_layout=True)


def test_less_memory_brings_more_sharding():
    chosen = [planned(gpus, memory)[1][0] for gpus, memory in [(8, 80), (8, 10), (1, 16)]]
    assert all(option.fits and option.activations for option in chosen)
    assert [option.deepspeed for option in chosen][:2] == ["zero1", "zero3"]
    assert chosen[2].deepspeed.endswith("offload")


def test_an_8b_lora_with_long_rows_fits_a_24_gib_card(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    task = {"target": "lm", "params": {"lora": {"r": 16}}}
    _, (chosen, *_) = planned(1, 24, batch=8, model=f"hf:{tmp_path}", task=task, length=2048)
    assert chosen.fits and chosen.deepspeed == "zero0" and chosen.half_weights
    assert 8.03e9 * 2 < chosen.model_state < 8.03e9 * 2 + 2 * GIB  # the frozen weights have no fp32 copy


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_activations_of_a_mixture_of_experts_are_counted(precision):
    """At the least, each token keeps the two inner results of each of its experts."""
    sizes = {"num_hidden_layers": 2, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    model = {"target": "hf:qwen3_moe", "params": sizes}
    _, (chosen, *_) = planned(8, 80, batch=1, model=model, length=4096, precision=precision, compile=False)
    assert chosen.activations > 2 * 4096 * 8 * 2 * 768 * 2


def test_auto_compiles_a_long_run_on_gpus_and_gives_a_small_model_a_cuda_graph():
    assert [planned(8, 80, max_iterations=length)[1][0].compilation for length in (10, 10**4)] == ["none", "blocks"]
    data = {"train": {"target": "synthetic_images", "params": {"size": 32}}, "global_batch_size": 256}
    tree = {"model": "timm:resnet18", "dataloader": data, "solver": {"max_iterations": 10**5}}
    for gpus, expected in [(1, "cuda graph"), (2, "blocks")]:
        planner = forecast(finish_config(tree, [], "x.yaml"), imagined_hardware(gpus, 80 * GIB, 200 * GIB, None))
        assert (planner.options()[0].compilation, planner.options()[0].half_weights) == (expected, False)


def test_the_model_state_agrees_with_deepspeeds_estimator():
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs

    half = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    planner, (option,) = planned(64, 80, half)
    total = sum(parameter.numel() for parameter in planner.data.task.parameters())
    block = sum(parameter.numel() for parameter in planner.data.task.model.model.layers[0].parameters())
    theirs = estimate_zero3_model_states_mem_needs(total, block, 8, 8, False, False)[1]
    assert math.isclose(option.model_state, theirs, rel_tol=1e-3)


@pytest.mark.parametrize("given", ["lots", -1, True, "0GiB", 1.5j])
def test_a_bad_budget_names_its_key(given):
    with pytest.raises(UserError, match=r"solver\.activation_checkpointing: should be auto, none, full, or a size"):
        finish_config(config(solver__activation_checkpointing=given), [], "x.yaml")

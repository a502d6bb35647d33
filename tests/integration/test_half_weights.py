"""`solver.weights`, `precision: fp8` and the balancing loss of a mixture of experts, on two ranks."""

import numpy as np
import pytest
import torch
from support import plain, text, zoo
from support.launch import STAGES, Case, config, distance, run_cases
from support.text import LLAMA
from transformers import AutoModelForCausalLM

from dstrain.data.text.sources import TextFiles

HALF = {"solver__precision": "bf16", "solver__weights": "half"}
WIDE = LLAMA | {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.1}
EXPERTS = WIDE | {"num_local_experts": 4, "router_aux_loss_coef": 0.5}
ROUTED = {"zero0": 4, "zero2": 1, "zero3": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("half")
    text.publish(text.stock("llama", WIDE), folder / "dense")
    text.publish(text.stock("mixtral", EXPERTS), folder / "experts")
    text.write_lines(folder / "text.jsonl", [{"text": "sea whale ship "[n % 7 :] * (n % 2 + 1)} for n in range(80)])
    return folder


@pytest.fixture(scope="module", params=[2, pytest.param("gpu", marks=pytest.mark.gpu)])
def runs(request, folder, tmp_path_factory):
    def language(base, layout, micro=4, **changes):
        source = {"target": "text", "params": {"files": str(folder / "text.jsonl"), "length": 32}}
        loader = {"train": source, "global_batch_size": 8, "micro_batch_size": micro, "shuffle": False}
        settings = {"task": {"target": "lm", "params": {"sample_tokens": 0}}, "solver__max_iterations": 3}
        return Case(config(layout, "sgd", model=f"hf:{folder / base}", dataloader=loader, **settings | changes))

    still = {"solver__optimizer__params__lr": 1e-6, "solver__max_iterations": 1}
    cases = {f"still-{stage}": Case(config(stage, **HALF, **still)) for stage in STAGES}
    cases |= {f"sums-{stage}": Case(config(stage, task="support.unusual.Cancelling", **HALF)) for stage in STAGES}
    cases |= {f"auto-{stage}": Case(config(stage, solver__precision="bf16")) for stage in ("zero2", "zero3")}
    cases["auto-unfit"] = Case(config("zero3", model="support.unusual.NeedsFp32", solver__precision="bf16"))
    cases |= {name: language("dense", "auto", solver__precision=name) for name in ("fp32", "bf16", "fp8")}
    cases["fp8-unfit"] = Case(config(solver__precision="fp8"))
    cases["contradiction"] = Case(config({"bf16": {"enabled": True}}, solver__precision="auto", solver__weights="fp32"))
    cases |= {f"experts-{stage}": language("experts", stage, micro) for stage, micro in ROUTED.items()}
    on_gpu = request.param == "gpu"
    return run_cases(tmp_path_factory.mktemp("runs"), 1 if on_gpu else 2, cases, gpu=on_gpu, seconds=300)


@pytest.mark.parametrize("stage", STAGES)
def test_the_masters_start_from_the_unrounded_weights(runs, stage):
    start = {name: weight for name, weight in plain.fresh().named_parameters() if weight.requires_grad}
    found = runs[f"still-{stage}"].weights()
    assert distance({name: found[name] for name in start}, start) < 1e-5
    assert distance({name: weight.bfloat16() for name, weight in start.items()}, start) > 1e-4


@pytest.mark.parametrize("stage", STAGES)
def test_gradients_are_summed_in_fp32(runs, stage):
    """Three passes give 1024, 1 and -1024. In bf16 they would add up to 0."""
    assert runs[f"sums-{stage}"].weights()["gain"].item() == pytest.approx(4 - 6 * 0.1)


def test_auto_takes_half_weights_for_transformers_and_on_zero3_if_the_model_can_run_with_them(runs):
    half = {name for name in ("auto-zero2", "auto-zero3", "auto-unfit", "bf16") if "bf16 weights" in runs[name].output}
    assert half == {"auto-zero3", "bf16"} and runs["auto-unfit"].status == 0
    assert distance(runs["auto-zero3"].weights(), plain.train(plain.fresh(zoo.Net))) < 2e-2


def test_bf16_and_fp8_come_close_to_fp32_and_differ_from_each_other(runs, folder):
    start, exact = AutoModelForCausalLM.from_pretrained(folder / "dense").state_dict(), runs["fp32"].weights()

    def norm(first, second):
        return torch.cat([(first[name] - second[name]).flatten() for name in second]).norm()

    errors = {name: norm(runs[name].weights(), exact) / norm(start, exact) for name in ("bf16", "fp8")}
    assert 0 < 2 * errors["bf16"] < errors["fp8"] < 0.25
    assert "fp8 over bf16 weights" in runs["fp8"].output


def test_settings_that_cannot_hold_are_refused(runs):
    assert "fp8 needs repeated blocks" in runs["fp8-unfit"].error
    assert "solver.weights is fp32" in runs["contradiction"].error


@pytest.mark.parametrize("stage", ROUTED)
def test_the_balancing_loss_is_that_of_transformers_on_the_whole_batch(runs, folder, stage):
    rows = TextFiles(files=[str(folder / "text.jsonl")]).rows(text.chat_tokenizer(), 32, packing=True)

    def trained(coefficient):
        model = AutoModelForCausalLM.from_pretrained(folder / "experts")
        optimizer = plain.make_optimizer("sgd", model.parameters())
        for step in range(3):
            documents = [each for row in range(8 * step, 8 * step + 8) for each in rows.documents(row)]
            inputs = [torch.from_numpy(np.array(each[:-1])).long() for each in documents]
            tokens = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True, padding_value=-1)
            balancing = model(tokens.clamp(min=0), attention_mask=tokens >= 0, output_router_logits=True).aux_loss
            (text.stock_loss(model, documents) + coefficient * balancing).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    found = AutoModelForCausalLM.from_pretrained(runs[f"experts-{stage}"].folder).state_dict()
    assert distance(found, trained(0.5)) < 1e-5
    assert distance(found, trained(0.0)) > 1e-3
    assert 0.9 < runs[f"experts-{stage}"].rows("train")[-1]["balancing_loss"] < 2

"""The features that need a compiler: NVMe offload and torch.compile."""

import shutil

import pytest
from support import plain, text, zoo
from support.launch import STAGES, VAL, Case, config, distance, run_cases
from support.operators import CAN_BUILD

LLAMA = text.LLAMA | {"num_hidden_layers": 4, "hidden_size": 32, "intermediate_size": 96}
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


@pytest.mark.skipif(not CAN_BUILD, reason="needs libaio")
def test_nvme_offload_learns_averages_and_resumes(tmp_path):
    offload = {"device": "nvme", "nvme_path": str(tmp_path / "nvme")}
    zero = {
        "stage": 3,
        "offload_optimizer": offload,
        "offload_param": offload | {"max_in_cpu": 0},
        "sub_group_size": 500_000,
    }
    common = {
        "model": "support.zoo.WideNet",
        "solver__ema": {"decay": 0.7},
        "dataloader__val": VAL,
        "dataloader__micro_batch_size": 4,
    }
    stop, resume = {"FAULT": "SIGTERM 0 update 4"}, ["--auto_resume"]
    cases = {name: Case(config({"zero_optimization": zero}, name, **common)) for name in ("adamw", "lamb")}
    cases["skipping"] = Case(cases["adamw"].config, env={"INFINITE_LOSS": "2"})
    cases["bundled"] = Case(config(optimizer="adamw", **common), ["deepspeed", "zero3_nvme"])
    for name, (first, second) in {
        "onto": (config("zero1", "adamw", **common), cases["adamw"].config),
        "off": (cases["adamw"].config, config("zero0", "adamw", **common)),
    }.items():
        cases[f"{name}-stopped"], cases[name] = Case(first, resume, stop, name), Case(second, resume)
    runs = run_cases(tmp_path, 2, cases, seconds=1800)  # without `make test`, the operators are compiled in here
    for name in ("adamw", "lamb", "skipping", "bundled", "onto", "off"):
        settings = {"optimizer": "lamb" if name == "lamb" else "adamw", "skip": [2] * (name == "skipping")}
        for file, decay in [("model", None), ("ema", 0.7)]:
            expected = plain.train(plain.fresh(zoo.WideNet), decay=decay, **settings)
            assert distance(runs[name].weights(file), expected) < 1e-4, (name, file)
    assert list((tmp_path / "nvme").iterdir()) == []


@pytest.fixture(scope="module", params=[2, pytest.param("gpu", marks=pytest.mark.gpu)])
def runs(request, tmp_path_factory):
    def compiled(layout, **changes):
        return config(layout, "sgd", solver__compile=True, solver__deterministic=True, **changes)

    folder, on_gpu = tmp_path_factory.mktemp("compiled"), request.param == "gpu"
    uneven = {"dataloader__micro_batch_size": 4, "solver__clip_grad_norm": 0.7, "dataloader__val": VAL}
    cases = {stage: Case(compiled(stage, **uneven)) for stage in STAGES}
    cases["no-blocks"] = Case(compiled("zero1", model="support.zoo.pointwise_net"))
    cases["no-blocks-sharded"] = Case(compiled("zero3", model="support.zoo.pointwise_net"))
    cases["branches"] = Case(compiled("zero3", model="support.unusual.RoutedBlocks"))
    cases["branches-eager"] = Case(config("zero3", "sgd", model="support.unusual.RoutedBlocks"))

    text.publish(text.stock("llama", LLAMA | {"attention_dropout": 0.1}), folder / "base")
    source = {"files": text.write_lines(folder / "text.jsonl", text.mixed_records(200)), "length": 32}
    language = {
        "task": {"target": "lm", "params": {"sample_tokens": 0}},
        "model": f"hf:{folder / 'base'}",
        "dataloader": {"train": {"target": "text", "params": source}, "global_batch_size": 8, "micro_batch_size": 4},
        "solver__precision": "bf16",
        "solver__activation_checkpointing": "260KiB",
    }
    cases["whole"] = Case(compiled("zero3", **language))
    cases["begun"] = Case(compiled("zero3", **language), ["solver.max_iterations=3"], folder="resumed")
    cases["resumed"] = Case(compiled("zero3", **language), ["--auto_resume"])
    return run_cases(folder, 1 if on_gpu else 2, cases, gpu=on_gpu, seconds=900)


@pytest.mark.parametrize("stage", STAGES)
def test_compiled_blocks_learn_what_a_plain_loop_does(runs, stage):
    assert distance(runs[stage].weights(), plain.train(optimizer="sgd", clip=0.7)) < 1e-5
    assert ", compiled" in runs[stage].output and "trains eagerly" not in runs[stage].output


def test_a_model_without_blocks_is_compiled_whole_unless_it_is_sharded(runs):
    for name in ("no-blocks", "no-blocks-sharded"):
        assert distance(runs[name].weights(), plain.train(plain.fresh(zoo.pointwise_net), "sgd")) < 1e-5
        assert ("trains eagerly" in runs[name].output) == name.endswith("sharded")


def test_a_block_that_cannot_be_compiled_trains_eagerly_after_one_line(runs):
    assert distance(runs["branches"].weights(), runs["branches-eager"].weights()) == 0
    assert runs["branches"].output.count("trains eagerly") == 1 and "Traceback" not in runs["branches"].output


def test_a_language_model_with_half_weights_dropout_and_a_budget_resumes_bit_for_bit(runs):
    output = runs["resumed"].output
    assert all(words in output for words in ("ZeRO-3, bf16 weights, compiled", "the compiler picks", "Resumed from"))
    assert "trains eagerly" not in output
    assert distance(runs["resumed"].weights(), runs["whole"].weights()) == 0


@pytest.mark.gpu
def test_a_small_model_replays_a_cuda_graph_and_learns_the_same(tmp_path):
    case = Case(config("auto", "sgd", model="support.zoo.NormNet", solver__compile=True, dataloader__val=VAL))
    run = run_cases(tmp_path, 1, {"small": case}, gpu=True, seconds=300)["small"]
    assert "CUDA graph" in run.output and "trains eagerly" not in run.output
    assert distance(run.weights(), plain.train(plain.fresh(zoo.NormNet), "sgd")) < 1e-4

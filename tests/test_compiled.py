"""The features that need a compiler: NVMe offload and torch.compile."""

import shutil

import pytest
from support import plain, zoo
from support.launch import VAL, Case, config, distance, run_cases
from support.operators import CAN_BUILD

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


def test_a_compiled_model_learns_the_same(tmp_path):
    common = {"model": "support.zoo.NormNet", "solver__compile": True}
    cases = {
        "zero1": Case(config("zero1", "sgd", **common, solver__activation_checkpointing="full")),
        "zero3": Case(config("zero3", "sgd", model="support.zoo.WideNet", solver__compile=True)),
    }
    runs = run_cases(tmp_path, 1, cases, seconds=400)
    assert distance(runs["zero1"].weights(), plain.train(plain.fresh(zoo.NormNet), "sgd")) < 1e-5
    assert distance(runs["zero3"].weights(), plain.train(plain.fresh(zoo.WideNet), "sgd")) < 1e-5

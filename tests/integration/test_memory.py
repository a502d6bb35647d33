"""Budgets, plans and the sharded build, through the launcher."""

import json
import math
import re
import subprocess

import pytest
import torch
from support import large, plain
from support.launch import BIN, ROOT, STAGES, Case, config, distance, environment, run_cases

AWKWARD = {"target": "support.large.Awkward"}


def deep(stage, budget, **params):
    model = {"target": "support.large.Deep", "params": params}
    return config(stage, "sgd", model=model, solver__activation_checkpointing=budget, solver__max_iterations=3)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    cases = {
        f"{budget}-{stage}": Case(deep(stage, budget), ["task.target=support.allocations.Measured"])
        for stage in STAGES
        for budget in ("none", "320KiB")
    }
    for budget in ("none", "380KiB"):
        cases[f"uneven-{budget}"] = Case(deep("zero3", budget, uneven=True))
        cases[f"synced-{budget}"] = Case(deep("zero3_offload", budget), ["--sync_bn"])
    cases["too-small"] = Case(deep("zero0", "1KiB"))
    cases["sharded"] = Case(config("zero3", model=AWKWARD), env={"HOLLOW_SHARE": str(folder / "hollow")})
    cases["impossible"] = Case(config("auto", solver__memory_limit="100MiB"))
    cases["roomy"] = Case(config("auto"))
    for name in ("classification", "replknet"):
        demo = {"base": f"demo/{name}", "deepspeed": "zero3"}
        cases[name] = Case(demo, ["solver.max_iterations=2", "dataloader.eval_batch_size=512"])
    return run_cases(folder, 2, cases, seconds=200)


def bytes_alive(run):
    """On the rank that holds the most."""
    return max(map(int, re.findall(r"<(\d+) bytes alive>", run.output)))


@pytest.mark.parametrize("stage", STAGES)
def test_a_budget_is_kept_and_changes_no_bit_of_weights_dropout_or_statistics(runs, stage):
    whole, held = (bytes_alive(runs[f"{budget}-{stage}"]) for budget in ("none", "320KiB"))
    assert held <= 320 * 1024 < whole / 2
    assert distance(runs[f"320KiB-{stage}"].weights(), runs[f"none-{stage}"].weights()) == 0


@pytest.mark.parametrize("case", ["uneven", "synced"])
def test_a_budget_copes_with_ranks_that_differ_or_talk(runs, case):
    assert distance(runs[f"{case}-380KiB"].weights(), runs[f"{case}-none"].weights()) == 0


def test_a_budget_that_cannot_be_met_is_a_mistake(runs):
    assert runs["too-small"].status == 2
    assert "need at least" in runs["too-small"].error


def test_a_sharded_build_gives_the_plain_model(runs):
    assert json.loads((runs["sharded"].folder.parent / "hollow").read_text()) > 0.5
    assert distance(runs["sharded"].weights(), plain.train(plain.fresh(large.Awkward))) < 1e-5


@pytest.mark.parametrize("name", ["classification", "replknet"])
def test_the_demos_are_built_sharded_and_train(runs, name):
    assert runs[name].summary["step"] == 2
    assert math.isfinite(runs[name].summary["metrics"]["loss"])


def test_auto_is_plain_when_there_is_room_and_stays_auto_in_the_saved_config(runs):
    folder = runs["roomy"].folder
    chosen = json.loads((folder / "configs/plan.json").read_text())["chosen"]
    assert (chosen["deepspeed"], chosen["micro_batch_size"], chosen["activation_checkpointing"]) == ("zero0", 8, "none")
    assert "deepspeed: auto" in (folder / "configs/config.yaml").read_text()
    assert distance(runs["roomy"].weights(), plain.train()) < 1e-5


def test_a_limit_that_cannot_be_met_says_what_is_needed(runs):
    assert runs["impossible"].status == 2
    assert "the leanest layout needs" in runs["impossible"].error


def test_a_run_stays_within_its_limit_and_resumes_with_its_plan(tmp_path):
    """Plainly this takes 0.8 GiB for activations, and the process as much again."""
    tree = deep("auto", "auto", side=224, dropout=0.0)
    tree["dataloader"]["global_batch_size"] = 24
    tree["solver"] |= {"memory_limit": "1300MiB", "max_iterations": 1}
    again = Case(tree, ["--auto_resume", "solver.max_iterations=2"], folder="first")
    runs = run_cases(tmp_path, 1, {"first": Case(tree), "again": again}, seconds=200)
    assert runs["again"].summary["step"] == 2
    assert runs["again"].summary["peak_memory_bytes"] < 1300 * 2**20
    assert "takes the first of these" in runs["first"].output
    announced = [re.search(r"\(micro-batch.*", run.output)[0] for run in runs.values()]
    assert announced[0] == announced[1]


def test_the_command_plans_for_images_that_are_not_here(tmp_path):
    recipe = ROOT / "model_configs/classification/resnet50_imagenet.yaml"
    command = [BIN / "dstrain", "plan", "--config_file", recipe, "--gpus", "2", "--gpu_memory", "6GiB"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, check=True)
    assert "25,557,032 parameters" in done.stdout
    assert all(stage in done.stdout for stage in STAGES[1:])
    assert "A run takes the first line" in done.stdout


@pytest.mark.gpu
def test_budgets_on_a_gpu(tmp_path):
    cases = {
        f"{budget}-{stage}": Case(deep(stage, budget), ["solver.deterministic=true"])
        for stage in ("zero0", "zero3")
        for budget in ("none", "400KiB")
    }
    runs = run_cases(tmp_path, min(torch.cuda.device_count(), 2), cases, gpu=True)
    for stage in ("zero0", "zero3"):
        assert distance(runs[f"400KiB-{stage}"].weights(), runs[f"none-{stage}"].weights()) < 1e-6

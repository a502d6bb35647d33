"""Runs that version 0.1.0 began go on with no flag, and end where that version ended them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.launch import ROOT, Case, distance, read_all, run_cases

FIXTURES = ROOT / "tests/fixtures/released_runs"
NAMES = ["classification", "gpt2", "gpt2_without_dropout", "moco", "pvqvae", "vit"]
WAYS = ["auto_resume", "resume_name"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each run goes on once from the user's config file, and once from the config that it saved."""
    folder, cases = tmp_path_factory.mktemp("released"), {}
    shutil.copytree(FIXTURES / "configs", folder / "configs")
    for name in NAMES:
        for way in WAYS:
            shutil.copytree(FIXTURES / "stopped" / name, folder / (copy := f"{name}-{way}"))
            flags = ["--auto_resume"] if way == "auto_resume" else ["--resume_name", copy]
            cases[copy] = Case({"base": f"configs/{name}.yaml"}, flags)
    return run_cases(folder, 1, cases)


def final(name, kind="model"):
    return load_file(FIXTURES / f"final/{name}-{kind}.safetensors")


def stopped(name):
    return read_all(FIXTURES / "stopped" / name)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", NAMES)
def test_a_run_resumes_with_no_flag(runs, name, way):
    run = runs[f"{name}-{way}"]
    assert run.status == 0, run.error
    assert "Resumed from" in run.output and run.summary["step"] == 8


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", [name for name in NAMES if name != "gpt2"])
def test_the_final_weights_are_those_of_the_unbroken_run(runs, name, way):
    assert distance(runs[f"{name}-{way}"].weights(), final(name)) < 1e-4


@pytest.mark.parametrize("way", WAYS)
def test_so_is_their_average(runs, way):
    assert distance(runs[f"classification-{way}"].weights("ema"), final("classification", "ema")) < 1e-4


@pytest.mark.parametrize("way", WAYS)
def test_with_other_dropout_masks_a_language_model_comes_close(runs, way):
    """Version 0.1.0 drew a CPU's masks in its own way, so the two runs differ by the noise of dropout."""
    expected = final("gpt2")

    def gap(weights):
        return torch.cat([(weights[name] - expected[name]).flatten() for name in expected]).norm()

    assert gap(runs[f"gpt2-{way}"].weights()) < 0.2 * gap(stopped("gpt2"))

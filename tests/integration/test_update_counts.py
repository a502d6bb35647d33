"""What an update costs besides its arithmetic, counted on two ranks. None of it depends on the device."""

import json
import re

import pytest
from support import text
from support.launch import Case, config, run_cases

UPDATES, ACCUMULATION = 5, 2
SIZES = text.LLAMA | {"num_hidden_layers": 4, "initializer_range": 0.02}
# With the number of blocks, of their kinds, and of the other layers that have weights.
MODELS = {
    "llama": ("hf:llama", SIZES, 4, 1, 3),
    "qwen3": ("hf:qwen3", SIZES | {"head_dim": 8}, 4, 1, 3),
    "vit": ("timm:vit_tiny_patch16_224", {"img_size": 32, "embed_dim": 24, "depth": 5, "drop_path_rate": 0.2}, 5, 3, 4),
    "resnet50": ("timm:resnet50", {"channels": [4, 8, 8, 16]}, 16, 8, 3),
    "replknet": (
        "replknet",
        {"kernels": [13] * 4, "depths": [1, 1, 3, 1], "widths": [8] * 4, "drop_path_rate": 0.2},
        12,
        9,
        22,
    ),
}
# These read tensors that lie on the host, or are the CPU's stand-ins for a GPU's kernels.
ON_THE_HOST = ("ranks.py:result", "document_attention.py:", "augment.py:", "images.py:", "crop.py:", "synthetic.py:")


def case(folder, name, model, params, layout, length=32, **changes):
    if model.startswith("hf:"):
        task = {"target": "support.counting.CountingLanguageModelling", "params": {"sample_tokens": 0}}
        data = {"target": "text", "params": {"files": str(folder / "text.jsonl"), "length": length}}
    else:
        task = "support.counting.CountingClassification"
        data = {"target": "synthetic_images", "params": {"size": 32, "count": 64}}
    settings = {
        "task": task,
        "model": {"target": model, "params": params},
        "dataloader": {"train": data, "global_batch_size": 4 * ACCUMULATION, "micro_batch_size": 2},
        "solver__precision": "bf16",
        "solver__max_iterations": UPDATES + 1,
        "solver__clip_grad_norm": 1.0,
        "solver__ema": {"decay": 0.9},
    }
    # A run's folder with the name of an architecture would be taken for a pretrained model.
    return Case(
        config(layout, "adamw", **settings | changes),
        env={"COUNTS": str(folder / f"{name}.counts")},
        folder=f"run-{name}",
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counts")
    text.write_lines(folder / "text.jsonl", [{"text": "sea whale "[: n % 9 + 1] * (n % 5 + 1)} for n in range(300)])
    stage3 = {"zero_optimization": {"stage": 3}}
    cases = {name: case(folder, name, *MODELS[name][:2], stage3, solver__compile=True) for name in MODELS}
    for name in ("llama", "resnet50"):
        for stage in ("zero0", "zero1", "zero2"):
            cases[f"{name}-{stage}"] = case(folder, f"{name}-{stage}", *MODELS[name][:2], stage)
    wide = SIZES | {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "num_hidden_layers": 8}
    cases["wide"] = case(folder, "wide", "hf:qwen3", wide, stage3, dataloader__micro_batch_size=4)
    return run_cases(folder, 2, cases, seconds=900)


def lines_of(runs, name):
    assert runs[name].status == 0, runs[name].error
    return [json.loads(line) for line in (runs[name].folder.parent / f"{name}.counts").read_text().splitlines()]


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_block_is_one_graph_that_is_compiled_once(runs, name):
    start, *later = lines_of(runs, name)
    assert "bf16 weights, compiled" in runs[name].output and "trains eagerly" not in runs[name].output
    assert later[-1]["breaks"] == start["breaks"]
    assert later[-1]["graphs"] == later[0]["graphs"]
    assert 0 < later[0]["graphs"] - start["graphs"] <= MODELS[name][3]
    if name in ("llama", "qwen3"):
        assert len({count for line in later for count in line["documents"]}) > 1


@pytest.mark.parametrize("name", MODELS)
def test_a_block_is_gathered_at_most_twice_for_each_micro_batch(runs, name):
    *_, before, after = lines_of(runs, name)
    blocks, others = MODELS[name][2], MODELS[name][4]
    assert 0 < after["gathers"] - before["gathers"] <= 2 * ACCUMULATION * blocks + 2 * others


@pytest.mark.parametrize("name", [*MODELS, *(f"{model}-zero{n}" for model in ("llama", "resnet50") for n in range(3))])
def test_only_deepspeed_reads_a_result_between_log_steps(runs, name):
    first, *later = lines_of(runs, name)[1:]
    assert "trainer.py:read_results" in first["reads"]  # the first update is read, so the count can see a read
    readers = {reader for line in later for reader in line["reads"] if not reader.startswith(ON_THE_HOST)}
    assert readers == (set() if name.endswith("zero0") else {"deepspeed"})


def test_zero3_sends_half_precision_weights_and_fp32_gradients(runs):
    """Each of two ranks sends half of the weights twice, and gloo's reduction sends all gradients."""
    *_, before, after = lines_of(runs, "wide")
    parameters = int(re.search(r"Training (\S+) parameters", runs["wide"].output)[1].replace(",", ""))
    assert 5 < (after["bytes"] - before["bytes"]) / parameters <= (2 * 2 / 2 + 4) * 1.01

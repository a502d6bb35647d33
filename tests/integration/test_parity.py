"""Every layout learns what a plain PyTorch loop learns."""

import functools
import itertools

import pytest
from support import plain, zoo
from support.launch import LAYOUTS, OPTIMIZERS, STAGES, Case, config, distance, run_cases

from dstrain.config.loading import read_deepspeed_json

GRID = list(itertools.product(LAYOUTS, OPTIMIZERS, (1, 4)))
HALF_MODES = {
    "bf16-autocast": ({"solver__precision": "bf16"}, {}),
    "fp16-autocast": ({"solver__precision": "fp16"}, {"fp16": {"enabled": False, "initial_scale_power": 10}}),
    "bf16-weights": ({"solver__precision": "auto"}, {"bf16": {"enabled": True}}),
    "fp16-weights": ({"solver__precision": "auto"}, {"fp16": {"enabled": True, "initial_scale_power": 10}}),
}
HALF_GRID = list(itertools.product([*STAGES, "zero2_offload", "zero3_offload"], HALF_MODES))
CLIP = 0.7


def half_config(layout, mode):
    changes, sections = HALF_MODES[mode]
    json = LAYOUTS[layout] if isinstance(LAYOUTS[layout], dict) else read_deepspeed_json(layout)
    changes = changes | {"model__target": "support.zoo.NormNet", "solver__sync_bn": True}
    changes["solver__weights"] = "fp32" if "autocast" in mode else "auto"
    return config(json | sections, "sgd", solver__clip_grad_norm=0.2, **changes)


@pytest.fixture(scope="module", params=[1, 2, pytest.param("gpu", marks=pytest.mark.gpu)])
def runs(request, tmp_path_factory):
    ranks = 1 if request.param == "gpu" else request.param
    cases = {}
    for layout, optimizer, accumulation in GRID:
        changes = {"dataloader__micro_batch_size": 16 // ranks // accumulation, "solver__ema": {"decay": 0.7}}
        # Half of the cases clip. The others show that DeepSpeed's default clipping at 1 is off.
        changes["solver__clip_grad_norm"] = CLIP if accumulation == 4 else None
        cases[f"{layout}-{optimizer}-{accumulation}"] = Case(config(layout, optimizer, **changes))
    for layout, mode in HALF_GRID:
        cases[f"{layout}-{mode}"] = Case(half_config(layout, mode), env={"DSTRAIN_EMULATE_FP16": "1"})
    return run_cases(tmp_path_factory.mktemp("parity"), ranks, cases, gpu=request.param == "gpu")


@functools.cache
def reference(optimizer, clip, decay=None):
    return plain.train(optimizer=optimizer, clip=clip, decay=decay)


@pytest.mark.parametrize(("layout", "optimizer", "accumulation"), GRID)
def test_fp32_weights_and_their_average_match(runs, layout, optimizer, accumulation):
    run, clip = runs[f"{layout}-{optimizer}-{accumulation}"], CLIP if accumulation == 4 else None
    assert distance(run.weights(), reference(optimizer, clip)) < 1e-5
    assert distance(run.weights("ema"), reference(optimizer, clip, decay=0.7)) < 1e-5


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_reference_can_tell_the_faults_apart(optimizer):
    assert distance(reference(optimizer, None), plain.fresh().state_dict()) > 1e-2
    assert distance(reference(optimizer, None), reference(optimizer, 1.0)) > 1e-4
    assert distance(reference(optimizer, None), reference(optimizer, CLIP)) > 1e-4


@pytest.mark.parametrize(("layout", "mode"), HALF_GRID)
def test_half_precision_comes_close_with_batch_norm(runs, layout, mode):
    run, start = runs[f"{layout}-{mode}"], dict(plain.fresh(zoo.NormNet).named_parameters())
    expected, found = plain.train(plain.fresh(zoo.NormNet), "sgd", clip=0.2), run.weights()
    learned = distance({name: expected[name] for name in start}, start)
    error = distance({name: found[name] for name in start}, {name: expected[name] for name in start})
    assert 0 < error < learned * (0.15 if "bf16" in mode else 0.02)
    assert distance(found, expected) < (2e-2 if "bf16" in mode else 2e-3)
    assert mode.replace("-", " ") in run.output
    assert run.summary["skipped_updates"] == 0

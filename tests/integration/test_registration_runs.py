"""OMNet on two real ranks: it learns what a plain loop learns, resumes exactly, and its run predicts."""

import json

import numpy as np
import pytest
import torch
import yaml
from support.launch import ROOT, STAGES, Case, config, distance, run_cases
from support.registration import SHALLOW, Pairs, twin_networks

import dstrain
from dstrain.config.loading import load_config
from dstrain.data.clouds.sources import SyntheticShapes
from dstrain.data.sampler import SampleRng
from dstrain.inference.prediction import predict
from dstrain.solver.task_and_data import resolve_targets
from dstrain.tasks.registration.task import Registration

RATE = 1e-3
NETWORK = {"task": "omnet", "model": {"target": "omnet", "params": SHALLOW}, "solver__optimizer__params": {"lr": RATE}}
# BatchNorm over only a few pairs would magnify rounding beyond any tolerance.
BATCH = 64
PLAIN = NETWORK | {
    "dataloader__train": "support.registration.Pairs",
    "dataloader__global_batch_size": BATCH,
    "solver__max_iterations": 2,
}
SHAPES = {"target": "synthetic_shapes", "params": {"count": 4, "points": 16, "pairs_per_shape": 12}}
DRAWN = NETWORK | {
    "dataloader__train": SHAPES,
    "dataloader__val": {"target": "synthetic_shapes", "params": {"count": 5, "points": 16, "seed": 1}},
    "dataloader__shuffle": True,
    "solver__eval_iterations": 1,
    "solver__optimizer__params": {"lr": RATE, "momentum": 0.9},
}
HALF_WEIGHTS = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}


def drawn(layout, updates, **changes):
    return config(layout, **DRAWN | changes, solver__max_iterations=updates)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    demo = yaml.safe_load((ROOT / "model_configs/demo/omnet.yaml").read_text())
    folder, resume = tmp_path_factory.mktemp("registration"), ["--auto_resume"]
    cases = {
        **{stage: Case(config(stage, **PLAIN, solver__sync_bn=True)) for stage in STAGES},
        "accumulated": Case(config("zero2", **PLAIN, dataloader__micro_batch_size=BATCH // 4)),
        "whole": Case(drawn("zero2", 3)),
        "stopped": Case(drawn("zero2", 2), folder="resumed"),
        "resumed": Case(drawn("zero2", 3), resume),
        "to-move": Case(drawn("zero2", 2), folder="moved"),
        "moved": Case(drawn("zero3", 3), resume),
        "synchronised": Case(drawn("zero2", 3, solver__sync_bn=True)),
        "to-one-rank": Case(drawn("zero2", 2, solver__sync_bn=True)),
        "half": Case(drawn(HALF_WEIGHTS, 2, solver__precision="auto", solver__activation_checkpointing="full")),
        "demo": Case(demo, ["deepspeed=zero3", "solver.max_iterations=2", "dataloader.val.params.pairs_per_shape=2"]),
    }
    return run_cases(folder, 2, cases, seconds=400)


def plain_loop(micro_batch):
    plain, data = twin_networks(SHALLOW)[1], Pairs()
    optimizer = torch.optim.SGD(plain.parameters(), lr=RATE)
    for update in range(2):
        for first in range(BATCH * update, BATCH * (update + 1), micro_batch):
            (plain(*data[first : first + micro_batch])[0] * micro_batch / BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()
    return plain.named_as_dstrain()


@pytest.mark.parametrize("name", [*STAGES, "accumulated"])
def test_each_stage_learns_what_the_straightforward_loop_learns(runs, name):
    expected, start = plain_loop(BATCH // 4 if name == "accumulated" else BATCH), twin_networks(SHALLOW)[0].state_dict()
    if name == "accumulated":  # the ranks' running statistics are averaged, whereas one loop's follow each other
        expected = {key: tensor for key, tensor in expected.items() if tensor.requires_grad}
    found = runs[name].weights()
    assert distance({key: found[key].view_as(tensor) for key, tensor in expected.items()}, expected) < 1e-5
    assert (found["iterations.2.pool.weight"] - start["iterations.2.pool.weight"]).abs().max() > 1e-4


def test_a_resumed_run_is_the_same_bit_for_bit_and_close_on_another_stage(runs):
    assert distance(runs["resumed"].weights(), runs["whole"].weights()) == 0
    assert runs["resumed"].summary["metrics"] == runs["whole"].summary["metrics"]
    assert distance(runs["moved"].weights(), runs["whole"].weights()) < 1e-5


def test_one_rank_goes_on_from_two(runs):
    stopped = runs["to-one-rank"]
    dstrain.train(drawn("zero0", 3), output=stopped.folder.parent, name=stopped.folder.name, auto_resume=True)
    assert distance(stopped.weights(), runs["synchronised"].weights()) < 1e-5


def test_validation_pairs_are_fixed_and_the_lowest_score_is_the_best(runs):
    whole = runs["whole"]
    pairs = Registration(torch.nn.Identity()).validation_data(SyntheticShapes(points=16))
    first, other_seed, second = (
        np.vstack(pairs.sample(index, SampleRng(seed))[:2]) for index, seed in [(0, 0), (0, 7), (1, 0)]
    )
    assert np.array_equal(first, other_seed)
    assert not np.allclose(first, second)
    assert whole.summary["metrics"]["count"] == 5
    assert whole.summary["best"]["step"] == min(whole.rows("val"), key=lambda row: row["score"])["step"]


@pytest.mark.parametrize("name", ["half", "demo"])
def test_half_weights_and_the_demo_train(runs, name):
    assert runs[name].status == 0, runs[name].error
    assert (runs[name].summary["step"], runs[name].summary["skipped_updates"]) == (2, 0)
    assert list(runs[name].folder.glob("images/**/*.png"))


def test_a_run_predicts_from_its_folder(runs, tmp_path):
    cloud = np.random.default_rng(0).random((30, 3))
    np.save(tmp_path / "a.npy", cloud)
    np.savetxt(tmp_path / "b.xyz", cloud[:20])
    files = [str(tmp_path / name) for name in ("a.npy", "b.xyz")]
    (line,) = predict(str(runs["whole"].folder), None, files, tmp_path / "out", {"refine": False})
    turn = np.array(json.loads(line)["transform"])[:3, :3]
    assert turn @ turn.T == pytest.approx(np.eye(3))
    assert runs["whole"].weights()["training_points"] == 16


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("model_configs/registration/*.yaml")), ids=lambda path: path.stem)
def test_recipes_name_only_what_exists(recipe):
    assert resolve_targets(load_config(recipe), pretrained=False).keys() == {"train", "val", "task", "model"}

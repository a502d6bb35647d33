"""The sandwich and the six phases, on two ranks."""

import csv
import json
import shutil

import pytest
import torch
import yaml
from PIL import Image
from support import plain, zoo
from support import supernet as reference
from support.launch import ROOT, STAGES, VAL, Case, config, distance, run_cases
from torch.optim.swa_utils import update_bn

from dstrain.config.loading import load_config
from dstrain.data.sampler import shuffled
from dstrain.errors import UserError
from dstrain.inference.prediction import open_run, predict
from dstrain.models.supernet.naming import find
from dstrain.models.supernet.networks import regnet_supernet

SPACE = {
    "size": [4, 6],
    "stem": {"width": 8, "stride": 1},
    "stages": [
        {"depth": [1, 2], "width": [8, 16], "kernel": [1, 3], "expansion": [1, 2], "group_width": 4, "stride": 1},
        {"depth": 1, "width": [16, 24], "group_width": 8},
    ],
}
MODEL = {"space": SPACE, "num_classes": 7, "zero_residuals": False}
SEARCH = {"flops_range": ["10K", "60K"], "count": 9, "budget": "30K"}
TURNS = {"subnets": ["largest", "random", "middle"], "per_update": 2, "distance": "l2", "label_weight": 0.5}
STEPS, RESUME = 2, ["--auto_resume"]
TUNE = ["--phase", "finetune_subnet", "solver.max_iterations=2"]
DEMO = load_config(
    ROOT / "model_configs/demo/bignas.yaml",
    [("solver.max_iterations", 2), ("deepspeed", "zero3"), ("task.params.calibration.samples", 128)],
)


def supernet(layout="zero0", **changes):
    params = {"label_smoothing": 0.1, "calibration": {"samples": 32, "batch_size": 16}}
    common = {
        "task": {"target": "support.supernet.Troubled", "params": params},
        "model": {"target": "regnet_supernet", "params": MODEL},
        "dataloader__val": VAL,
        "solver__max_iterations": STEPS,
        "solver__sync_bn": True,
    }
    return config(layout, "sgd", **common | changes)


def phase(name, *flags, folder="zero3", layout="zero0", **env):
    return Case(supernet(layout), ["--phase", name, *flags], env, folder)


def search(**changes):
    return f"task.params.search={json.dumps(SEARCH | changes)}"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("supernet")
    weights, budget = ["--load_path", folder / "zero3"], f"task.params.search.budget={SEARCH['budget']}"
    recomputed = {"solver__activation_checkpointing": "full", "solver__sync_bn": False, "dataloader__val": None}
    demo = DEMO.model_dump(mode="json")
    cases = {
        **{stage: Case(supernet(stage)) for stage in STAGES},
        "turns": Case(supernet("zero3", **recomputed, dataloader__micro_batch_size=4, task__params__sandwich=TURNS)),
        "stopped": Case(supernet("zero3"), env={"STOP_UPDATE": "1"}),
        "resumed": phase("train_supnet", *RESUME, folder="stopped", layout="zero3"),
        "no-best": phase("evaluate_subnet"),
        "unknown": phase("sample"),
        "gap": phase("sample_flops", search(flops_range=[20_001, 20_002]), folder="gap"),
        "flops": phase("sample_flops", search()),
        "accuracy": phase("sample_accuracy", budget, layout="zero3", VAL_READS=str(folder / "held")),
        "cut": phase("sample_accuracy", search(), *weights, folder="cut", STOP_TICK="7"),
        "continued": phase(
            "sample_accuracy",
            *[search(), *weights, "task.params.data_memory=20KB", "dataloader.eval_batch_size=8"],
            folder="cut",
            VAL_READS=str(folder / "bounded"),
        ),
        "other-weights": phase("sample_accuracy", search(count=2), *weights, folder="stale"),
        "new-weights": phase("sample_accuracy", "--load_path", folder / "turns", folder="stale"),
        "new-data": phase("sample_accuracy", *weights, "dataloader.val.params.seed=2", folder="stale"),
        "evaluate": phase("evaluate_subnet"),
        "export": phase("sample_subnet"),
        "tune-cut": Case(supernet("zero1"), TUNE, {"STOP_UPDATE": "1"}, "zero3"),
        "export-unfinished": phase("sample_subnet", "task.params.export.name=unfinished"),
        "stale-best": phase("evaluate_subnet", "--load_path", folder / "turns"),
        "tune-other": Case(supernet(), [*TUNE, *RESUME, "task.params.subnet=largest"], folder="zero3"),
        "tune": Case(supernet("zero2"), [*TUNE, *RESUME], folder="zero3"),
        "export-taken": phase("sample_subnet"),
        "export-tuned": phase("sample_subnet", "task.params.export.name=tuned"),
        "classify": Case({"base": str(folder / "zero3/subnet/configs/config.yaml")}, ["solver.max_iterations=1"]),
        "demo": Case(demo),
        "demo-export": Case(
            demo | {"deepspeed": "zero0"}, ["--phase", "sample_subnet", "task.params.subnet=smallest"], folder="demo"
        ),
    }
    return run_cases(folder, 2, cases, seconds=300)


def fresh(weights=None):
    net = plain.fresh(regnet_supernet, **MODEL)
    net.load_state_dict(weights or net.state_dict())
    return net


def calibrated(weights, name):
    net, images = fresh(weights), zoo.Pictures().images[shuffled(range(32), 48, 0, 0)]
    design = net.space.named(name) if name.isalpha() else find(yaml.safe_load(name), net.space)
    update_bn(images.split(16), network := net.extract(design))
    return network


def measured(weights, name):
    network = calibrated(weights, name)
    return plain.metrics(network, network.state_dict(), zoo.Pictures(**VAL["params"]))


def table(run, phase):
    assert run.status == 0, run.error
    with open(run.folder / phase / "subnets.csv") as file:
        return list(csv.DictReader(file))


def record(run, name):
    assert run.status == 0, run.error
    return json.loads((run.folder / name).read_text())


@pytest.mark.parametrize("stage", STAGES)
def test_a_sandwich_learns_what_a_plain_loop_does(runs, stage):
    """The statistics count too, so the evaluation's calibration has left them alone."""
    assert distance(runs[stage].weights(), reference.train(fresh(), STEPS)) < 1e-5


def test_turns_accumulate_and_recompute_as_a_plain_loop_would(runs):
    expected = reference.train(fresh(), STEPS, micro_batch=4, sandwich=TURNS)
    learned = {name: tensor for name, tensor in runs["turns"].weights().items() if "running" not in name}
    assert distance(learned, {name: expected[name] for name in learned}) < 1e-5


def test_a_stopped_sandwich_resumes_bit_for_bit(runs):
    assert runs["stopped"].status == 143
    assert distance(runs["resumed"].weights(), runs["zero3"].weights()) == 0
    assert runs["resumed"].summary["metrics"] == runs["zero3"].summary["metrics"]


def test_training_evaluates_both_ends_calibrated(runs):
    metrics = runs["zero3"].summary["metrics"]
    for end in ("smallest", "largest"):
        for name, value in measured(runs["zero3"].weights(), end).items():
            assert metrics[name if name == "count" else f"{end}_{name}"] == pytest.approx(value, abs=1e-5)


def test_the_sampled_subnets_are_measured_and_the_best_is_named(runs):
    costs, rows = table(runs["flops"], "sample_flops"), table(runs["accuracy"], "sample_accuracy")
    assert len({row["subnet"] for row in costs}) == 9 and all(10_000 <= int(row["flops"]) <= 60_000 for row in costs)
    assert [row["subnet"] for row in rows] == [row["subnet"] for row in costs]
    for row in rows:
        expected = measured(runs["zero3"].weights(), row["subnet"])
        assert {name: float(row[name]) for name in expected} == pytest.approx(expected, abs=1e-5)
    affordable = [row for row in rows if int(row["flops"]) <= 30_000]
    best = record(runs["accuracy"], "sample_accuracy/best.json")
    assert len(affordable) < len(rows)
    assert best["subnet"] == max(affordable, key=lambda row: float(row["top1"]))["subnet"]
    assert Image.open(runs["accuracy"].folder / "sample_accuracy/pareto.png").width > 500
    result = record(runs["evaluate"], "evaluate_subnet/result.json")
    assert (result["subnet"], result["loss"]) == (best["subnet"], pytest.approx(best["loss"], abs=1e-5))


def test_data_is_read_once_unless_it_exceeds_the_bound(runs):
    def reads(name):
        return [int(word) for word in (runs["zero3"].folder.parent / f"{name}.0").read_text().split()]

    assert reads("held") == list(range(21))
    # Calibration takes 14,080 of the 20,000 bytes, which leaves room for one batch of 8.
    assert reads("bounded") == [*range(21), *range(8, 21)]


def test_a_table_continues_but_never_from_other_weights_or_data(runs):
    assert runs["cut"].status == 143 and "4 of them were measured before" in runs["continued"].output
    whole, continued = (table(runs[name], "sample_accuracy") for name in ("accuracy", "continued"))
    assert [float(row["loss"]) for row in continued] == pytest.approx([float(row["loss"]) for row in whole], abs=1e-5)
    for name in ("other-weights", "new-weights", "new-data"):
        assert "Measured 2 of 2" in runs[name].output and "measured before" not in runs[name].output


def test_finetuning_trains_only_the_best_subnet(runs):
    assert runs["tune-cut"].status == 143 and "To fine-tune another" in runs["tune-other"].error
    name, net = record(runs["tune"], "sample_accuracy/best.json")["subnet"], fresh(runs["zero3"].weights())
    state, design = net.state_dict(keep_vars=True), find(yaml.safe_load(name), net.space)

    def loss(_, images, labels):
        logits = reference.logits(state, design, images, training=True)
        return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)

    tuned = runs["tune"].weights("finetune_subnet/model")
    assert distance(tuned, plain.train(net, "sgd", steps=2, loss=loss)) < 1e-5
    summary = record(runs["tune"], "finetune_subnet/summary.json")
    assert summary["metrics"] == pytest.approx(measured(tuned, name), abs=1e-5)


@pytest.mark.parametrize(("folder", "source"), [("subnet", "model"), ("tuned", "finetune_subnet/model")])
def test_an_export_is_the_calibrated_subnet(runs, folder, source):
    run, images = runs["export-tuned"], zoo.Pictures().images
    name = record(run, "sample_accuracy/best.json")["subnet"]
    exported = open_run(str(run.folder / folder), None)[1].model
    assert all(type(m).__module__.startswith("torch.") for m in exported.modules() if not list(m.children()))
    torch.testing.assert_close(exported(images), calibrated(run.weights(source), name)(images), atol=1e-5, rtol=1e-5)


def test_an_export_trains_as_a_classifier(runs):
    model = open_run(str(runs["export"].folder / "subnet"), None)[1].model.train()
    smoothed = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    expected = plain.train(model, "sgd", steps=1, loss=lambda net, images, labels: smoothed(net(images), labels))
    assert distance(runs["classify"].weights(), expected) < 1e-5


def test_the_demos_export_predicts_wherever_it_is_moved(runs, tmp_path):
    assert runs["demo"].summary["step"] == 2 and runs["demo-export"].status == 0
    Image.new("L", (8, 8), 90).save(picture := tmp_path / "digit.png")
    moved = shutil.copytree(runs["demo"].folder / "subnet", tmp_path / "moved")
    (line,) = predict(str(moved), None, [str(picture)], tmp_path, {"top": 10})
    assert sum(json.loads(line)["probabilities"].values()) == pytest.approx(1, abs=1e-3)
    with pytest.raises(UserError, match="--phase sample_subnet"):
        list(predict(str(runs["demo"].folder), None, [str(picture)], tmp_path, {}))


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("export-unfinished", "task.params.export.finetuned to false"),
        ("stale-best", "was chosen with other weights"),
        ("no-best", "Run --phase sample_accuracy, or set task.params.subnet"),
        ("unknown", "train_supnet, sample_flops, sample_accuracy, evaluate_subnet, finetune_subnet, sample_subnet"),
        ("gap", "The nearest cost "),
        ("export-taken", "Choose another task.params.export.name"),
    ],
)
def test_a_refusal_says_what_is_possible(runs, name, told):
    assert runs[name].status == 2 and told in runs[name].error


@pytest.mark.gpu
def test_the_phases_on_a_gpu(tmp_path):
    cases = {
        "zero3": Case(supernet("zero3")),
        "search": phase("sample_accuracy", search()),
        "export": phase("sample_subnet"),
    }
    runs = run_cases(tmp_path, 1, cases, gpu=True)
    assert distance(runs["zero3"].weights(), reference.train(fresh(), STEPS)) < 1e-3
    best = record(runs["export"], "sample_accuracy/best.json")
    assert best["loss"] == pytest.approx(measured(runs["zero3"].weights(), best["subnet"])["loss"], abs=1e-3)

"""Whatever a model does with its parameters, each stage learns what a plain loop does or refuses."""

import json

import pytest
import torch
from support import plain, unusual, zoo
from support.launch import STAGES, VAL, Case, config, distance, run_cases

WRITERS = ["Renormed", "Clamped", "Reassigned"]
EVERYWHERE = ["Sparse", "Reentrant", "RoutedBlocks", "Tapped", "Cached"]
ODD_PARAMETERS = {"lazy": "lazy layer", "empty": "no elements", "complex": "view_as_real", "alias": "same memory"}
HALF = {"solver__precision": "bf16", "solver__weights": "half"}


def model(name, layout, **changes):
    return Case(config(layout, "sgd", model__target=f"support.unusual.{name}", **changes))


def distilling(layout, **changes):
    settings = {"dataloader__val": VAL, "solver__eval_iterations": 2, "solver__optimizer__params__lr": 0.01}
    return Case(config(layout, task="support.unusual.Distilling", **settings | changes))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cases = {f"{name}-{stage}": model(name, stage) for name in WRITERS for stage in ("auto", "zero1", "zero3")}
    cases |= {f"{name}-{stage}": model(name, stage) for name in EVERYWHERE for stage in STAGES}
    cases |= {f"branching-{stage}": Case(config(stage, "sgd", model="support.zoo.Branching")) for stage in STAGES}
    cases |= {f"twice-{stage}": model("Reentrant", stage, model__params={"calls": 2}) for stage in STAGES[1:3]}
    cases |= {kind: model("with_parameter", "zero3", model__params={"kind": kind}) for kind in ODD_PARAMETERS}
    cases |= {f"clipping-{stage}": model("Around", stage, task="support.unusual.Clipping") for stage in STAGES}
    cases["branching-half"] = Case(config("zero1", "sgd", model="support.zoo.Branching", **HALF))
    cases["writer-half"] = model("Clamped", "zero0", **HALF)
    cases["cached-recomputed"] = model("Cached", "zero3", solver__activation_checkpointing="full")
    cases["penalty-compiled"] = Case(
        config("zero1", "sgd", task="support.unusual.GradientPenalty", solver__compile=True)
    )
    for task in ("GradientPenalty", "WeightPenalty"):
        cases[task] = Case(config("zero3", task=f"support.unusual.{task}"))
    cases["starts"] = model("StartsFromData", "auto")
    cases["thawing"] = Case(config(task="support.unusual.Thawing"))
    cases["teacher"] = distilling("zero1", solver__best_metric="mae")
    cases["unknown-direction"] = distilling("zero0", solver__best_metric="gap")
    cases["told-direction"] = distilling("zero0", solver__best_metric="gap", solver__best_mode="max")
    for name, (layout, who) in {"one": ("auto", "1"), "all": ("zero3", "0 1")}.items():
        cases[f"hungry-{name}"] = Case(model("Hungry", layout).config, env={"HUNGRY": who})
    fixed = {"dataloader__micro_batch_size": 8, "solver__activation_checkpointing": "none"}
    cases["hungry-fixed"] = Case(model("Hungry", "zero0", **fixed).config, env={"HUNGRY": "0 1"})
    return run_cases(tmp_path_factory.mktemp("unusual"), 2, cases, seconds=200)


def reference(kind, **params):
    return plain.train(plain.fresh(kind, **params), "sgd")


def refusal(run):
    assert run.status == 2
    return run.error


@pytest.mark.parametrize("name", WRITERS)
def test_a_weight_that_the_model_changes_is_right_on_auto_and_refused_where_it_would_be_lost(runs, name):
    assert distance(runs[f"{name}-auto"].weights(), reference(getattr(unusual, name))) < 1e-5
    for run in (runs[f"{name}-zero1"], runs[f"{name}-zero3"], runs["writer-half"]):
        assert "weight itself" in refusal(run) and not (run.folder / "summary.json").exists()


def test_a_start_from_each_ranks_own_batch_is_refused(runs):
    assert "sets model.shift from its batch" in refusal(runs["starts"])


def test_a_task_that_clips_weights_is_right_on_stage_zero_and_refused_above(runs):
    net = plain.fresh(unusual.Around)
    optimizer = plain.make_optimizer("sgd", net.parameters())
    optimizer.register_step_post_hook(lambda *_: [weight.data.clamp_(-0.2, 0.2) for weight in net.parameters()])
    assert distance(runs["clipping-zero0"].weights(), plain.train(net, optimizer)) < 1e-5
    assert all("set_weights" in refusal(runs[f"clipping-{stage}"]) for stage in STAGES[1:])


def train_by_backward(net):
    """A reentrant checkpoint does not allow `autograd.grad`."""
    trained = [weight for weight in net.parameters() if weight.requires_grad]
    optimizer = plain.make_optimizer("sgd", trained)
    for inputs, labels in plain.batches(6):
        for weight in trained:
            weight.grad = torch.zeros_like(weight)
        torch.nn.functional.cross_entropy(net(inputs), labels).backward()
        optimizer.step()
    return net.state_dict()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", EVERYWHERE)
def test_these_train_alike_on_every_stage(runs, name, stage):
    assert distance(runs[f"{name}-{stage}"].weights(), train_by_backward(plain.fresh(getattr(unusual, name)))) < 1e-5


def test_a_recomputed_block_sees_its_arguments_as_they_were(runs):
    assert distance(runs["cached-recomputed"].weights(), reference(unusual.Cached)) < 1e-5


def test_penalties_train_eagerly_or_are_refused_under_zero3(runs):
    expected = plain.train(optimizer="sgd", loss=lambda *given: unusual.gradient_penalty(*given) / 16)
    assert distance(runs["penalty-compiled"].weights(), expected) < 1e-4
    assert "gradient penalty" in refusal(runs["GradientPenalty"])
    assert "weight_decay" in refusal(runs["WeightPenalty"])


def test_ranks_may_call_different_layers_but_for_zero3(runs):
    for stage in STAGES[:3]:
        assert distance(runs[f"branching-{stage}"].weights(), reference(zoo.Branching)) < 1e-5
    assert distance(runs["branching-half"].weights(), reference(zoo.Branching)) < 5e-3
    assert "The ranks call different modules" in refusal(runs["branching-zero3"])


def test_two_reentrant_calls_of_one_layer_are_refused_where_gradients_are_sharded(runs):
    assert distance(runs["twice-zero1"].weights(), train_by_backward(plain.fresh(unusual.Reentrant, calls=2))) < 1e-5
    assert "use_reentrant=False" in refusal(runs["twice-zero2"])


@pytest.mark.parametrize(("kind", "told"), ODD_PARAMETERS.items())
def test_a_parameter_that_is_no_plain_tensor_is_named(runs, kind, told):
    assert told in refusal(runs[kind]) and "extra" in runs[kind].error


def test_a_layer_that_is_thawed_midway_is_refused(runs):
    assert "model.frozen.weight, model.frozen.bias were frozen" in refusal(runs["thawing"])


def test_a_teacher_stays_in_evaluation_mode_across_evaluations(runs):
    net, teacher = plain.fresh(), zoo.NormNet(dropout=0.5).eval()
    optimizer = torch.optim.SGD([weight for weight in net.parameters() if weight.requires_grad], 0.01)
    expected = plain.train(net, optimizer, loss=lambda net, x, _: (net(x) - teacher(x)).square().sum() / 16)
    assert distance(runs["teacher"].weights(), expected) < 1e-5


def test_the_best_weights_follow_the_metrics_direction(runs):
    for name, metric, pick in [("teacher", "mae", min), ("told-direction", "gap", max)]:
        scores = [row[metric] for row in runs[name].rows("val")]
        assert len(set(scores)) == 3 and runs[name].summary["best"]["metrics"][metric] == pick(scores)
    assert "solver.best_mode: is required" in refusal(runs["unknown-direction"])


@pytest.mark.parametrize("name", ["hungry-one", "hungry-all"])
def test_a_first_update_that_runs_out_of_memory_gets_a_leaner_plan(runs, name):
    run = runs[name]
    assert distance(run.weights(), plain.train(optimizer="sgd")) < 1e-5
    assert json.loads((run.folder / "configs/plan.json").read_text())["chosen"]["micro_batch_size"] <= 2
    assert "ran out of memory" in (run.folder / "logs/log.txt").read_text()


def test_a_config_that_leaves_nothing_open_ends_with_the_cause(runs):
    assert runs["hungry-fixed"].status == 1 and "leaves no leaner plan" in runs["hungry-fixed"].error

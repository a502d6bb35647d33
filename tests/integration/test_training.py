"""The solver's features, and DeepSpeed's traps, against plain PyTorch on two ranks."""

import json
import math

import pytest
import timm
import torch
import torch.nn.functional as F
from support import plain, zoo
from support.launch import STAGES, VAL, Case, config, distance, run_cases
from torch import nn

EMULATE = {"DSTRAIN_EMULATE_FP16": "1"}
NORM = {"model__target": "support.zoo.NormNet"}
GUARDED = [*STAGES, "zero2_offload", "zero3_offload"]
RULES = [
    {"match": "head", "lr_scale": 3},
    {"match": "*.norm.*", "weight_decay": 0.5},
    {"max_ndim": 1, "weight_decay": 0},
    {"match": "frozen", "lr_scale": 9},
]
VIT = {"img_size": 6, "patch_size": 3, "embed_dim": 12, "depth": 2, "num_classes": 7}
HUGGING_FACE_STYLE = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": "auto", "warmup_num_steps": 4}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "none"},
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_max_live_parameters": 1e9,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.7,
    "steps_per_print": 1,
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def cases(folder):
    found = {}
    for stage in STAGES:
        uneven = {"dataloader__micro_batch_size": 2}
        for task in ("Tokens", "Sandwich", "Momentum"):
            found[f"{task}-{stage}"] = Case(config(stage, "sgd", task={"target": f"support.zoo.{task}"}, **uneven))
        critic = {"critic": {"optimizer": {"target": "sgd", "params": {"lr": 0.2}}}}
        found[f"Gan-{stage}"] = Case(config(stage, "sgd", task="support.zoo.Gan", solver__parts=critic, **uneven))
        found[f"sync-{stage}"] = Case(config(stage, "sgd", **NORM, dataloader__val=VAL), ["--sync_bn"])
        for mode in ("none", "full"):
            changes = NORM | uneven | {"model__params": {"dropout": 0.3}, "solver__activation_checkpointing": mode}
            found[f"recompute-{mode}-{stage}"] = Case(config(stage, "sgd", **changes, dataloader__val=VAL))
        found[f"recompute-plain-{stage}"] = Case(config(stage, "sgd", solver__activation_checkpointing="full"))
        ruled = {"solver__optimizer__rules": RULES, "solver__freeze": ["conv"], "solver__optimizer__layer_decay": 0.5}
        found[f"rules-{stage}"] = Case(config(stage, "adamw", **ruled))
    for layout in GUARDED:
        changes = NORM | {"solver__sync_bn": True, "solver__ema": {"decay": 0.7}, "dataloader__micro_batch_size": 8}
        found[f"nan-{layout}"] = Case(config(layout, "adamw", **changes), env={"TRAIN_NAN": "27"})
        changes = {"dataloader__micro_batch_size": 4}
        found[f"inf-{layout}"] = Case(config(layout, "adamw", **changes), env={"INFINITE_LOSS": "1 4"})
    for stage in range(4):
        overflowing = {"zero_optimization": {"stage": stage}, "fp16": {"enabled": True, "initial_scale_power": 20}}
        changes = {"solver__precision": "auto", "solver__max_iterations": 9}
        found[f"overflow-{stage}"] = Case(config(overflowing, "sgd", **changes), env=EMULATE)
    half = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
    changes = NORM | {"model__params": {"momentum": 0.02}, "dataloader__train__params": {"offset": 10}}
    found["bf16-statistics"] = Case(config(half, **changes, solver__precision="auto", solver__max_iterations=150))
    found["bf16-statistics"].config["solver"] |= {"save_iterations": 150}
    found["unsynchronised"] = Case(config(**NORM, solver__max_iterations=1))
    found["frozen-norm"] = Case(config(**NORM, solver__freeze=["blocks.0"]))
    found["precise"] = Case(config("zero3", **NORM, solver__precise_bn_samples=48, solver__ema={"decay": 0.5}))
    (folder / "users.json").write_text(json.dumps(HUGGING_FACE_STYLE))
    found["users-json"] = Case(config(optimizer="adamw"), ["deepspeed", folder / "users.json"])
    cosine = {"target": "cosine", "params": {"warmup_iterations": 2, "min_lr": 0.005}}
    found["cosine"] = Case(config("zero2", "sgd", solver__scheduler=cosine), ["--log_frequency", 1, "--tensorboard"])
    found["rmsprop"] = Case(
        config("zero3", solver__optimizer={"target": "torch.optim.RMSprop", "params": {"lr": 1e-4}})
    )
    adagrad = {
        "solver__optimizer": {"target": "torch.optim.Adagrad", "params": {"eps": 1e-3}},
        "solver__ema": {"decay": 0.7},
    }
    found["adagrad"] = Case(config("zero2", **adagrad))
    found["stray"] = Case(config(task="support.zoo.Stray"))
    found["adafactor"] = Case(config("zero2", solver__optimizer={"target": "torch.optim.Adafactor"}))
    mixing = {"target": "classification", "params": {"mixup_alpha": 0.8, "cutmix_alpha": 1, "label_smoothing": 0.1}}
    for layout, micro in [("zero0", 8), ("zero3", 2)]:
        found[f"mix-{micro}"] = Case(config(layout, task=mixing, dataloader__micro_batch_size=micro))
    found["mix-odd"] = Case(config(task=mixing, dataloader__micro_batch_size=1))
    vit = {"target": "timm:vit_tiny_patch16_224", "params": VIT}
    lean = {"task": "classification", "solver__activation_checkpointing": "full"}
    found["vit"] = Case(config("zero3", "sgd", model=vit, **lean))
    found["channels-last"] = Case(config("zero2", model="support.zoo.pointwise_net"))
    found["profile"] = Case(config(), ["--profile"])
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    return run_cases(folder, 2, cases(folder))


@pytest.mark.parametrize("stage", STAGES)
class TestTasks:
    def test_uneven_counts_are_exact_under_accumulation(self, runs, stage):
        def loss(model, inputs, labels):
            return F.cross_entropy(model(inputs)[labels < 3], labels[labels < 3])

        assert distance(runs[f"Tokens-{stage}"].weights(), plain.train(optimizer="sgd", loss=loss)) < 1e-5

    def test_several_passes_add_up(self, runs, stage):
        def loss(model, inputs, labels):
            return sum(F.cross_entropy(model(inputs * scale), labels) for scale in (1, 0.5, 0.25))

        assert distance(runs[f"Sandwich-{stage}"].weights(), plain.train(optimizer="sgd", loss=loss)) < 1e-5

    def test_a_momentum_teacher_follows(self, runs, stage):
        model, teacher, calls = plain.fresh(), zoo.Net().requires_grad_(False), []

        def loss(model, inputs, labels):
            for name, weight in model.named_parameters() if calls else []:
                teacher.get_parameter(name).lerp_(weight.detach(), 0.3)
            temperature = 1.5 + len(calls) // 3 * 0.5
            calls.append(None)
            logits = model(inputs)
            return F.cross_entropy(logits, labels) + 0.1 * (logits - teacher(inputs)).square().sum() / 16 / temperature

        assert distance(runs[f"Momentum-{stage}"].weights(), plain.train(model, "sgd", loss=loss)) < 1e-5

    def test_two_optimizers_match_a_plain_gan_loop(self, runs, stage):
        model, critic = plain.fresh(), nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 1))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer, critic_optimizer = plain.make_optimizer("sgd", trained), torch.optim.SGD(critic.parameters(), 0.2)
        for step, (inputs, labels) in enumerate(plain.batches(6)):
            fake = model(inputs)
            plain.backward(F.softplus(-critic(fake)).mean(), trained)
            optimizer.step()
            if step >= 1:
                critic_optimizer.zero_grad()
                (
                    F.softplus(critic(fake.detach())) + F.softplus(-critic(F.one_hot(labels, 7).float()))
                ).mean().backward()
                critic_optimizer.step()
        assert distance(runs[f"Gan-{stage}"].weights(), model.state_dict()) < 1e-5
        assert "critic_loss" in runs[f"Gan-{stage}"].rows("train")[-1]


@pytest.mark.parametrize("stage", STAGES)
def test_synchronised_batch_norm_equals_one_large_batch(runs, stage):
    assert distance(runs[f"sync-{stage}"].weights(), plain.train(plain.fresh(zoo.NormNet), "sgd")) < 1e-5


@pytest.mark.parametrize("stage", STAGES)
def test_recomputation_changes_neither_dropout_nor_statistics(runs, stage):
    assert distance(runs[f"recompute-full-{stage}"].weights(), runs[f"recompute-none-{stage}"].weights()) < 1e-6
    assert distance(runs[f"recompute-plain-{stage}"].weights(), plain.train(optimizer="sgd")) < 1e-5


@pytest.mark.parametrize("stage", STAGES)
def test_all_ranks_evaluate_the_batch_norm_that_is_exported(runs, stage):
    run = runs[f"recompute-none-{stage}"]
    expected = plain.metrics(zoo.NormNet(), run.weights(), zoo.Pictures(**VAL["params"]))
    assert run.summary["metrics"] == pytest.approx(expected, abs=1e-6)


def test_running_means_take_in_the_samples_of_all_ranks(runs):
    expected = 0.1 * zoo.Pictures().images[:16].mean(dim=(0, 2, 3))
    torch.testing.assert_close(runs["unsynchronised"].weights()["input_bn.running_mean"], expected)


def test_statistics_keep_moving_under_bf16_weights(runs):
    expected = zoo.Pictures(offset=10).images.mean(dim=(0, 2, 3)) * (1 - 0.98**150)
    torch.testing.assert_close(runs["bf16-statistics"].weights()["input_bn.running_mean"], expected, atol=0.02, rtol=0)


def test_a_frozen_part_keeps_its_weights_and_statistics(runs):
    start, end = plain.fresh(zoo.NormNet).state_dict(), runs["frozen-norm"].weights()
    assert {name for name in start if torch.equal(start[name], end[name])} == {n for n in start if "blocks.0" in n}


def test_precise_statistics_are_the_plain_mean_for_the_weights_and_their_average(runs):
    for name in ("model", "ema"):
        expected = zoo.Pictures().images.mean(dim=(0, 2, 3))
        torch.testing.assert_close(runs["precise"].weights(name)["input_bn.running_mean"], expected)


@pytest.mark.parametrize("stage", STAGES)
def test_rules_layer_decay_and_freezing(runs, stage):
    model, groups = plain.fresh(), []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not name.startswith("conv"):
            depth = {"gain": 3, "embed": 3, "blocks": 2 - name.startswith("blocks.1")}.get(name.split(".")[0], 0)
            decay = 0.5 if ".norm." in name else 0.1 * (parameter.ndim > 1)
            rate = 0.003 * 0.5**depth * (3 if name.startswith("head") else 1)
            groups.append({"params": [parameter], "lr": rate, "weight_decay": decay})
    assert distance(runs[f"rules-{stage}"].weights(), plain.train(model, plain.make_optimizer("adamw", groups))) < 1e-5


@pytest.mark.parametrize("layout", GUARDED)
def test_a_nan_on_one_rank_skips_the_update_and_spares_the_statistics(runs, layout):
    run = runs[f"nan-{layout}"]
    assert distance(run.weights(), plain.train(plain.fresh(zoo.NormNet), "adamw", skip=(2, 5))) < 1e-5
    assert distance(run.weights("ema"), plain.train(plain.fresh(zoo.NormNet), "adamw", skip=(2, 5), decay=0.7)) < 1e-5
    assert run.summary["skipped_updates"] == 2
    assert "Update 5 was skipped: its loss is non-finite" in (run.folder / "logs/log.txt").read_text()


@pytest.mark.parametrize("layout", GUARDED)
def test_an_infinite_loss_with_a_finite_gradient_is_skipped_too(runs, layout):
    assert distance(runs[f"inf-{layout}"].weights(), plain.train(optimizer="adamw", skip=(1, 4))) < 1e-5


@pytest.mark.parametrize("stage", range(4))
def test_the_loss_scale_backs_off_and_training_goes_on(runs, stage):
    run = runs[f"overflow-{stage}"]
    skipped = [step for step in range(1, 10) if f"Update {step} was skipped: its gradient" in run.output]
    assert 0 < len(skipped) < 7
    assert distance(run.weights(), plain.train(optimizer="sgd", steps=9, skip=skipped)) < 3e-3


def test_a_json_written_for_another_trainer_works(runs):
    expected = plain.train(optimizer="adamw", clip=0.7, rate=lambda step: min(math.log(step + 1) / math.log(4), 1))
    assert distance(runs["users-json"].weights(), expected) < 1e-5
    assert "accumulation 2" in runs["users-json"].output


def test_the_schedule_is_applied_and_logged(runs):
    rates = [0.025, 0.05, *(0.005 + 0.045 * (1 + math.cos(math.pi * step / 4)) / 2 for step in range(4))]
    assert [row["lr"] for row in runs["cosine"].rows("train")] == pytest.approx(rates)
    assert distance(runs["cosine"].weights(), plain.train(optimizer="sgd", rate=lambda step: rates[step] / 0.05)) < 1e-5


def test_the_logged_loss_is_the_mean_over_the_global_batch(runs):
    inputs, labels = next(plain.batches(1))
    assert runs["cosine"].rows("train")[0]["loss"] == pytest.approx(
        F.cross_entropy(plain.fresh()(inputs), labels).item()
    )


def test_tensorboard_events_lie_beside_the_metrics(runs):
    (events,) = runs["cosine"].folder.glob("logs/events.out.tfevents.*")
    assert events.read_bytes().count(b"train/loss") == 6


def test_a_users_optimizer_must_be_element_wise(runs):
    model = plain.fresh()
    optimizer = torch.optim.RMSprop([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    assert distance(runs["rmsprop"].weights(), plain.train(model, optimizer)) < 1e-5
    assert runs["adafactor"].status == 2
    assert "does not treat each element alike" in runs["adafactor"].error


def test_the_average_follows_an_optimizer_that_deepspeed_builds_anew(runs):
    model = plain.fresh()
    optimizer = torch.optim.Adagrad([p for p in model.parameters() if p.requires_grad], eps=1e-3)
    assert distance(runs["adagrad"].weights("ema"), plain.train(model, optimizer, decay=0.7)) < 1e-5


def test_a_parameter_that_no_optimizer_trains_is_an_error(runs):
    assert "no optimizer trains temperature" in runs["stray"].error


def test_a_timm_transformer_learns_what_it_learns_in_a_plain_loop(runs):
    torch.manual_seed(0)
    assert distance(runs["vit"].weights(), plain.train(timm.create_model("vit_tiny_patch16_224", **VIT), "sgd")) < 1e-5


def test_channels_last_weights_of_a_pointwise_kernel_are_taken(runs):
    assert distance(runs["channels-last"].weights(), plain.train(plain.fresh(zoo.pointwise_net))) < 1e-5


def test_mixing_does_not_depend_on_the_layout(runs):
    assert distance(runs["mix-8"].weights(), runs["mix-2"].weights()) < 1e-5
    assert distance(runs["mix-8"].weights(), plain.train()) > 1e-2
    assert "groups of 2" in runs["mix-odd"].error


def test_the_profile_leaves_a_trace_and_a_table(runs):
    trace = json.loads((runs["profile"].folder / "logs/trace.json").read_text())
    assert sum(event.get("name") == "backward" for event in trace["traceEvents"]) == 3
    assert all(word in runs["profile"].output for word in ("forward", "backward", "optimizer", "GFLOP/s"))
    assert distance(runs["profile"].weights(), plain.train()) < 1e-5

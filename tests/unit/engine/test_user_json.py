"""A user's DeepSpeed JSON beside the YAML."""

import re
from functools import reduce

import pytest
import torch
from support.launch import ROOT, config

from dstrain.config.loading import finish_config
from dstrain.config.targets import resolve
from dstrain.distributed.parallel_dims import ParallelDims
from dstrain.engine.layout import resolve_layout
from dstrain.errors import UserError
from dstrain.optim.schedulers import SCHEDULERS, Horizon

CPU = torch.device("cpu")


def merged(json, **changes):
    result = finish_config(config(json, **changes), [], "x.yaml")
    result, layout = resolve_layout(result, CPU, ParallelDims())
    layout.user_json.require_run_length(6)
    return result, layout


@pytest.mark.parametrize(
    ("json", "changes", "places"),
    [
        ({"train_batch_size": 32}, {}, ("train_batch_size", "dataloader.global_batch_size")),
        ({"train_micro_batch_size_per_gpu": 2}, {"dataloader__micro_batch_size": 4}, ("per_gpu", "micro_batch_size")),
        ({"gradient_accumulation_steps": 3}, {}, ("gradient_accumulation_steps", "global_batch_size")),
        ({"gradient_clipping": 1}, {"solver__clip_grad_norm": 2}, ("gradient_clipping", "solver.clip_grad_norm")),
        ({"bf16": {"enabled": True}}, {}, ("bf16.enabled", "solver.precision")),
        ({"optimizer": {"type": "AdamW"}}, {}, ("optimizer.type", "solver.optimizer.target")),
        (
            {"optimizer": {"type": "SGD", "params": {"lr": 1}}},
            {},
            ("optimizer.params.lr in", "solver.optimizer.params.lr"),
        ),
        ({"scheduler": {"type": "WarmupLR"}}, {"solver__scheduler": "cosine"}, ("scheduler.type", "scheduler.target")),
        ({"gradient_cliping": 1}, {}, ("gradient_cliping", "Did you mean 'gradient_clipping'")),
        ({"zero_optimization": {"stagee": 1}}, {}, ("zero_optimization.stagee", "Did you mean 'stage'")),
        ({"gradient_clipping": "high"}, {}, ("gradient_clipping", "valid number")),
        ({"bf16": {"enabled": "perhaps"}}, {}, ("bf16.enabled", "should be true, false")),
        ({"amp": {"enabled": True}}, {}, ("amp", "does not support")),
    ],
)
def test_a_contradiction_names_both_places(json, changes, places):
    with pytest.raises(UserError) as error:
        merged(json, **changes)
    assert all(place in str(error.value) for place in places)


def test_the_json_fills_in_what_the_yaml_leaves_open():
    json = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 3,
        "gradient_clipping": 0.5,
        "torch_autocast": {"enabled": True, "dtype": "bfloat16"},
        "optimizer": {"type": "Adam", "params": {"lr": 0.1, "torch_adam": True, "eps": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2, "total_num_steps": "auto"}},
    }
    result, layout = merged(json, solver={"max_iterations": 6}, dataloader__global_batch_size=None)
    assert (result.dataloader.global_batch_size, result.solver.clip_grad_norm) == (12, 0.5)
    assert str(layout.precision) == "bf16 autocast"
    assert (result.solver.optimizer.target, result.solver.optimizer.params) == ("adamw", {"lr": 0.1, "weight_decay": 0})
    assert (result.solver.scheduler.target, result.solver.scheduler.params["warmup_iterations"]) == ("linear", 2)
    again = finish_config(result.model_dump(mode="json"), [], "saved")
    again, _ = resolve_layout(again, CPU, ParallelDims())
    assert again.model_dump() == result.model_dump()


def test_a_file_may_have_comments_and_trailing_commas(tmp_path):
    (tmp_path / "ds.json").write_text('\ufeff{\r\n// mine\r\n"zero_optimization": {"stage": 2,},\r\n}')
    result = finish_config(config(), [("deepspeed", str(tmp_path / "ds.json"))], "x.yaml")
    result, layout = resolve_layout(result, CPU, ParallelDims())
    assert layout.stage == 2
    assert result.deepspeed == {"zero_optimization": {"stage": 2}}


@pytest.mark.parametrize("name", [path.stem for path in sorted((ROOT / "ds_configs").glob("*.json"))])
def test_each_bundled_config_is_what_its_name_says(name):
    layout = resolve_layout(finish_config(config(), [("deepspeed", name)], "x.yaml"), CPU, ParallelDims())[1]
    devices = {section["device"] for key, section in layout.zero.items() if key.startswith("offload")}
    assert layout.stage == int(name[4])
    assert devices == {"": set(), "offload": {"cpu"}, "nvme": {"nvme"}}[name[6:]]


@pytest.mark.parametrize(
    ("json", "key"),
    [
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}}, "scheduler.type"),
        ({"scheduler": {"params": {"warmup_num_steps": 5}}}, "scheduler.params.warmup_num_steps"),
        ({"scheduler": {"params": {"total_num_steps": 9}}}, "scheduler.params.total_num_steps"),
        ({"scheduler": {"params": {"warmup_max_lr": 0.5}}, "optimizer": {}}, "scheduler.params.warmup_max_lr"),
        ({"optimizer": {"type": "Adam"}}, "optimizer.type"),
        ({"optimizer": {"params": {"lr": 0.5}}}, "optimizer.params.lr"),
        ({"torch_autocast": {"enabled": True, "dtype": "bf16"}}, "torch_autocast.dtype"),
        ({"bf16": {"enabled": True}}, "bf16.enabled"),
        ({"gradient_accumulation_steps": 3}, "gradient_accumulation_steps"),
    ],
)
def test_writing_auto_for_the_key_that_a_refusal_names_works(json, key, monkeypatch):
    monkeypatch.setenv("DSTRAIN_EMULATE_FP16", "1")
    yaml = {"solver__scheduler": {"target": "cosine", "params": {"warmup_iterations": 2}}, "solver__precision": "fp16"}
    with pytest.raises(UserError, match=rf'^{key} in .*write "auto"'):
        merged(json, **yaml)
    *parents, last = key.split(".")
    reduce(dict.get, parents, json)[last] = "auto"
    assert merged(json, **yaml)[0].solver == merged({}, **yaml)[0].solver


@pytest.mark.parametrize(
    ("odd", "usual"),
    [
        ({"zero_optimization": True}, {"zero_optimization": {"stage": 1}}),
        (
            {"zero_optimization": {"stage": "3", "max_live_parameters": "1e3", "prefetch_bucket_size": 50.0}},
            {"zero_optimization": {"stage": 3, "stage3_max_live_parameters": 1000, "stage3_prefetch_bucket_size": 50}},
        ),
        ({"bfloat16": {"enabled": "true"}, "fp16": {"enabled": "false"}}, {"bf16": {"enabled": True}}),
        ({"data_types": {"grad_accum_dtype": "torch.float32"}}, {"data_types": {"grad_accum_dtype": "fp32"}}),
        ({"optimizer": "auto", "scheduler": None, "gradient_clipping": None}, {}),
        ({"amp": {"enabled": "auto"}, "tensor_parallel": {"autotp_size": 1}, "sparse_gradients": False}, {}),
        ({"tensorboard": {"enabled": True}, "elasticity": {"enabled": False, "max_train_batch_size": 2000}}, {}),
    ],
)
def test_another_spelling_gives_deepspeed_the_same_json(odd, usual):
    from deepspeed.runtime.config import DeepSpeedConfig

    layouts = [merged(json, solver__precision="bf16")[1] for json in (odd, usual)]
    first, second = (layout.deepspeed_json(torch.nn.Linear(2, 2), 4, 1, 0.0) for layout in layouts)
    assert first == second
    assert DeepSpeedConfig(first).zero_optimization_stage == layouts[1].stage


@pytest.mark.parametrize(
    ("json", "told"),
    [
        ({"tensor_parallel": {"autotp_size": 2}}, "does not support tensor parallelism"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "quantization of ZeRO++"),
        ({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}}, "zero_hpz_partition_size is 8"),
        ({"zero_optimization": {"cpu_offload": True, "offload_optimizer": {"device": "cpu"}}}, "cpu_offload"),
        ({"zero_optimization": {"max_live_parameters": 1, "stage3_max_live_parameters": 2}}, "one setting"),
        ({"compile": {"backend": "inductor"}}, "solver.compile"),
        ({"communication_data_type": "int8"}, "communication_data_type"),
        ({"aio": 3}, "does not accept aio"),
        ({"fp16": {"loss_scale_window": "long"}}, "fp16.loss_scale_window"),
        ({"optimizer": {"type": "SGD", "params": [1]}}, "optimizer.params should be"),
        ({"optimizer": {"type": "OneBitAdam"}}, "OneBitAdam"),
        ({"scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 0.1}}}, "scheduler.type OneCycle"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_steps": 5}}}, "Did you mean 'warmup_num_steps'"),
    ],
)
def test_an_invalid_or_unsupported_setting_is_named(json, told):
    with pytest.raises(UserError, match=re.escape(told)):
        merged(json)


def test_what_the_json_leaves_out_of_a_schedule_is_as_in_deepspeed():
    from deepspeed.runtime.lr_schedules import WarmupLR

    json = {"optimizer": {"type": "Adagrad", "params": {"lr": 0.1}}, "scheduler": {"type": "WarmupLR"}}
    solver = merged(json, solver={"max_iterations": 6})[0].solver
    assert solver.optimizer.target == "torch.optim.Adagrad"
    theirs = WarmupLR(torch.optim.SGD([torch.zeros(1)], lr=0.1), warmup_max_lr=0.1, last_batch_iteration=40)
    own = resolve("", solver.scheduler, SCHEDULERS, 1).build(Horizon(6, 3, 0.1))
    assert 0.1 * own.factor(40) == pytest.approx(theirs.get_lr()[0])


def test_other_projects_files_are_taken_unless_they_need_a_feature_that_is_named(shared_data, monkeypatch):
    monkeypatch.setenv("DSTRAIN_EMULATE_FP16", "1")
    refused = []
    for path in (shared_data / "deepspeed-json").glob("*__*"):
        try:
            layout = merged(str(path), solver={"max_iterations": 6})[1]
        except UserError as error:
            refused += re.findall(r"tensor parallelism|solver\.compile", str(error)) or [str(error)]
        else:
            assert layout.deepspeed_json(torch.nn.Linear(2, 2), 4, 1, 0.0)["zero_optimization"]["stage"] in range(4)
    assert sorted(refused) == ["solver.compile", "solver.compile", "tensor parallelism"]

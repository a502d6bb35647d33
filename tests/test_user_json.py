"""A user's DeepSpeed JSON beside the YAML."""

import pytest
import torch
from support.launch import ROOT, config

from dstrain.config.loading import finish_config
from dstrain.engine.layout import choose_layout
from dstrain.errors import UserError

CPU = torch.device("cpu")


def merged(json, **changes):
    result = finish_config(config(json, **changes), [], "x.yaml")
    layout = choose_layout(result, CPU)
    layout.user_json.merge_schedule(result, total_steps=6, rate=0.1)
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
        ({"optimizer": {"type": "SGD", "params": {"lr": 1}}}, {}, ("(lr)", "solver.optimizer.params.lr")),
        ({"scheduler": {"type": "WarmupLR"}}, {"solver__scheduler": "cosine"}, ("scheduler.type", "scheduler.target")),
        ({"gradient_cliping": 1}, {}, ("gradient_cliping", "Did you mean 'gradient_clipping'")),
        ({"zero_optimization": {"stagee": 1}}, {}, ("zero_optimization.stagee", "Did you mean 'stage'")),
        ({"gradient_clipping": "high"}, {}, ("gradient_clipping", "valid number")),
        ({"bf16": {"enabled": "false"}}, {}, ("bf16.enabled", "should be true, false")),
        ({"amp": {"enabled": True}}, {}, ("amp.enabled", "does not support")),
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
    choose_layout(again, CPU)
    assert again.model_dump() == result.model_dump()


def test_a_file_may_have_comments_and_trailing_commas(tmp_path):
    (tmp_path / "ds.json").write_text('\ufeff{\r\n// mine\r\n"zero_optimization": {"stage": 2,},\r\n}')
    result = finish_config(config(), [("deepspeed", str(tmp_path / "ds.json"))], "x.yaml")
    assert choose_layout(result, CPU).stage == 2
    assert result.deepspeed == {"zero_optimization": {"stage": 2}}


@pytest.mark.parametrize("name", [path.stem for path in sorted((ROOT / "ds_configs").glob("*.json"))])
def test_each_bundled_config_is_what_its_name_says(name):
    layout = choose_layout(finish_config(config(), [("deepspeed", name)], "x.yaml"), CPU)
    devices = {section["device"] for key, section in layout.zero.items() if key.startswith("offload")}
    assert layout.stage == int(name[4])
    assert devices == {"": set(), "offload": {"cpu"}, "nvme": {"nvme"}}[name[6:]]

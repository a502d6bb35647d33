"""Reading configs, overrides and targets."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.request import read_request

from dstrain.config.loading import load_config
from dstrain.config.schema import Component
from dstrain.config.secrets import hide_secrets
from dstrain.config.targets import resolve
from dstrain.config.yaml_text import dump_yaml, parse_yaml
from dstrain.errors import UserError

SMALLEST = "model: convnet\ndataloader: {global_batch_size: 8}\n"


@pytest.fixture
def read(tmp_path):
    def read(text="", *words):
        (tmp_path / "x.yaml").write_text(SMALLEST + text)
        return read_request(["--config_file", str(tmp_path / "x.yaml"), *words])[1]

    return read


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 0.0001),
        ("-2E+3", -2000.0),
        ("1_000", 1000),
        ("False", False),
        ("TRUE", True),
        ("None", None),
        ("007", "007"),
        ("2024-01-01", "2024-01-01"),
        ("1:30", "1:30"),
        ("[0.9, 1e-2]", [0.9, 0.01]),
        ("'1e-4'", "1e-4"),
    ],
)
def test_a_value_means_the_same_in_a_file_and_an_override(read, text, value):
    in_file = read(f"task:\n  target: t\n  params:\n    x: {text}\n")
    for config in (
        in_file,
        read("", "task.target", "t", "task.params.x", text),
        read("task: t", f"task.params.x={text}"),
    ):
        assert repr(config.task.params["x"]) == repr(value)


def test_a_path_in_an_override_stays_text(read):
    assert read("", "model.params.root", "my data: #1/*é").model.params["root"] == "my data: #1/*é"


def test_flags_and_overrides_mix_in_any_order(read):
    config = read(
        "",
        "solver.clip_grad_norm",
        "2",
        "--seed",
        "3",
        "model.params.shift",
        "-1e-3",
        "--sync_bn",
        "solver.compile=true",
    )
    assert (config.seed, config.solver.sync_bn, config.solver.compile, config.solver.clip_grad_norm) == (
        3,
        True,
        True,
        2,
    )
    assert config.model.params == {"shift": -0.001}


def test_an_override_can_reach_into_a_default(read):
    config = read(
        "", "solver.optimizer.params.lr", "0.5", "task.params.mixup_alpha", "1", "solver.scheduler.params.x", "1"
    )
    assert (config.solver.optimizer.target, config.task.target) == ("adamw", "classification")


def test_a_built_in_name_may_be_written_in_any_case(read):
    assert read("solver: {optimizer: AdamW}").solver.optimizer.target == "adamw"


def test_overrides_index_lists_and_spare_their_aliases(read):
    text = "task: {target: t, params: {a: &shared [1, 2], b: *shared}}"
    assert read(text, "task.params.a.1", "5", "task.params.a.2", "6").task.params == {"a": [1, 5, 6], "b": [1, 2]}
    with pytest.raises(UserError, match="a list of 2 items"):
        read(text, "task.params.a.3", "5")


def test_an_override_reaches_into_a_named_deepspeed_config(read):
    zero = read("deepspeed: zero2", "deepspeed.zero_optimization.stage", "1").deepspeed["zero_optimization"]
    assert (zero["stage"], zero["overlap_comm"]) == (1, True)


def test_bases_merge_in_order_relative_to_their_file(tmp_path, read):
    (tmp_path / "sub").mkdir()
    (tmp_path / "root.yaml").write_text(
        "seed: 1\nsolver: {max_epochs: 9, optimizer: {target: adamw, params: {eps: 1}}}"
    )
    (tmp_path / "sub/a.yaml").write_text("base: ../root.yaml\nseed: 2\nsolver: {optimizer: {params: {lr: 3}}}")
    (tmp_path / "sub/b.yaml").write_text("seed: 4")
    config = read("base: [sub/a.yaml, sub/b.yaml]\nsolver: {max_iterations: 5}")
    assert (config.seed, config.solver.max_epochs, config.solver.max_iterations) == (4, None, 5)
    assert config.solver.optimizer.params == {"eps": 1, "lr": 3}
    replaced = read("base: sub/a.yaml\nsolver: {optimizer: {target: sgd, params: {lr: 7}}}")
    assert replaced.solver.optimizer.params == {"lr": 7}


def test_a_file_saved_on_windows_reads_the_same(tmp_path, read):
    (tmp_path / "windows.yaml").write_bytes(
        b"\xef\xbb\xbf" + (SMALLEST + "\nseed: 3 \n").replace("\n", "\r\n").encode()
    )
    assert load_config(tmp_path / "windows.yaml") == read("seed: 3")


@pytest.mark.parametrize(
    ("text", "words", "told"),
    [
        ("solver: {max_epoch: 1}", [], "solver.max_epoch: unknown key. Did you mean 'max_epochs'?"),
        ("max_epochs: 1", [], "Did you mean 'solver.max_epochs'?"),
        ("solver: {optimizer: {target: sgd, lr: 1}}", [], "Did you mean 'solver.optimizer.params.lr'?"),
        ("", ["dataloadr.num_workers", "1"], "Did you mean 'dataloader'?"),
        ("solver: {max_epochs: many}", [], "solver.max_epochs: should be a valid integer"),
        ("solver: {max_epochs: true}", [], "solver.max_epochs: should be a number"),
        ("solver: {max_epochs: 1, max_iterations: 2}", [], "not both"),
        ("", ["dataloader.micro_batch_size", "0"], "should be greater than 0, or should be 'auto' (found 0)"),
        ("seed: 1\nseed: 2", [], "line 4: the key 'seed' already stands on line 3"),
        ("solver:\n\tmax_epochs: 1", [], "Indent with spaces"),
        ("base: x.yaml", [], "inherit from each other"),
        ("base: absent.yaml", [], "absent.yaml: No such file"),
        ("seed: !!python/object/apply:os.getcwd []", [], "line 3: could not determine a constructor"),
        ("seed: " + "[" * 5000, [], "nested deeper than 64"),
        ("seed: &loop [*loop]", [], "aliases"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40)), [], "aliases"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), [], "line 65: nested deeper"),
        ("seed: !!binary MQ==", [], "line 3: could not determine a constructor"),
        ("", ["--auto-resume"], "Did you mean '--auto_resume'?"),
        ("", ["--solver.max_epochs", "2"], "Write it as solver.max_epochs"),
        ("", ["seed"], "has no value"),
        ("", ["--timestamp", "--auto_resume"], "never a run to resume"),
    ],
)
def test_a_mistake_is_named(read, text, words, told):
    with pytest.raises(UserError) as error:
        read(text, *words)
    assert told in str(error.value)


def sample_target(root: Path, size: int = 1, flip=False, name: str = ""):
    return root, size, flip, name


@pytest.mark.parametrize(
    ("target", "params", "told"),
    [
        ("sampel", {}, "Did you mean 'sample'?"),
        ("sample", {"root": ".", "sise": 1}, "key.params.sise: unknown key. Did you mean 'size'?"),
        ("sample", {"root": ".", "size": "big"}, "key.params.size: should be a valid integer"),
        ("sample", {"root": ".", "flip": "flase"}, "key.params.flip: should be a valid boolean"),
        ("sample", {}, "key.params.root: is required"),
        ("support.zoo.Nett", {}, "Did you mean 'Net'?"),
        ("support.zo.Net", {}, "no module 'support.zo' here. Did you mean 'zoo'?"),
    ],
)
def test_a_target_is_checked_against_its_signature(target, params, told):
    with pytest.raises(UserError) as error:
        resolve("key", Component(target=target, params=params), {"sample": f"{__name__}.sample_target"}).build()
    assert told in str(error.value)


def test_params_take_the_types_of_the_signature_and_beat_what_is_offered():
    component = Component(target=f"{__name__}.sample_target", params={"root": 2024, "size": "007", "name": 5})
    assert resolve("key", component, {}).build(size=3, flip=True, other=1) == (Path("2024"), 7, True, "5")


def test_credentials_are_hidden_and_other_settings_are_not():
    secret = {
        "key": "a",
        "secret": "b",
        "wandb_token": "c",
        "X-API-Key": "d",
        "password": 1,
        "credentials": {"user": "e"},
    }
    harmless = {
        "pad_token": "<pad>",
        "class_token": True,
        "max_tokens": 5,
        "inner": {"key": "image"},
        "url": "http://h:80/a@b",
    }
    assert hide_secrets(secret | harmless) == dict.fromkeys(secret, "<hidden>") | harmless
    assert hide_secrets(["s3://id:a/b@bucket/x?sig=1"]) == ["s3://<hidden>@bucket/x?<hidden>"]
    assert hide_secrets(["https://me@corp:pw@host/a@b", "ftp://me:p@ss@host"]) == [
        "https://<hidden>@host/a@b",
        "ftp://<hidden>@host",
    ]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("019e.-+_:nNonetrufals~ #é"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abe1", min_size=1), inner, max_size=3),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(VALUES)
def test_a_saved_config_reads_back_the_same(value):
    assert json.dumps(parse_yaml(dump_yaml(value), "saved")) == json.dumps(value)

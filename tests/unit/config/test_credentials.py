"""Credentials reach no file and no message, harmless values stay, and values may come from the environment."""

import json
import sys
import time
from pathlib import Path

import pytest
from support import zoo
from support.launch import config

import dstrain
from dstrain.cli import predict
from dstrain.config import given
from dstrain.config.loading import finish_config, load_config
from dstrain.config.remote import marked
from dstrain.config.saved_form import comparable_settings, identifying_settings, saved_tree
from dstrain.config.secrets import hide_in_text, hide_secrets
from dstrain.errors import UserError
from dstrain.report import console
from dstrain.tasks.classification import Classification

S = "Zq7madeup"
SECRET_KEYS = """accessToken dbPassword PGPASSWORD passphrase auth Cookie Set-Cookie Authorization clientSecret
    apikey pwd MYSQL_PWD db_pass pass HF_TOKEN token authtoken basic_auth AWS_SECRET_ACCESS_KEY SecretAccessKey
    X-Api-Key privateKey
    secret_key_base API_KEY_2 connectionString conn_str sas_token license_key Ocp-Apim-Subscription-Key jwt creds
    bearer github_pat spark.hadoop.fs.s3a.secret.key slack_webhook""".split()  # noqa: SIM905
SECRET_VALUES = [
    f"Server=db;Uid=me;Pwd={S};",
    f"DefaultEndpointsProtocol=https;AccountName=a;AccountKey={S}==",
    f"host=db user=me password='a {S}' dbname=x",
    f"jdbc:sqlserver://db:1433;user=me;password={S}",
    f"redis://:{S}@db:6379/0",
    f"https://{S}@git.example/repo.git",
    f"https://h.example/x?a=1&X-Amz-Signature={S}",
    f"https://h.example/x?t={S}12345678",
    f"Read https://h.example/x?access_token={S} first",
    f"https://hooks.slack.com/services/T0/B0/{S}",
    f"Bearer {S}",
    f"curl -u me:{S} x",
    f"curl -H 'Authorization: Basic {S}' --password {S}",
    f'{{"user": "me", "password": "{S}"}}',
    f"hf_{S}{'a' * 25}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{S}\n-----END RSA PRIVATE KEY-----",
    [f"PGPASSWORD={S}"],
    ["--api-key", S],
    [["Authorization", S]],
    [{"name": "DB_PASSWORD", "value": S}],
    {"auth": ["me", S]},
    {"auth_header": f"Basic {S}"},
    {"vendor_key": f"live_{S}0aB1"},
    {"tokens": [f"{S}0aB1"]},
    {"dsn": f"me:{S}@tcp(db:3306)/x"},
    f"sv=2020&sig={S}0aB1%3D",
    f"Basic {S}0aB=",
    {f"password:{S}": None},
]
TEMPLATE = (
    "{% set ns = namespace(last_token='x', auth=none) %}{{ 'See https://example.com/help?topic=chat&s=a1b2c3d4e5f6' }}"
    "{{'https://example.com\\n'}}{{'me@example.com'}}<hidden>{{ messages }}</hidden>"
)
HARMLESS = {
    "chat_template": TEMPLATE,
    "prompts": ["Cookie: how do I bake one?", "The bearer of bad news", "Is https://example.com/a?page=2 my password?"],
    "files": ["https://h.example/a.csv?download=true", "abfs://data@me.dfs.example/a", "ssh://git@h.example/a"],
    "root": "s3://bucket/year=2024/token=train/x",
    "response_token": "### Response:",
    "weights_key": "state_dict_ema_0999",
    "sort_key": "resnet50.layer4",
    "classes": ["cookie", "cake"],
    "class_weights": {"pass": 2, "cookie": 0.5},
    "image_token": "IMG",
    "eot_token": "END",
    "turn_token": "<|turn|>",
    "tool_token": 32000,
    "tokenizer": "gpt2",
    "label_key": "y",
    "author": "me",
    "password_file": "a/b",
    "auth_type": "basic",
    "use_auth_token": True,
    "secret_loss_weight": 1.5,
    "second_pass": "greedy",
    "bypass": "yes",
    "num_key_value_heads": 4,
    "max_tokens": 9,
}


class Calling(Classification):
    def __init__(self, model, **settings):
        super().__init__(model)
        self.settings = settings

    def after_training(self):
        if self.settings.get("fails"):
            raise RuntimeError(f"the server refused {self.settings['accessToken']}")

    def predict(self, request):
        yield json.dumps(self.settings)


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setattr("dstrain.solver.callbacks.logging.draw_curves", lambda rows, path: None)

    def run(params, steps=2, **changes):
        settings = config(task__params=params, solver__max_iterations=steps, dataloader__num_workers=0, **changes)
        return dstrain.train(settings, task=Calling, auto_resume=True)

    return run


def written(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("value", [{key: S} for key in SECRET_KEYS] + SECRET_VALUES, ids=str)
def test_a_credential_is_hidden(value):
    hidden = hide_secrets({"setting": value})
    assert S not in str(hidden)
    assert hide_secrets(hidden) == hidden


@pytest.mark.parametrize("key", HARMLESS)
def test_a_harmless_value_is_saved_and_read_again(key):
    saved = saved_tree(finish_config(config(task__params={key: HARMLESS[key]}), [], "x.yaml"))
    assert finish_config(saved, [], "saved").task.params == {key: HARMLESS[key]}


@pytest.mark.parametrize(
    "unit", ["a", "a=", "://", "://a:", "://a?", "--a ", '"a": ', "token=", "sk-", "Bearer ", "eyJ"]
)
def test_hiding_takes_no_long_time(unit):
    began = time.process_time()
    hide_in_text(unit * (100_000 // len(unit)))
    assert time.process_time() - began < 3


@pytest.mark.parametrize(
    "text",
    [
        *(f"task: {{params: {{password: {value}}}}}" for value in (f"*{S}", f"!{S} a", f"!!{S} a", f"!!int {S}")),
        f"task: {{params: {{password: !{S}!a b}}}}",
        f"task: {{password:{S}}}",
        f"seed: [{{password: {S}}}]",
        f"seed: 'Server=db;Password={S}'",
    ],
)
def test_an_error_in_a_config_repeats_no_credential(tmp_path, text):
    (tmp_path / "x.yaml").write_text(text)
    with pytest.raises(UserError, match=r"x\.yaml") as error:
        load_config(tmp_path / "x.yaml")
    assert S not in str(error.value)


def test_a_failed_run_leaves_no_credential_even_from_its_own_error(train, tmp_path):
    with pytest.raises(RuntimeError, match=S):
        train(dict.fromkeys(SECRET_KEYS, S) | {"others": SECRET_VALUES, "fails": True})
    assert b"the server refused <hidden>" in (tmp_path / "OUTPUT/run/summary.json").read_bytes()
    assert S.encode() not in written(tmp_path)


def test_values_come_from_the_environment_and_are_saved_as_references(monkeypatch):
    for name, value in {"A": "1e5", "B": "plain-value", "SEED": "7"}.items():
        monkeypatch.setenv(name, value)
    params = {
        "password": "${env:A}",
        "rate": "${oc.env:A}",
        "urls": ["db://me:${env:B}@host/x"],
        "auth": {"user": "me", "word": "${env:B}"},
    }
    loaded = finish_config(config(task__params=params), [("seed", "${env:SEED}")], "x.yaml")
    auth = {"user": "me", "word": "plain-value"}
    assert loaded.task.params == {"password": "1e5", "rate": 1e5, "urls": ["db://me:plain-value@host/x"], "auth": auth}
    saved = saved_tree(loaded.model_copy(deep=True))
    assert (loaded.seed, saved["seed"]) == (7, "${env:SEED}")
    assert saved["task"]["params"] == params | {"auth": {"user": "<hidden>", "word": "${env:B}"}}
    assert "plain-value" not in str(identifying_settings(loaded))


def test_a_reference_that_cannot_be_followed_is_an_error(monkeypatch):
    monkeypatch.setenv("SET", "1")
    with pytest.raises(UserError, match="seed takes the environment variable NOT_SET, which is not set"):
        finish_config(config(seed="${env:NOT_SET}"), [], "x.yaml")
    with pytest.raises(UserError, match="is not trusted, and seed reads the environment"):
        finish_config(config(seed=marked("${env:SET}", "https://h.example/x.yaml")), [], "x.yaml")


def test_settings_that_an_earlier_version_hid_otherwise_are_not_changes():
    params = {"accessToken": S, "auth": {"user": S}, "image_token": "IMG", "note": "See https://h.example?page=2 now"}
    now = identifying_settings(finish_config(config(model__params=params | {"width": 3}), [], "x.yaml"))
    earlier = {
        "accessToken": S,
        "auth.user": S,
        "image_token": "<hidden>",
        "note": "See https://h.example?<hidden> now",
    }
    then = {key: value for key, value in now.items() if not key.startswith("model.params.")}
    then, now = comparable_settings(then | {f"model.params.{k}": v for k, v in (earlier | {"width": 2}).items()}, now)
    assert {key for key in then | now if then.get(key) != now.get(key)} == {"model.params.width"}


def test_predict_gets_every_setting_again_or_names_the_missing_one(train, monkeypatch, capsys):
    monkeypatch.setenv("LOGIN", "from-the-environment")
    folder = train({"chat_template": TEMPLATE, "login": "${env:LOGIN}", "accessToken": S}).folder
    assert b"from-the-environment" not in written(Path(folder))
    monkeypatch.setitem(given.FACTORIES, "task", Calling)
    monkeypatch.setattr(console, "start_logging", lambda quiet: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(UserError, match=r"as --task\.params\.accessToken VALUE"):
        predict.main([folder, "input"])
    predict.main([folder, "input", "--task.params.accessToken", "again"])
    settings = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert settings == {"chat_template": TEMPLATE, "login": "from-the-environment", "accessToken": "again"}
    assert not dstrain.load_model(folder).training


def test_a_run_resumes_with_another_credential_but_not_with_another_seed(train, monkeypatch):
    def source(token):
        return {"target": "support.zoo.Pictures", "params": {"accessToken": token}}

    monkeypatch.setattr(zoo, "Pictures", lambda accessToken, real=zoo.Pictures: real())
    monkeypatch.setenv("SEED", "1")
    monkeypatch.setenv("TOKEN", "rotated")
    train({}, 1, seed="${env:SEED}", dataloader__train=source(S))
    assert train({}, 2, seed="${env:SEED}", dataloader__train=source("${env:TOKEN}")).summary["step"] == 2
    monkeypatch.setenv("SEED", "2")
    with pytest.raises(UserError, match="seed was 1 and is 2"):
        train({}, 3, seed="${env:SEED}", dataloader__train=source(S))

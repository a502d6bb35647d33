"""The flags of other trainers, and the variables of launchers."""

import json
import os
import sys
from pathlib import Path

import pytest
from support.launch import ROOT
from support.request import read_request

from dstrain.cli.launch import launch_ranks
from dstrain.cli.request import parser, read_flags, request_from
from dstrain.compat.flags import TABLE
from dstrain.distributed.launchers import rank_variables
from dstrain.errors import UserError
from dstrain.solver.task_and_data import resolve_targets

OLD_RUN = ROOT / "tests/fixtures/checkpoint_v1"


def settled(words):
    flags, overrides = read_flags(words.split())
    ignored = ("notes", "operands", "work_dir", "model_dir", "resume_from", "only_weights")
    return {
        name: value for name, value in (vars(flags) | vars(request_from(flags))).items() if name not in ignored
    }, overrides


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-f x.yaml --resume seed 3", "--config_file x.yaml --auto_resume seed=3"),
        ("--file=x.yaml", "--config_file x.yaml"),
        (
            "x.yaml --work_dir /r/a/ --load_from w.pth --gpus 2 --fp16 --deterministic --diff-seed --launcher slurm",
            "--config_file x.yaml --output /r --name a --load_path w.pth --num_gpus 2 --amp solver.deterministic=true",
        ),
        ("x.yaml --pretrained w.pth --backend NCCL", "x.yaml --load_path w.pth"),
        (
            "x.yaml --user_config_params --solver.max_epochs 2 --model.a=-1 --amp",
            "x.yaml solver.max_epochs 2 model.a -1 --amp",
        ),
        ("--model_dir /runs/a", "/runs/a/params.json --output /runs --name a"),
        ("x.yaml --restore_file w.pth -ow", "x.yaml --load_path w.pth"),
        (
            "--config x.yaml -e --ng 4 --nm 2 --display 5 --launch pytorch --backend dist --cfg_type up"
            " --fork-method spawn --async --allow_dead_parameter --no_running_config --opts a.b /c/d.yaml",
            "x.yaml --evaluate --num_gpus 4 --num_node 2 --log_frequency 5 a.b=/c/d.yaml",
        ),
        (
            f"--resume_from {OLD_RUN}/checkpoint/step_3",
            f"--output {OLD_RUN.parent} --name checkpoint_v1 --resume_name checkpoint_v1 --auto_resume",
        ),
        (f"x.yaml --restore_file {OLD_RUN}", f"x.yaml --work_dir {OLD_RUN} --auto_resume"),
    ],
)
def test_another_trainers_command_means_the_same(theirs, ours):
    assert settled(theirs) == settled(ours)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("demo --backend linklink", "Leave the flag out"),
        ("demo --backend mpi", "mpirun can still start them"),
        ("demo --cfg_type pod", "dstrain recipes"),
        ("demo --debug False", "--debug is a switch"),
        ("demo --resume latest.pth", "give it as --load_path"),
        ("demo -ow", "needs --restore_file"),
        ("demo --ng", "--ng needs a value"),
        ("-f config.py", "a config is YAML"),
        ("--model_type demo/clasification", "Did you mean 'demo/classification'"),
        ("demo --work_dir a --name b", "leave --output and --name out"),
        (f"demo --resume_from {__file__}.pth", "does not exist"),
        (f"demo --resume_from {OLD_RUN} --work_dir elsewhere", "--load_path starts a new run"),
    ],
)
def test_a_flag_that_cannot_work_gets_one_line(words, told):
    with pytest.raises(UserError, match=told) as error:
        read_request(words.split())
    assert "\n" not in str(error.value)


def test_the_table_and_the_parser_agree():
    own = {*parser().flag_names, "--user_config_params"}
    for row in TABLE:
        names = {spelling.split()[0] for spelling in row.spellings.split(", ")}
        assert names <= own if row.kind == "own" else not names & own - {"--debug"}
        assert row.kind != "means" or {word for word in row.text.split() if word.startswith("-")} <= own


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"pip install 'dstrain\[wandb\]'"):
        read_request(["demo", "--wandb"])


def test_a_model_dir_takes_a_config_or_omnets_own_params(tmp_path):
    (tmp_path / "params.json").write_text(json.dumps({"base": "demo", "seed": 4}, indent="\t"))
    flags, config = read_request(["--model_dir", str(tmp_path)])
    assert (Path(flags.output, flags.name), config.seed) == (tmp_path, 4)
    params = {"net_type": "omnet", "dataset_type": "modelnet_ts", "transform_type": "modelnet_ts_rpmnet_noise"}
    params |= {"titer": 3, "num_points": 1024, "partial_ratio": [0.7, 0.7], "noise_std": 0.02, "rot_mag": 30}
    params |= {"learning_rate": 1e-4, "num_epochs": 7, "train_batch_size": 16, "loss_alpha2": 2, "margin": 0.2}
    (tmp_path / "params.json").write_text(json.dumps(params))
    config = read_request(["--model_dir", str(tmp_path), "solver.max_epochs", "2"])[1]
    checked = resolve_targets(config, pretrained=False)
    assert (checked["model"].params, checked["task"].params) == ({"iterations": 3}, {"translation_weight": 2})
    assert checked["val"].params == {
        "root": Path("dataset/data/modelnet_ts"),
        "split": "val",
        "protocol": "rpmnet",
        "sampling": "twice",
        "noise": 0.02,
        "keep": 0.7,
        "points": 717,
        "max_angle": 30,
    }
    assert (config.solver.optimizer.target, config.solver.optimizer.params) == ("adam", {"lr": 1e-4})
    assert (config.solver.max_epochs, config.dataloader.global_batch_size) == (2, 16)


def variables(text):
    return dict(pair.split("=") for pair in text.split())


SLURM = "SLURM_JOB_ID=7 SLURM_TASK_PID=1 SLURM_NTASKS=7 SLURM_JOB_NODELIST=gpu[07-08,12],big1"
STEP = f"{SLURM} SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=2(x3),1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (f"{STEP} SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=2", ["5", "7", "1", "2", "gpu07"]),
        (f"{STEP} SLURM_PROCID=6 SLURM_LOCALID=0 SLURM_NODEID=3 PMI_RANK=6 PMI_SIZE=7", ["6", "7", "0", "1", "gpu07"]),
        (f"{SLURM} SLURM_PROCID=0 SLURM_LOCALID=0", ["0", "1", "0", None, None]),  # a batch script without srun
        (f"{STEP} SLURM_PROCID=0 {OPEN_MPI} MASTER_ADDR=first", ["3", "4", "1", "2", "first"]),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", ["1", "2", "1", "2", "127.0.0.1"]),
        (f"{STEP} SLURM_PROCID=0 RANK=9 WORLD_SIZE=16 LOCAL_RANK=1", ["9", "16", "1", None, None]),  # srun torchrun
    ],
)
def test_a_launchers_variables_place_the_rank(given, expected):
    found = variables(given) | rank_variables(variables(given))
    assert [
        found.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    ] == expected


def test_the_ranks_of_a_job_share_a_port_that_other_jobs_do_not():
    def port(change):
        return rank_variables(variables(f"{STEP} SLURM_PROCID=0 {change}"))["MASTER_PORT"]

    assert port("") == port("SLURM_PROCID=6 SLURM_NODEID=3")
    assert len({port(""), port("SLURM_JOB_ID=8"), port("SLURM_STEP_ID=1")}) == 3
    assert port("MASTER_PORT=1234") == "1234"


@pytest.mark.parametrize(
    ("given", "words", "told"),
    [
        (OPEN_MPI, "", "Give --dist_url"),
        ("", "--num_node 2", "--num_node needs --dist_url"),
        ("", "--num_node 2 --node_rank 2 --dist_url tcp://127.0.0.1:1", "count from 0 to 1"),
        ("", "--num_node 2 --dist_url file:///shared", "should be auto, env:// or tcp"),
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=1", "--num_gpus 2", "the launcher has started 1 here"),
        ("DS_ACCELERATOR=cpu", "--gpu 2", "is an index"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(monkeypatch, given, words, told):
    monkeypatch.setattr(os, "environ", variables(given))
    with pytest.raises(UserError, match=told):
        launch_ranks(read_flags(words.split())[0], [])


@pytest.mark.parametrize(("given", "words"), [("", "--node_rank 2"), ("RANK=2", "")])
def test_a_machine_with_one_rank_takes_its_place_from_the_flags(monkeypatch, given, words):
    monkeypatch.setattr(os, "environ", variables(given))
    launch_ranks(read_flags(f"--num_node 3 --num_gpus 1 --dist_url tcp://first:99 {words}".split())[0], [])
    assert os.environ == variables(
        "RANK=2 WORLD_SIZE=3 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_ADDR=first MASTER_PORT=99"
    )

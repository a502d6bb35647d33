"""Turns the arguments of `dstrain train` into a request and a checked config. Nothing here imports torch."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from dstrain.cli.flags import Parser, positive
from dstrain.cli.launch import add_launch_flags
from dstrain.compat.flags import translate
from dstrain.config.bundled import find_recipe, recipes
from dstrain.errors import UserError, needing_extra, suggest
from dstrain.solver.request import Request

if TYPE_CHECKING:
    from dstrain.config.schema import Config

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".py")
_WEIGHTS_SUFFIXES = (".pth", ".pt", ".pkl", ".bin", ".ckpt", ".safetensors")

Overrides = list[tuple[str, Any]]


def parser() -> Parser:
    usage = "%(prog)s --config_file FILE [flags] [dotted.key value | dotted.key=value ...]"
    parser = Parser("train", "Train or evaluate a model as a YAML file describes.", usage)
    parser.epilog = "The flags of other trainers work too, or say what to use instead."
    parser.add_config_flags()
    add = parser.add_argument
    add("--output", metavar="DIR", help="the parent of run folders (default: OUTPUT), or s3://bucket/runs")
    add("--name", help="the run's folder (default: the config's name)")
    add("--timestamp", action="store_true", help="put the date and time before the name")
    add("--load_path", metavar="PATH", help="start from the weights of a run, a checkpoint or a file")
    add("--auto_resume", action="store_true", help="continue from the newest checkpoint, if there is one")
    add("--resume_name", metavar="NAME", help="continue that run with its saved config")
    add("--accept_changes", action="store_true", help="continue although the data, seed or batch size has changed")
    add("--evaluate", action="store_true", help="only evaluate the run's weights, or those of --load_path")
    add("--phase", default="train", help="train, eval, or a phase of the task")
    add("--seed", type=int, help="sets seed")
    add("--amp", action="store_true", help="mixed precision: bf16, or fp16 on a GPU without it")
    add("--sync_bn", action="store_true", help="BatchNorm over the samples of all ranks")
    add("--log_frequency", type=positive, default=10, metavar="N", help="updates between logged points (default: 10)")
    add("--tensorboard", action="store_true", help="write TensorBoard events")
    add("--wandb", action="store_true", help="log to Weights & Biases")
    add("--mlflow", action="store_true", help="log to MLflow")
    add("--profile", action="store_true", help="trace a few updates and show where their time goes")
    add("--debug", action="store_true", help="a 20-update trial without workers, in a new debug folder")
    # dstrain/compat/flags.py describes these.
    for flag in ("--model_type", "--model_dir", "--work_dir", "--resume_from"):
        add(flag, help=argparse.SUPPRESS)
    for flag in ("--only_weights", "--nocudnn", "--test_gpu"):
        add(flag, action="store_true", help=argparse.SUPPRESS)
    add_launch_flags(parser)
    return parser


def read_flags(arguments: Sequence[str]) -> tuple[argparse.Namespace, Overrides]:
    """Parses flags and overrides, after translating other trainers' flags. `flags.notes` lists the unneeded ones."""
    reader = parser()
    words, notes = translate(arguments, reader.flag_names)
    flags, overrides = reader.parse_with_overrides(words, is_operand)
    if weights := [word for word in flags.operands if word.lower().endswith(_WEIGHTS_SUFFIXES)]:
        raise UserError(f"to start from {weights[0]}, give it as --load_path. --auto_resume takes no path.")
    if len(given := list(filter(None, [flags.config_file, *flags.operands]))) > 1:
        raise UserError(f"{given[0]} and {given[1]} both stand where the config does. `base:` combines several files.")
    flags.config_file, flags.notes = given[0] if given else None, notes
    return flags, overrides


def request_from(flags: argparse.Namespace) -> Request:
    return complete(Request(**{field.name: getattr(flags, field.name) for field in fields(Request)}))


def complete(request: Request) -> Request:
    """Checks a request, and fills in its config file and output folder where other fields imply them."""
    request = _with_folder(_with_config_file(request))
    if request.timestamp and (request.auto_resume or request.resume_name):
        raise UserError("--timestamp makes a new folder each time, so there is never a run to resume in it.")
    if request.resume_name and request.name not in (None, request.resume_name):
        raise UserError("--resume_name and --name give different runs. To branch off from one, use --load_path.")
    for tracker in request.trackers:
        if not find_spec(tracker):
            with needing_extra(tracker):
                raise ModuleNotFoundError(name=tracker)
    return replace(request, output=request.output or "OUTPUT", evaluate=request.evaluate or request.phase == "eval")


def read_config(request: Request, overrides: Overrides, tree: dict[str, Any] | None = None) -> tuple[Request, "Config"]:
    """Loads the config, and names the run after it unless the request has a name. `tree` takes the place of a file."""
    from dstrain.compat.omnet_params import from_omnet_params, is_omnet_params
    from dstrain.config.files import locate
    from dstrain.config.loading import finish_config, read_tree, with_bases

    if tree is not None:
        tree, origin, name = with_bases(tree), "the config", "run"
    elif name := request.resume_name or "":
        from dstrain.checkpoint.location import Location
        from dstrain.checkpoint.saved_config import CONFIG, saved_settings

        run = Location.parse(str(request.output)) / name
        tree, origin = saved_settings(run), str(run / CONFIG)
    elif request.config_file:
        tree = read_tree(origin := locate(request.config_file))
        name = Path(unquote(urlsplit(origin).path) if "://" in origin else origin).stem or "run"
    else:
        raise UserError("give --config_file, or --resume_name to continue a run. To try it out: dstrain train demo")
    if is_omnet_params(tree):
        tree, translated = from_omnet_params(tree, origin)
        overrides = translated + overrides
    config = finish_config(tree, overrides + _implied_overrides(request), origin, trusted=request.trust_config)
    return replace(request, name=request.name or name), config


def parse_with_config(parser: Parser, arguments: Sequence[str]) -> tuple[argparse.Namespace, "Config"]:
    """Parses the arguments of a command that only reads a config, such as `dstrain plan`, and loads that config."""
    parser.add_config_flags()
    flags, overrides = parser.parse_with_overrides(arguments, is_operand)
    files = list(filter(None, [flags.config_file, *flags.operands]))
    if len(files) != 1:
        parser.error("give one config file, with or without --config_file.")
    from dstrain.config.loading import load_config

    return flags, load_config(files[0], overrides, trusted=flags.trust_config)


def is_operand(word: str) -> bool:
    """Whether a word is a file, a URL or a recipe, rather than the key of an override."""
    if "/" in word.partition("=")[0]:
        return True
    return "=" not in word and (word.lower().endswith(_CONFIG_SUFFIXES + _WEIGHTS_SUFFIXES) or bool(find_recipe(word)))


def _with_config_file(request: Request) -> Request:
    if request.model_type:
        if not (recipe := find_recipe(name := request.model_type.lower())):
            hint = suggest(name, recipes()) or "`dstrain recipes` lists them."
            raise UserError(f"--model_type: there is no recipe '{request.model_type}'. {hint}")
        return replace(request, config_file=str(recipe))
    if request.model_dir and not request.config_file:
        return replace(request, config_file=os.path.join(request.model_dir, "params.json"))
    return request


def _with_folder(request: Request) -> Request:
    if folder := request.work_dir or request.model_dir:
        if request.output or request.name:
            raise UserError("--work_dir and --model_dir name the run's folder, so leave --output and --name out.")
        whole = folder.rstrip("/") if "://" in folder else os.path.abspath(os.path.expanduser(folder))
        parent, _, name = whole.rpartition("/")
        request = replace(request, output=parent or "/", name=name)
    if request.only_weights:
        if not request.resume_from:
            raise UserError("--only_weights needs --restore_file. --load_path PATH does the work of both.")
        return replace(request, load_path=request.resume_from)
    return _resuming_in_place(request, request.resume_from) if request.resume_from else request


def _resuming_in_place(request: Request, checkpoint: str) -> Request:
    """Turns --resume_from into --auto_resume in the checkpoint's own run folder."""
    from dstrain.checkpoint.location import Location
    from dstrain.checkpoint.store import CheckpointStore, checkpoints_at

    path, otherwise = Location.parse(checkpoint), "--load_path starts a new run from its weights"
    if not (found := checkpoints_at(path)):
        problem = f"is not a dstrain checkpoint. {otherwise}" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}.")
    run = found[0].parent.parent
    if found[0].name != next((CheckpointStore(run).folder(step).name for step in CheckpointStore(run).steps()), None):
        raise UserError(f"a run continues from its newest checkpoint, which {path} is not. {otherwise}.")
    asked = Location.parse(request.output or str(run.parent)) / (request.name or run.name)
    if asked.path != run.path:
        raise UserError(f"a run continues in its own folder, {run}, and not in {asked}. {otherwise}.")
    saved_config = None if request.config_file else run.name
    return replace(request, output=str(run.parent), name=run.name, auto_resume=True, resume_name=saved_config)


def _implied_overrides(request: Request) -> Overrides:
    overrides: Overrides = [] if request.seed is None else [("seed", request.seed)]
    if request.load_path and not request.evaluate:
        overrides.append(("load_path", request.load_path))
    if request.sync_bn:
        overrides.append(("solver.sync_bn", True))
    if request.debug:
        overrides += [("solver.max_iterations", 20), ("dataloader.num_workers", 0)]
    return overrides

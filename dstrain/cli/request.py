"""From the arguments of `dstrain train` to settled flags and a checked config, without importing torch."""

import argparse
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from dstrain.cli.flags import Parser, positive
from dstrain.cli.launch import add_launch_flags
from dstrain.cli.spellings import translate
from dstrain.config.bundled import find_recipe, recipes
from dstrain.errors import UserError, needing_extra, suggest

if TYPE_CHECKING:
    from dstrain.config.schema import Config

TRACKERS = ("wandb", "mlflow")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".py")
_WEIGHTS_SUFFIXES = (".pth", ".pt", ".pkl", ".bin", ".ckpt", ".safetensors")

Overrides = list[tuple[str, Any]]


def parser() -> Parser:
    usage = "%(prog)s --config_file FILE [flags] [dotted.key value | dotted.key=value ...]"
    parser = Parser("train", "Train or evaluate a model as a YAML file describes.", usage)
    parser.epilog = "The flags of other trainers work too, or say what to use instead."
    add = parser.add_argument
    add("--config_file", metavar="FILE", help="a YAML file, its URL, or a name from `dstrain recipes`")
    add("--trust_config", action="store_true", help="let a config at a URL name any target")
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
    # spellings.py describes these.
    for flag in ("--model_type", "--model_dir", "--work_dir", "--resume_from"):
        add(flag, help=argparse.SUPPRESS)
    for flag in ("--only_weights", "--nocudnn", "--test_gpu"):
        add(flag, action="store_true", help=argparse.SUPPRESS)
    add_launch_flags(parser)
    return parser


def read_flags(arguments: Sequence[str]) -> tuple[argparse.Namespace, Overrides]:
    reader = parser()
    words, notes = translate(arguments, reader.flag_names)
    flags, overrides = reader.parse_with_overrides(words, stands_alone)
    flags.notes = notes
    _settle_config(flags)
    _settle_folder(flags)
    if flags.timestamp and (flags.auto_resume or flags.resume_name):
        raise UserError("--timestamp makes a new folder each time, so there is never a run to resume in it.")
    if flags.resume_name and flags.name not in (None, flags.resume_name):
        raise UserError("--resume_name and --name give different runs. To branch off from one, use --load_path.")
    for tracker in TRACKERS:
        if getattr(flags, tracker) and not find_spec(tracker):
            with needing_extra(tracker):
                raise ModuleNotFoundError(name=tracker)
    flags.evaluate |= flags.phase == "eval"
    return flags, overrides + _overrides_from(flags)


def read_config(flags: argparse.Namespace, overrides: Overrides) -> "Config":
    from dstrain.config.files import locate
    from dstrain.config.loading import finish_config, read_tree
    from dstrain.config.omnet_params import from_omnet_params, is_omnet_params

    if flags.resume_name:
        from dstrain.checkpoint.location import Location
        from dstrain.checkpoint.saved_config import CONFIG, saved_settings

        run = Location.parse(flags.output) / flags.resume_name
        tree, origin = saved_settings(run), str(run / CONFIG)
    elif flags.config_file:
        tree = read_tree(origin := locate(flags.config_file))
        flags.name = flags.name or Path(unquote(urlsplit(origin).path) if "://" in origin else origin).stem or "run"
    else:
        raise UserError("give --config_file, or --resume_name to continue a run. To try it out: dstrain train demo")
    if is_omnet_params(tree):
        tree, translated = from_omnet_params(tree, origin)
        overrides = translated + overrides
    return finish_config(tree, overrides, origin, trusted=flags.trust_config)


def stands_alone(word: str) -> bool:
    """Whether a word is a file, a URL or a recipe, and so no key of an override."""
    if "/" in word.partition("=")[0]:
        return True
    return "=" not in word and (word.lower().endswith(_CONFIG_SUFFIXES + _WEIGHTS_SUFFIXES) or bool(find_recipe(word)))


def _settle_config(flags: argparse.Namespace) -> None:
    if weights := [word for word in flags.operands if word.lower().endswith(_WEIGHTS_SUFFIXES)]:
        raise UserError(f"to start from {weights[0]}, give it as --load_path. --auto_resume takes no path.")
    in_folder = os.path.join(flags.model_dir, "params.json") if flags.model_dir else None
    if len(given := list(filter(None, [flags.config_file, *flags.operands]))) > 1:
        raise UserError(f"{given[0]} and {given[1]} both stand where the config does. `base:` combines several files.")
    flags.config_file = given[0] if given else in_folder
    if flags.model_type:
        if not (recipe := find_recipe(name := flags.model_type.lower())):
            hint = suggest(name, recipes()) or "`dstrain recipes` lists them."
            raise UserError(f"--model_type: there is no recipe '{flags.model_type}'. {hint}")
        flags.config_file = str(recipe)


def _settle_folder(flags: argparse.Namespace) -> None:
    if folder := flags.work_dir or flags.model_dir:
        if flags.output or flags.name:
            raise UserError("--work_dir and --model_dir name the run's folder, so leave --output and --name out.")
        whole = folder.rstrip("/") if "://" in folder else os.path.abspath(os.path.expanduser(folder))
        parent, _, flags.name = whole.rpartition("/")
        flags.output = parent or "/"
    if flags.only_weights:
        if not flags.resume_from:
            raise UserError("--only_weights needs --restore_file. --load_path PATH does the work of both.")
        flags.load_path = flags.resume_from
    elif flags.resume_from:
        _resume_in_place(flags)
    flags.output = flags.output or "OUTPUT"


def _resume_in_place(flags: argparse.Namespace) -> None:
    from dstrain.checkpoint.location import Location
    from dstrain.checkpoint.shelf import Shelf, checkpoints_at

    path, otherwise = Location.parse(flags.resume_from), "--load_path starts a new run from its weights"
    if not (found := checkpoints_at(path)):
        problem = f"is no checkpoint of dstrain's. {otherwise}" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}.")
    run = found[0].parent.parent
    if found[0].name != next((Shelf(run).folder(step).name for step in Shelf(run).steps()), None):
        raise UserError(f"a run continues from its newest checkpoint, which {path} is not. {otherwise}.")
    asked = Location.parse(flags.output or str(run.parent)) / (flags.name or run.name)
    if asked.path != run.path:
        raise UserError(f"a run continues in its own folder, {run}, and not in {asked}. {otherwise}.")
    flags.output, flags.name, flags.auto_resume = str(run.parent), run.name, True
    flags.resume_name = None if flags.config_file else run.name


def _overrides_from(flags: argparse.Namespace) -> Overrides:
    overrides: Overrides = [] if flags.seed is None else [("seed", flags.seed)]
    if flags.load_path and not flags.evaluate:
        overrides.append(("load_path", flags.load_path))
    if flags.sync_bn:
        overrides.append(("solver.sync_bn", True))
    if flags.debug:
        overrides += [("solver.max_iterations", 20), ("dataloader.num_workers", 0)]
    return overrides

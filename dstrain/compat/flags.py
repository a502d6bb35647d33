"""The flags of other trainers. docs/other_trainers.md is generated from this table."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from dstrain.errors import UserError


class Row(NamedTuple):
    """How dstrain treats one flag of another trainer."""

    spellings: str
    """The flag's spellings, separated by commas. A word in capitals stands for any value, and a|b for a choice."""
    kind: Literal["own", "means", "needless", "refused"]
    text: str
    """For the kind `means`, the words that replace the flag. For the others, a message for the user."""


_DETECTED = "dstrain finds its launcher by itself, and --num_gpus starts ranks without one"
_BY_DEVICE = "ranks talk through NCCL on GPUs, and through gloo on CPUs"

TABLE = [
    Row("-f FILE, --file FILE, --config FILE", "means", "--config_file FILE"),
    Row("--model_type NAME", "own", "a bundled recipe, in place of any config file"),
    Row("--model_dir DIR", "own", "the config is DIR/params.json, and DIR is the run's folder"),
    Row("--cfg_type up", "needless", "there is one kind of config"),
    Row("--cfg_type TYPE", "refused", "dstrain converts no configs. Start from one of `dstrain recipes`"),
    Row("--opts", "means", ""),
    Row("--user_config_params", "own", "after it, overrides may have dashes, as in --solver.max_epochs"),
    Row("--work_dir DIR", "own", "the run's folder, in place of --output and --name"),
    Row("--resume", "means", "--auto_resume"),
    Row("--resume_from PATH", "own", "continue a run in its own folder. PATH is the run, or its newest checkpoint"),
    Row("--restore_file PATH", "means", "--resume_from PATH"),
    Row("--only_weights", "own", "take only the weights of --restore_file, as --load_path does"),
    Row("-ow", "means", "--only_weights"),
    Row("--load_from PATH, --pretrained PATH", "means", "--load_path PATH"),
    Row("-e", "means", "--evaluate"),
    Row("--gpus N, --ng N, --num_gpus_per_machine N", "means", "--num_gpus N"),
    Row("--nm N, --num_machines N, --num_nodes N", "means", "--num_node N"),
    Row("--gpu N", "own", "the index of the one GPU to use"),
    Row("--port N", "own", "where the ranks meet under Slurm, MPI or --num_gpus. By default each job has its own"),
    Row("--local_rank N, --local-rank N", "own", "what launchers pass"),
    Row("--launcher NAME, --launch NAME", "needless", _DETECTED),
    Row("--backend nccl|gloo|dist", "needless", _BY_DEVICE),
    Row("--backend NAME", "refused", f"{_BY_DEVICE}. Leave the flag out; mpirun can still start them"),
    Row("--fp16", "means", "--amp"),
    Row("--deterministic, --cudnn_deterministic", "means", "solver.deterministic=true"),
    Row("--nocudnn", "own", "switch cuDNN off"),
    Row("--diff-seed", "needless", "each sample's augmentation and each rank's dropout already differ, by --seed"),
    Row("--fork-method NAME", "needless", "ranks start afresh and workers are forked; see dataloader.num_workers"),
    Row("--async", "needless", "deepspeed=zero2 reduces gradients during the backward pass"),
    Row("--allow_dead_parameter", "needless", "unused parameters are always allowed"),
    Row("--display N", "means", "--log_frequency N"),
    Row("--no_running_config", "needless", "the config is never printed, only saved as configs/config.yaml"),
    Row("--debug true|false", "refused", "--debug is a switch. Give it alone for a short trial, or leave it out"),
    Row("--test_gpu", "own", "run the checks of `dstrain doctor` first, and stop if one fails"),
]


def translate(arguments: Sequence[str], own_flags: Collection[str]) -> tuple[list[str], list[str]]:
    """Returns the arguments in dstrain's spelling, and a note for each flag that is not needed."""
    translated, notes, rest, dashed_keys = [], [], list(arguments), False
    while rest:
        word = rest.pop(0)
        flag, joined, value = word.partition("=")
        row, takes_value = _find(flag, value if joined else rest[0] if rest else "")
        dashed_keys |= word == "--user_config_params"
        if not row or row.kind == "own":
            is_key = dashed_keys and flag not in own_flags
            translated += [] if word == "--user_config_params" else [word.removeprefix("--") if is_key else word]
            continue
        if takes_value and not joined:
            if not rest:
                raise UserError(f"{flag} needs a value.")
            value = rest.pop(0)
        if joined and not takes_value:
            raise UserError(f"{flag} is a switch, and takes no value.")
        if row.kind == "refused":
            raise UserError(f"{flag} {value}: {row.text}.")
        if row.kind == "needless":
            notes.append(f"{flag} is not needed: {row.text}.")
        else:
            translated += [value if part.isupper() else part for part in row.text.split()]
    return translated, notes


def translate_keywords(keywords: dict[str, Any]) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """Returns the keywords of `dstrain.train` in dstrain's spelling, and the overrides that some of them stand for."""
    own, overrides = {}, list[tuple[str, Any]]()
    for name, value in keywords.items():
        row, _ = _find(f"--{name}", "" if isinstance(value, bool) else str(value))
        if not row or row.kind == "own":
            own[name] = value
        elif row.kind == "refused":
            raise UserError(f"{name}: {row.text}.")
        elif row.kind == "means" and row.text.startswith("--"):
            own[row.text.split()[0].removeprefix("--")] = value
        elif row.kind == "means" and value:
            overrides.append((row.text.removesuffix("=true"), True))
    return own, overrides


def _find(flag: str, following: str) -> tuple[Row | None, bool]:
    """Returns the first matching row, and whether its flag takes a value."""
    for row in TABLE:
        for spelling in row.spellings.split(", "):
            name, _, value = spelling.partition(" ")
            if name == flag and (not value or value.isupper() or following.lower() in value.split("|")):
                return row, bool(value)
    return None, False

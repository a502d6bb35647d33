"""The `dstrain` command."""

import atexit
import gc
import importlib
import os
import signal
import sys

from dstrain import __version__
from dstrain.config.secrets import hide_in_text
from dstrain.errors import RunError, UserError, suggest

COMMANDS = {
    "train": "train or evaluate from a YAML file",
    "plan": "show the memory that each layout needs, and the one that auto would choose",
    "inspect": "show samples as the model will get them, and what it learns of a text",
    "predict": "apply a trained model to files or text",
    "export": "write a run's weights as plain safetensors, or its model as ONNX",
    "pack": "decode a data set once into memory-mapped shards",
    "recipes": "list the bundled recipes, or print one",
    "doctor": "check the installation, the devices and the links between ranks",
}


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command.startswith(("--local_rank=", "--local-rank=")) and arguments:  # launchers put it first
        command, *arguments = arguments
    if command in ("-h", "--help"):
        lines = "".join(f"\n  {name:9}{purpose}" for name, purpose in COMMANDS.items())
        print(f"usage: dstrain COMMAND [--help]\n{lines}")
        return
    if command == "--version":
        print(__version__)
        return
    try:
        if command not in COMMANDS:
            raise UserError(f"there is no command '{command}'. {suggest(command, COMMANDS)}")
        _collect_garbage_seldom(command)
        importlib.import_module(f"dstrain.cli.{command}").main(arguments)
    except BrokenPipeError:  # as with `| head`
        os._exit(128 + signal.SIGPIPE)
    except (UserError, RunError, OSError) as error:
        print(f"error: {hide_in_text(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def _collect_garbage_seldom(command: str) -> None:
    """Skips most garbage collection, in which a short command would spend a third of its time on imported objects."""
    atexit.register(gc.freeze)
    if command != "train":  # a training run's garbage may hold large tensors
        gc.set_threshold(20_000)

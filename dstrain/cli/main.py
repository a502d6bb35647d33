"""The `dstrain` command."""

import importlib
import sys

from dstrain import __version__
from dstrain.errors import RunError, UserError, suggest

COMMANDS = {
    "train": "train or evaluate from a YAML file",
    "predict": "apply a trained model to files or text",
    "export": "write a checkpoint's weights as plain safetensors",
    "pack": "decode a data set once into memory-mapped shards",
}


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        lines = "".join(f"\n  {name:8}{purpose}" for name, purpose in COMMANDS.items())
        print(f"usage: dstrain COMMAND [--help]\n{lines}")
        return
    if command == "--version":
        print(__version__)
        return
    try:
        if command not in COMMANDS:
            raise UserError(f"there is no command '{command}'. {suggest(command, COMMANDS)}")
        importlib.import_module(f"dstrain.cli.{command}").main(arguments)
    except (UserError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)

"""`dstrain predict`: applies a trained model to files or text. It needs no launcher."""

import re
from collections.abc import Sequence
from pathlib import Path

from dstrain.cli.flags import Parser, add_cwd_to_path, parse_value

_OPTION = re.compile(r"--([a-z_][\w.]*)(?:=(.*))?", re.DOTALL)


def main(arguments: Sequence[str]) -> None:
    usage = "%(prog)s RUN INPUT... [--load_path PATH] [--output FOLDER] [--option value ...] [--dotted.key value]"
    parser = Parser("predict", "Apply a trained model. docs/tasks.md lists each task's inputs and options.", usage)
    parser.add_argument("run", help="a run's folder, or a config file together with --load_path")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders or prompts, as the task takes them")
    parser.add_argument("--load_path", metavar="PATH", help="other weights than the run's newest")
    parser.add_argument("--output", default="predictions", metavar="FOLDER", help="for tasks that write files")
    parser.add_argument("--trust_config", action="store_true", help="let a run in a store name any target")
    own, options, words = [], {}, iter(arguments)
    for word in words:
        if (option := _OPTION.fullmatch(word)) and option[1] not in ("help", "load_path", "output", "trust_config"):
            if (text := next(words, None) if option[2] is None else option[2]) is None:
                parser.error(f"{word} has no value.")
            options[option[1]] = parse_value(option[1], text)
        else:
            own.append(word)
    flags = parser.parse_intermixed_args(own)

    from dstrain.inference.prediction import predict
    from dstrain.report.console import start_logging

    add_cwd_to_path()
    start_logging(quiet=True)
    for line in predict(flags.run, flags.load_path, flags.inputs, Path(flags.output), options, flags.trust_config):
        print(line, flush=True)

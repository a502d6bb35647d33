"""`dstrain inspect`: shows a data set's samples as the model will get them."""

import json
from collections.abc import Sequence
from itertools import islice

from dstrain.cli.flags import Parser, add_cwd_to_path, positive
from dstrain.cli.request import parse_with_config

_DEFAULT_COUNT = 3


def main(arguments: Sequence[str]) -> None:
    usage = "%(prog)s CONFIG [--count N] [--split val] [--json] [dotted.key value ...]"
    parser = Parser("inspect", "Show samples as the model will get them, and what it learns of a text.", usage)
    parser.add_argument("--count", type=positive, metavar="N", help=f"default: {_DEFAULT_COUNT}, or with --json all")
    parser.add_argument("--split", choices=["train", "val"], help="default: train, if there is one")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each sample")
    flags, config = parse_with_config(parser, arguments)

    from dstrain.report.console import start_logging
    from dstrain.solver.inspection import inspect_samples

    add_cwd_to_path()
    start_logging(quiet=True)
    samples = inspect_samples(config, flags.split or ("train" if config.dataloader.train else "val"))
    for facts, lines in islice(samples, flags.count or (None if flags.json else _DEFAULT_COUNT)):
        print(json.dumps(facts, ensure_ascii=False) if flags.json else "\n".join(lines))

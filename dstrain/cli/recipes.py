"""`dstrain recipes`: the configs that come with dstrain."""

from collections.abc import Sequence

from dstrain.cli.flags import Parser
from dstrain.config.bundled import recipes


def main(arguments: Sequence[str]) -> None:
    parser = Parser("recipes", "List the bundled recipes, or print one with its bases merged in, to start from.")
    parser.add_argument("name", nargs="?", help="such as demo/classification")
    if name := parser.parse_args(arguments).name:
        from dstrain.config.files import locate
        from dstrain.config.loading import read_tree
        from dstrain.config.remote import unmarked
        from dstrain.config.yaml_text import dump_yaml

        print(dump_yaml(unmarked(read_tree(locate(name)))), end="")
        return
    width = max(map(len, known := recipes()))
    for name, path in known.items():
        comments = [line[2:] for line in path.read_text(encoding="utf-8").splitlines() if line.startswith("# ")]
        print(f"{name:{width}}  {''.join(comments[:1])}".rstrip())

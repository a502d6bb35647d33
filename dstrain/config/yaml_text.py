"""YAML as people mean it: `1e-4` is a number, a key may not stand twice, and nothing runs code."""

import re
from pathlib import Path
from typing import Any

import yaml

from dstrain.errors import UserError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 200_000

# These replace YAML 1.1's rules, under which 1e-4 is text, 010 is eight, 1:30 is ninety and 2024-01-01 is a date.
_SCALARS = {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": r"[-+]?(?:0|[1-9][0-9_]*)",
    "float": r"[-+]?(?:(?:\d[\d_]*\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)|\.nan",
    "merge": "<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {}  # noqa: RUF012
    depth = 0

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        place = self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested deeper than {MAX_DEPTH} levels", problem_mark=place)
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if not is_alias:
            self.sizes[node] = 1 + sum(self.sizes[child] for child in _children(node))
            _refuse_repeated_keys(node)
        if self.sizes.get(node, MAX_VALUES) >= MAX_VALUES:
            problem = f"more than {MAX_VALUES:,} values once aliases are expanded"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=place)
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes what either set of rules would not read as text."""


for _tag, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.yaml_constructors["tag:yaml.org,2002:seq"])


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _refuse_repeated_keys(node: yaml.Node) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else []:
        if not isinstance(key, yaml.ScalarNode):
            continue
        if key.value in lines:
            problem = f"the key '{key.value}' already stands on line {lines[key.value]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        lines[key.value] = key.start_mark.line + 1


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        hint += " The text has a no-break space, which is not a space to YAML." if "\xa0" in text else ""
        raise UserError(f"{origin}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin}: {error}") from None


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is larger than the {MAX_BYTES >> 20} MiB that a config file may have.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse_plain(text: str) -> Any:
    """A number, a truth value or null if the text is one, and otherwise the text."""
    is_scalar = any(re.fullmatch(_SCALARS[tag], text) for tag in ("null", "bool", "int", "float"))
    return parse_yaml(text, text) if is_scalar else text

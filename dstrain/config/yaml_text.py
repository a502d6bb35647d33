"""A safe YAML dialect in which `1e-4` is a number and a repeated key is an error."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from dstrain.config.remote import fetched, is_url
from dstrain.config.secrets import hide_in_text
from dstrain.errors import UserError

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


class Extent(NamedTuple):
    """The size and depth of a node, with its aliases and includes expanded."""

    values: int
    levels: int


@dataclass
class Composition:
    """The state that the files of one config share while they are parsed."""

    include: Callable[[yaml.ScalarNode], yaml.Node] | None = None
    extents: dict[yaml.Node, Extent] = field(default_factory=dict)
    depth: int = 0


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {}  # noqa: RUF012

    def __init__(self, text: str, origin: str = "", composition: Composition | None = None) -> None:
        super().__init__(text)
        self.name, self.composition = origin, composition or Composition()

    def compose_node(self, parent: Any, index: Any) -> Any:
        shared, place = self.composition, self.peek_event().start_mark
        is_alias = self.check_event(yaml.AliasEvent)
        anchor = self.peek_event().anchor
        _require_within_limits(Extent(len(shared.extents), shared.depth + 1), place)
        shared.depth += 1
        node: Any = super().compose_node(parent, index)
        shared.depth -= 1
        if node.tag == "!include" and isinstance(node, yaml.ScalarNode) and shared.include:
            node = shared.include(node)
            if anchor:
                self.anchors[anchor] = node
        elif not is_alias:
            below = [shared.extents[child] for child in _children(node)]
            levels = max((extent.levels for extent in below), default=0)
            shared.extents[node] = Extent(1 + sum(extent.values for extent in below), 1 + levels)
            _refuse_repeated_keys(node)
        values, levels = shared.extents.get(node, (MAX_VALUES, 0))  # an alias within its own anchor has no end
        _require_within_limits(Extent(values, shared.depth + levels), place)
        return node


def _require_within_limits(extent: Extent, place: Any) -> None:
    if extent.levels > MAX_DEPTH:
        raise yaml.MarkedYAMLError(problem=f"nested deeper than {MAX_DEPTH} levels", problem_mark=place)
    if extent.values >= MAX_VALUES:
        problem = f"more than {MAX_VALUES:,} values once aliases and includes are expanded"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=place)


def _construct_text(loader: _Loader, node: yaml.ScalarNode) -> str:
    text, origin = loader.construct_scalar(node), node.start_mark.name
    return fetched(text, origin) if is_url(origin) else text


class _Dumper(yaml.SafeDumper):
    """Quotes any string that YAML 1.1 or this dialect would read as another type."""


for _tag, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.yaml_constructors["tag:yaml.org,2002:seq"])
_Loader.add_constructor("tag:yaml.org,2002:str", _construct_text)
for _tag in ("binary", "set", "omap", "pairs"):  # a config holds only what JSON can
    del _Loader.yaml_constructors[f"tag:yaml.org,2002:{_tag}"]


def _children(node: yaml.Node | None) -> list[yaml.Node]:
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
    return construct(compose(text, origin, Composition()), origin)


def compose(text: str, origin: str, composition: Composition) -> yaml.Node | None:
    if origin.partition("?")[0].lower().endswith(".json"):
        text = text.replace("\t", " ")  # the only white space that JSON allows and YAML does not
    hint = " The text has a no-break space, which is not a space to YAML." * ("\xa0" in text)
    hint += " Within { } or [ ], ${env:NAME} needs quotes." * bool(re.search(r"[{\[].*[ \[]\$\{", text))
    with _as_user_error(origin, hint):
        return _Loader(text, origin, composition).get_single_node()


def construct(node: yaml.Node | None, origin: str) -> Any:
    with _as_user_error(origin):
        return None if node is None else _Loader("").construct_document(node)


def part_of(node: yaml.Node | None, key: str) -> yaml.Node | None:
    """Returns the node under a dotted key, in which numbers index lists."""
    for name in key.split(".") if key else []:
        if isinstance(node, yaml.MappingNode):
            with _as_user_error(node.start_mark.name):
                _Loader("").flatten_mapping(node)
            node = {found.value: child for found, child in node.value if isinstance(found, yaml.ScalarNode)}.get(name)
        else:
            node = {str(index): child for index, child in enumerate(_children(node))}.get(name)
    return node


def place_of(mark: Any) -> str:
    return f"{hide_in_text(mark.name)}, line {mark.line + 1}"


@contextmanager
def _as_user_error(origin: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        place = place_of(error.problem_mark) if error.problem_mark else hide_in_text(origin)
        tabs = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise UserError(f"{place}: {_without_value(str(error.problem))}.{tabs}{hint}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{hide_in_text(origin)}: {error}") from None
    except (ValueError, KeyError, AttributeError):  # their messages repeat the value
        raise UserError(f"{hide_in_text(origin)}: a value does not fit its tag, such as !!int.") from None


def _without_value(problem: str) -> str:
    """Removes the alias or tag that PyYAML quotes in an error, since it may be a password that starts with * or !."""
    if problem.lower().endswith("'!env'"):
        return "to take a value from the environment, write ${env:NAME}"
    if found := re.match(
        r"(found undefined (alias|tag handle)|could not determine a constructor for the tag) ", problem
    ):
        return f"{found[1].replace('for the tag', 'for a tag')}. Put quotes around text that starts with * or !"
    return problem


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_plain(text: str) -> Any:
    """Parses `text` as a number, a boolean or null if it is one, and otherwise returns it unchanged."""
    is_scalar = any(re.fullmatch(_SCALARS[tag], text) for tag in ("null", "bool", "int", "float"))
    return parse_yaml(text, text) if is_scalar else text

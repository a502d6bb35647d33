"""From a `target` and its `params` to an object."""

import importlib
import inspect
import pkgutil
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from dstrain.config.problems import describe
from dstrain.config.schema import Component
from dstrain.errors import UserError, suggest


@dataclass(frozen=True)
class Target:
    """A target whose params have been checked, ready to be called."""

    key: str
    factory: Callable[..., Any]
    params: dict[str, Any]

    def build(self, *args: Any, **offered: Any) -> Any:
        """Calls the target. It gets those of `offered` that its signature names and its params do not already give."""
        named = _parameters(self.factory)
        taken = {name: value for name, value in offered.items() if name in named and value is not None}
        params = taken | self.params
        for name, parameter in list(named.items())[len(args) :]:
            if parameter.default is parameter.empty and name not in params:
                raise UserError(f"{self.key}.params.{name}: is required.")
        try:
            return self.factory(*args, **params)
        except (UserError, FileNotFoundError, NotADirectoryError) as error:
            raise UserError(f"{self.key}: {error}") from None


def resolve(key: str, component: Component, built_ins: Mapping[str, str], positional: int = 0) -> Target:
    """Imports a component's target and checks its params. dstrain itself passes the first `positional` arguments."""
    factory = _find(key, component.target, built_ins)
    return Target(key, factory, check_params(key, factory, component.params, positional))


def check_params(key: str, factory: Callable[..., Any], params: dict[str, Any], positional: int = 0) -> dict[str, Any]:
    """Validates `params` against the factory's signature, and returns them converted to the annotated types."""
    named = dict(list(_parameters(factory).items())[positional:])
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(factory).parameters.values())
    hints = _annotations(factory)
    checked: dict[str, Any] = {}
    problems = []
    for name, value in params.items():
        if name not in named and not takes_any:
            problems.append(f"{key}.params.{name}: unknown key. {suggest(name, named)}")
            continue
        if value is None and name in named and named[name].default is None:
            checked[name] = None
            continue
        default = named[name].default if name in named else None
        annotation = hints.get(name, _type_implied_by(default))
        try:
            checked[name] = _coerce(value, annotation)
        except ValidationError as error:
            problems.append(describe(error, annotation, value, f"{key}.params.{name}"))
    if problems:
        raise UserError("\n".join(problems))
    return checked


def _type_implied_by(default: Any) -> Any:
    return bool | None if isinstance(default, bool) else Any


def _coerce(value: Any, annotation: Any) -> Any:
    if isinstance(value, int) and Path in (annotation, *typing.get_args(annotation)):
        value = str(value)  # a folder named 2024
    try:
        lenient = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
        return TypeAdapter(tuple[annotation], config=lenient).validate_python((value,))[0]
    except PydanticUserError:
        return value  # an annotation that pydantic cannot check


def _parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(factory).parameters.items()
    return {name: p for name, p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def _annotations(factory: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(factory.__init__ if inspect.isclass(factory) else factory, include_extras=True)
    except (NameError, TypeError):
        return {}  # names that exist only for type checkers


def _find(key: str, target: str, built_ins: Mapping[str, str]) -> Callable[..., Any]:
    path = built_ins.get(target, target).replace(":", ".")
    module_name, _, attribute = path.rpartition(".")
    if not module_name or not all(part.isidentifier() for part in path.split(".")):
        hint = suggest(target, built_ins)
        raise UserError(f"{key}.target: '{target}' is neither built in nor an import path like my_project.Net. {hint}")
    owner = _import(key, module_name)
    found = getattr(owner, attribute, None)
    if not callable(found):
        hint = suggest(attribute, [name for name in dir(owner) if not name.startswith("_")])
        raise UserError(f"{key}.target: {module_name} has no class or function '{attribute}'. {hint}")
    return typing.cast(Callable[..., Any], found)


def _import(key: str, name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing = error.name or name
        parent, _, last = missing.rpartition(".")
        if not f"{name}.".startswith(f"{missing}."):
            raise UserError(f"{key}.target: {name} imports '{missing}', which is not installed.") from None
        owner = importlib.import_module(parent) if parent else None
        if missing == name and hasattr(owner, last):
            return getattr(owner, last)  # a class, whose method is the target
        near = [module.name for module in pkgutil.iter_modules(getattr(owner, "__path__", ["."]))]
        raise UserError(f"{key}.target: there is no module '{missing}' here. {suggest(last, near)}") from None

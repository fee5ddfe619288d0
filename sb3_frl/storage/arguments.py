"""Arguments for other libraries' classes, which would meet a value of the wrong kind late, or not at all."""

import inspect
import numbers
import types
from collections.abc import Callable, Mapping
from typing import Any, Union, get_args, get_origin


def parameters(cls: type) -> dict[str, inspect.Parameter]:
    """A constructor's named parameters, with those that it passes on to its base class."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" in vars(base):
            own = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            found = {p.name: p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} | found
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
                break
    return found


def _kinds(parameter: inspect.Parameter) -> set[object]:
    """The alternatives of its annotation, without their own arguments."""
    annotation = parameter.annotation
    if isinstance(annotation, str):  # from a module whose annotations are postponed
        return {{"int": int, "float": float}.get(part.strip(), part) for part in annotation.split("|")}
    parts = get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else [annotation]
    return {get_origin(part) or part for part in parts}


def _checked(kind: str, name: str, value: Any, kinds: set[object]) -> Any:
    def refusal(wanted: str) -> ValueError:
        return ValueError(f"Bad {kind} {name}={value!r}: it must be {wanted}")

    if value is None or (callable(value) and not kinds <= {int, float, type(None)}):
        return value
    if type in kinds and kinds <= {type, type(None)}:
        raise refusal("a class, or the name of one")
    if dict in kinds and kinds <= {dict, type(None)} and not isinstance(value, Mapping):
        raise refusal("a dict")
    if not kinds & {int, float} or bool in kinds:
        return value
    if isinstance(value, bool):
        raise refusal("a number, not true or false")
    if int in kinds and float not in kinds and isinstance(value, float):
        if not value.is_integer():
            raise refusal("a whole number")
        return int(value)
    if kinds <= {int, float, Callable, type(None)} and not isinstance(value, numbers.Real):
        raise refusal("a number")
    return value


def checked(kind: str, given: Mapping[str, Any], cls: type) -> dict[str, Any]:
    """The arguments, held to the numbers, classes and dicts that `cls` is annotated with. 1e5 becomes an int."""
    known = parameters(cls)
    return {
        name: _checked(kind, name, value, _kinds(known[name])) if name in known else value
        for name, value in given.items()
    }

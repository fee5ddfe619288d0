"""Names to objects, and options to validated objects, with errors that name the fix."""

import copy
import dataclasses
import difflib
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, cast, dataclass_transform, get_args, get_origin

import pydantic
from pydantic.dataclasses import is_pydantic_dataclass


@dataclass_transform(frozen_default=True, kw_only_default=True)
def options[T](cls: type[T]) -> type[T]:
    """Make a frozen dataclass whose fields are checked and converted (``"1e-3"`` becomes a float)."""
    config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True, defer_build=True)
    return cast(type[T], pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=config))


def canonical(name: str) -> str:
    """``Trimmed-Mean`` and ``trimmed mean`` are ``trimmed_mean``."""
    return re.sub(r"[-\s]+", "_", name.strip().lower())


def unknown(kind: str, name: object, known: Iterable[str]) -> ValueError:
    """The error for a mistyped name: it offers the nearest right one, or else all of them."""
    known = sorted(known)
    nearest = difflib.get_close_matches(str(name), known, n=1)
    advice = (
        f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known) or 'nothing: it takes none'}"
    )
    return ValueError(f"Unknown {kind} {name!r}: {advice}")


def check_keys(kind: str, given: Iterable[object], known: Iterable[str]) -> None:
    known = set(known)
    for name in given:
        if name not in known:
            raise unknown(kind, name, known)


def _leaves(annotation: object) -> list[object]:
    parts = get_args(annotation)[:1] if get_origin(annotation) is Annotated else get_args(annotation)
    return [leaf for part in parts for leaf in _leaves(part)] or [annotation]


def _holds_bool(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_bool, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool)


def _check_numbers(cls: Any, values: Mapping[str, object], kind: str) -> None:
    """Pydantic would take True for 1. Only SB3's ``verbose`` is meant that way."""
    for field in dataclasses.fields(cls):
        if field.name != "verbose" and _holds_bool(value := values.get(field.name)):
            types = _leaves(field.type)
            if (int in types or float in types) and bool not in types and Any not in types:
                raise ValueError(f"Bad {kind} {field.name}={value!r}: it must be a number, not true or false")


def build[T](cls: type[T], values: Mapping[str, Any], kind: str = "argument") -> T:
    """Build an `options` class, turning pydantic's report into one line."""
    check_keys(kind, values, keywords(cls))
    _check_numbers(cls, values, kind)
    try:
        return cls(**values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise ValueError(reason) from None
        name = first["loc"][0]
        if first["type"] == "missing":
            raise ValueError(f"Missing {kind} {name!r}") from None
        raise ValueError(f"Bad {kind} {name}={values[str(name)]!r}: {reason[0].lower()}{reason[1:]}") from None


def keywords(target: object) -> list[str]:
    """The options of an `options` class, or a function's or another class's named parameters after its first."""
    if dataclasses.is_dataclass(target) and isinstance(target, type):
        return [field.name for field in dataclasses.fields(target) if field.init]
    return _parameters(target)[1:]


def _parameters(target: object) -> list[str]:
    if not callable(target):
        return []
    try:
        parameters = inspect.signature(target).parameters.values()
    except ValueError:  # some built-in functions have no signature
        return []
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


class Registry[T]:
    """The parts of one kind, by name. Built-in parts are `options` classes.

    :param bases: Users may give subclasses of these, or instances, which are copied.
    :param adapt: Makes a part of a user's plain function. It gets that with its options bound, and its keywords.
    """

    def __init__(
        self,
        kind: str,
        entries: Mapping[str, type[T]],
        bases: tuple[type[T], ...] = (),
        adapt: Callable[[Callable[..., Any], list[str]], T] | None = None,
    ) -> None:
        self.kind = kind
        self.built_in = dict(entries)
        self.custom: dict[str, object] = {}
        self._bases, self._adapt = bases, adapt

    @property
    def names(self) -> list[str]:
        return [*self.built_in, *self.custom]

    def _accepts(self, part: object) -> bool:
        if isinstance(part, type):
            return issubclass(part, self._bases)
        return isinstance(part, self._bases) or (callable(part) and self._adapt is not None)

    def _refusal(self, part: object) -> ValueError:
        bases = " or ".join(base.__name__ for base in self._bases)
        return ValueError(f"{part!r} is no {self.kind}: give a function, or a subclass or an instance of {bases}")

    def register(self, name: str, part: object = None) -> Any:
        """Give a class, an instance or a function a name that arguments and YAML files can use. Also a decorator."""
        if not isinstance(name, str):
            raise ValueError(f'Give the {self.kind} a name first, as in register_{self.kind}("mine")')
        if part is None:
            return lambda decorated: self.register(name, decorated)
        if canonical(name) in self.built_in:
            raise ValueError(f"{name!r} is a built-in {self.kind}: register yours under another name")
        if not self._accepts(part):
            raise self._refusal(part)
        self.custom[canonical(name)] = part
        return part

    def find(self, choice: object) -> object:
        if self._accepts(choice):
            return choice
        if isinstance(choice, type) and self._bases:
            raise self._refusal(choice)
        name = canonical(choice) if isinstance(choice, str) else None
        if name is None or name not in self.names:
            raise unknown(self.kind, name or choice, self.names)
        return self.built_in.get(name) or self.custom[name]

    def options_of(self, part: object) -> list[str]:
        if isinstance(part, type):
            return keywords(part) if dataclasses.is_dataclass(part) else _parameters(part)
        return [] if isinstance(part, self._bases) else [name for name in keywords(part) if name != "context"]

    def _make(self, part: object, values: dict[str, object]) -> T:
        if isinstance(part, type):
            try:
                checked: bool = is_pydantic_dataclass(part)
                return build(part, values, f"{self.kind} option") if checked else part(**values)
            except TypeError as error:
                raise ValueError(f"Cannot build the {self.kind} {part.__name__}: {error}") from error
        if isinstance(part, self._bases):
            return copy.deepcopy(part)
        assert self._adapt is not None and callable(part)
        return self._adapt(functools.partial(part, **values), keywords(part))

    def create(
        self, choices: Iterable[object], given: Mapping[str, object] | None, shared: Iterable[str] = ()
    ) -> tuple[list[T], dict[str, object]]:
        """Build the chosen parts, and return them with the values of the `shared` options, which all parts take.

        An option goes to every chosen part that has it. A mapping under a part's name is a section: it counts only
        when that part is chosen, and plain options override it.
        """
        targets, shared = [self.find(choice) for choice in choices], list(shared)
        plain: dict[str, object] = {}
        sections: dict[int, Mapping[str, object]] = {}
        for name, value in (given or {}).items():
            is_option = name not in self.built_in and any(name in self.options_of(target) for target in targets)
            if isinstance(value, Mapping) and not is_option:
                check_keys(f"option of {name}", value, [*self.options_of(self.find(name)), *shared])
                sections[id(self.find(name))] = value
            else:
                plain[name] = value
        check_keys(
            f"{self.kind} option", plain, [*shared, *(key for target in targets for key in self.options_of(target))]
        )
        parts: list[T] = []
        common: dict[str, object] = {}
        for target in targets:
            values = {**sections.get(id(target), {}), **plain}
            common |= {key: values[key] for key in shared if key in values}
            own = {key: values[key] for key in self.options_of(target) if key in values and key not in shared}
            parts.append(self._make(target, own))
        return parts, common

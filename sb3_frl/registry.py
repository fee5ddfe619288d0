"""Names to objects, and options to validated objects, with errors that name the fix."""

import dataclasses
import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar, cast, dataclass_transform

import pydantic

T = TypeVar("T")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def options(cls: type[T]) -> type[T]:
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


def build(cls: type[T], values: Mapping[str, Any], kind: str = "argument") -> T:
    """Build an `options` class, turning pydantic's report into one line."""
    check_keys(kind, values, keywords(cls))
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


def keywords(target: Callable[..., Any]) -> list[str]:
    """The options of an `options` class, or a plain callable's named parameters after its first."""
    if dataclasses.is_dataclass(target) and isinstance(target, type):
        return [field.name for field in dataclasses.fields(target)]
    try:
        parameters = list(inspect.signature(target).parameters.values())[1:]
    except ValueError:  # some built-in functions have no signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


class Registry(Generic[T]):
    """The parts of one kind, by name. A part is an `options` class, or a user's callable that `adapt` wraps."""

    def __init__(
        self,
        kind: str,
        entries: Mapping[str, type[T]],
        adapt: Callable[[Callable[..., Any], dict[str, Any]], T] | None = None,
    ) -> None:
        self.kind = kind
        self.built_in = dict(entries)
        self.custom: dict[str, Callable[..., Any]] = {}
        self._adapt = adapt

    @property
    def names(self) -> list[str]:
        return [*self.built_in, *self.custom]

    def register(self, name: str, function: Callable[..., Any] | None = None) -> Any:
        """Give a plain callable a name that arguments and YAML files can use. Also works as a decorator."""
        if function is None:
            return lambda decorated: self.register(name, decorated)
        if canonical(name) in self.built_in:
            raise ValueError(f"{name!r} is a built-in {self.kind}: register yours under another name")
        self.custom[canonical(name)] = function
        return function

    def find(self, choice: Any) -> Callable[..., Any]:
        if callable(choice) and self._adapt is not None:
            return choice
        name = canonical(choice) if isinstance(choice, str) else None
        if name is None or name not in self.names:
            raise unknown(self.kind, name or choice, self.names)
        return self.built_in.get(name) or self.custom[name]

    def create(
        self, choices: Iterable[Any], given: Mapping[str, Any] | None, shared: Iterable[str] = ()
    ) -> tuple[list[T], dict[str, Any]]:
        """Build the chosen parts, and return them with the values of the `shared` options, which all parts take.

        An option goes to every chosen part that has it. A mapping under a part's name is a section: it counts only
        when that part is chosen, and plain options override it.
        """
        targets, shared = [self.find(choice) for choice in choices], list(shared)
        plain: dict[str, Any] = {}
        sections: dict[int, Mapping[str, Any]] = {}
        for name, value in (given or {}).items():
            if isinstance(value, Mapping) and not any(name in keywords(target) for target in targets):
                check_keys(f"option of {name}", value, [*keywords(self.find(name)), *shared])
                sections[id(self.find(name))] = value
            else:
                plain[name] = value
        check_keys(f"{self.kind} option", plain, [*shared, *(key for target in targets for key in keywords(target))])
        parts: list[T] = []
        common: dict[str, Any] = {}
        for target in targets:
            values = {**sections.get(id(target), {}), **plain}
            common |= {key: values[key] for key in shared if key in values}
            own = {key: values[key] for key in keywords(target) if key in values and key not in shared}
            if target in self.built_in.values():
                parts.append(build(target, own, f"{self.kind} option"))  # type: ignore[arg-type]
            else:
                assert self._adapt is not None
                parts.append(self._adapt(target, own))
        return parts, common

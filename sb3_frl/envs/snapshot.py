"""A copy of a `CompiledEnv`'s code, with everything that the code refers to as it is now.

Numba builds globals into the machine code. The copy's digest changes with any of them, so no stale code is reused.
"""

import builtins
import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import linecache
import math
import numbers
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sb3_frl.envs.compiled_env import HOOKS, CompiledEnv, as_numbers, checked_state
from sb3_frl.errors import CompileError


class Use(NamedTuple):
    """A name in some code."""

    operation: str
    name: str
    file: str
    line: int


def error_at(file: str, line: int, problem: str) -> CompileError:
    text = linecache.getline(file, line).strip()
    return CompileError(
        f'This CompiledEnv cannot be compiled.\n  File "{file}", line {line}\n    {text}\n{problem}\n'
        'Change that line, or pass engine="general" to run the env as plain Python'
    )


def _walk(code: types.CodeType) -> Iterator[Use]:
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname and instruction.positions is not None:
            line = instruction.positions.lineno or code.co_firstlineno
            yield Use(instruction.opname, instruction.argval, code.co_filename, line)
        elif isinstance(instruction.argval, types.CodeType):
            yield from _walk(instruction.argval)


def _content(code: types.CodeType) -> str:
    constants = [_content(value) if isinstance(value, types.CodeType) else value for value in code.co_consts]
    return repr((code.co_code, code.co_names, code.co_varnames, code.co_argcount, constants))


@functools.lru_cache(1024)
def _read(code: types.CodeType, file: str) -> tuple[list[Use], list[str], list[str], bytes]:
    """The uses of names, the globals and the attributes among them, and the content. Code from two files is equal."""
    uses = list(_walk(code))
    names = [sorted({use.name for use in uses if (use.operation == "LOAD_GLOBAL") == kind}) for kind in (True, False)]
    return uses, names[0], names[1], _content(code).encode()


def _is_fixed(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return not value.flags.writeable
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    if isinstance(value, types.ModuleType):
        return value in (math, np)
    return isinstance(value, numbers.Real | str | enum.EnumMeta | np.ufunc) or getattr(value, "__self__", None) is math


class Snapshot:
    """:param wrap: Applied to each copied function that is called by name, as opposed to a method."""

    def __init__(self, kind: type[CompiledEnv], wrap: Callable[[Any], Any] = lambda function: function) -> None:
        self._wrap, self._hash = wrap, hashlib.sha256()
        self._copies: dict[types.FunctionType, tuple[types.FunctionType, Any]] = {}
        self._packages = {base.__module__.partition(".")[0] for base in kind.__mro__ if issubclass(base, CompiledEnv)}
        self.uses: list[Use] = []
        #: The names of all attributes that are read or written, whether of the env or not.
        self.attributes = set(HOOKS)
        self.methods: dict[str, types.FunctionType] = {}
        self.properties: dict[str, types.FunctionType] = {}
        self.static: dict[str, Any] = {}
        #: Whether the code reaches nothing that it could change or draw from, but through ``self``.
        self._closed = True
        members = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
        own = {name for name, value in members.items() if value is not getattr(CompiledEnv, name, None)}
        while names := sorted(own & self.attributes):
            own -= self.attributes
            for name in names:
                self._add_member(name, members[name])
        self.digest = self._hash.hexdigest()

    def _add_member(self, name: str, member: object) -> None:
        if isinstance(member, types.FunctionType):
            self.methods[name] = self._function(member)[0]
        elif isinstance(member, property) and isinstance(member.fget, types.FunctionType):
            self.properties[name] = self._function(member.fget)[0]
        elif isinstance(member, staticmethod):
            self.static[name] = self._value(member.__func__, [])
        else:
            return
        self._note(name, type(member).__name__)

    def _is_users(self, module: str | None) -> bool:
        """Whether a module's functions are ours to compile. Of a library's, Numba has its own versions or none."""
        package = str(module).partition(".")[0]
        installed = "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))
        return package in self._packages or not (installed or package in sys.stdlib_module_names)

    def _note(self, *facts: object) -> None:
        self._hash.update(repr(facts).encode())

    def _function(self, function: types.FunctionType) -> tuple[types.FunctionType, Any]:
        """The copy, bare and wrapped."""
        if function in self._copies:
            self._note(list(self._copies).index(function))
            return self._copies[function]
        code, cells = function.__code__, function.__closure__ or ()
        uses, global_names, attributes, content = _read(code, code.co_filename)
        self._hash.update(content)
        self.uses += uses
        self._closed &= not cells
        self.attributes.update(attributes)
        scope = {"__builtins__": builtins, "__name__": function.__module__}
        new_cells = tuple(types.CellType() for _ in cells)
        copy = types.FunctionType(code, scope, function.__name__, None, new_cells)
        copy.__defaults__ = function.__defaults__ and self._value(function.__defaults__, attributes)
        copy.__kwdefaults__ = function.__kwdefaults__
        self._note(function.__kwdefaults__)
        self._copies[function] = copy, self._wrap(copy)
        for name in global_names:
            if name in function.__globals__:
                self._note(name)
                scope[name] = self._value(function.__globals__[name], attributes)
        for cell, new in zip(cells, new_cells, strict=True):
            with contextlib.suppress(ValueError):  # the variable is not yet assigned
                new.cell_contents = self._value(cell.cell_contents, attributes)
        return self._copies[function]

    def _value(self, value: Any, attributes: list[str]) -> Any:
        """The copy of a global, of which the code may read `attributes`."""
        if (
            type(value).__module__.startswith("numba.")
            and hasattr(value, "py_func")
            and self._is_users(value.__module__)
        ):
            value = value.py_func  # compiled again, with checks of its indices
        if isinstance(value, types.FunctionType) and self._is_users(value.__module__):
            return self._function(value)[1]
        is_module = isinstance(value, types.ModuleType) and self._is_users(value.__name__)
        if is_module or (isinstance(value, type) and issubclass(value, CompiledEnv)):
            namespace = types.ModuleType(value.__name__)
            for name in attributes:
                if (member := inspect.getattr_static(value, name, None)) is not None:
                    others = [other for other in attributes if other != name]
                    self._note(name)
                    setattr(namespace, name, self._value(getattr(member, "__func__", member), others))
            return namespace
        if isinstance(value, tuple):
            self._note(len(value), getattr(value, "_fields", None))
            return getattr(value, "_make", tuple)([self._value(item, attributes) for item in value])
        if isinstance(value, np.ndarray | list) and (array := as_numbers(value)) is not None:
            self._note(array.dtype, array.shape)
            self._hash.update(array.tobytes())
            self._closed &= _is_fixed(value)
            return array
        if isinstance(value, enum.EnumMeta):
            self._note(value.__members__)
        self._note(
            getattr(value, "__module__", None),
            getattr(value, "__name__", None) or value,
            getattr(value, "_fields", None),
        )
        self._closed &= _is_fixed(value)
        return value

    @property
    def members(self) -> set[str]:
        """The names of the class's code."""
        return {*self.methods, *self.properties, *self.static}

    def replaced(self, env: CompiledEnv) -> list[str]:
        """The methods of this instance that do something else in Python than the copy."""
        fixed = ("reset", "step", "_observation")
        overridden = [name for name in fixed if getattr(type(env), name) is not getattr(CompiledEnv, name)]
        return overridden + [name for name in (*fixed, *self.members) if name in vars(env)]

    def keeps_nothing(self, env: CompiledEnv) -> bool:
        """Whether the code shows that the state variables, which a reset clears, are all that an episode changes."""
        state = checked_state(env)
        stores = [use for use in self.uses if use.operation.startswith(("STORE_", "DELETE_", "IMPORT_"))]
        others = self.attributes - self.members - {*state, "np_random"}
        return (
            self._closed
            and not (self.replaced(env) or any(self.unseeded_draws()))
            and all(use.operation == "STORE_ATTR" and use.name in state for use in stores)
            and all(_is_fixed(inspect.getattr_static(env, name, 0)) for name in others)
        )

    def unseeded_draws(self) -> Iterator[Use]:
        """Numba would compile ``random`` and ``np.random`` with a generator of its own, which no seed reaches."""
        for function in self._copies:
            uses = _read(function.__code__, function.__code__.co_filename)[0]
            for use, before in zip(uses, [None, *uses], strict=False):
                value = function.__globals__.get(use.name) if use.operation == "LOAD_GLOBAL" else None
                if before is not None and function.__globals__.get(before.name) is np and use.name == "random":
                    value = np.random
                home = value if isinstance(value, types.ModuleType) else type(getattr(value, "__self__", value))
                if getattr(home, "__module__", home.__name__).startswith(("random", "numpy.random")):
                    yield use

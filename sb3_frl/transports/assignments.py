"""Settings that a script assigns to its env's module or class, as in ``plant.LEAK = 0.2``.

A worker process imports the module anew and would not see them. So they go along, and again when they change.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import io
import os
import pickle
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle
import numpy as np

_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CONSTRUCTORS = {"dict", "list", "tuple", "float", "int", "np.array", "numpy.array", "np.zeros", "np.ones"}
_MISSING = object()


def file_outside_libraries(module: object) -> str | None:
    """The module's file, unless it has none or is installed with Python or its packages."""
    file = vars(module).get("__file__") if type(module) is types.ModuleType else None
    return file if isinstance(file, str) and not file.startswith(_LIBRARIES) else None


def _is_users(module: object) -> bool:
    file = file_outside_libraries(module)
    return file is not None and file.endswith(".py") and not file.startswith(_OURS)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return value is None or isinstance(value, int | float | str | np.generic)


def _written_out(body: Iterable[ast.stmt], path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _written_out(node.body, (*path, node.name))
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            parts = list(ast.walk(node.value))
            calls = {ast.unparse(part.func) for part in parts if isinstance(part, ast.Call)}
            names = {part.id for part in parts if isinstance(part, ast.Name)}
            if calls <= _CONSTRUCTORS and names <= {call.split(".")[0] for call in _CONSTRUCTORS}:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    yield from ((*path, part.id) for part in getattr(target, "elts", [target]) if hasattr(part, "id"))


@functools.cache
def _settings(source: str) -> list[tuple[str, ...]]:
    """The names whose values the source writes out. What it computes, counts or fills in is each process's own."""
    tree = ast.parse(source)
    changed: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Global):
            changed.update(node.names)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            changed.add(ast.unparse(node.value).split(".")[-1])
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            changed.update([node.attr] if ast.unparse(node.value) != "self" else [])
        elif isinstance(node, ast.Attribute) and node.attr in ("append", "extend", "add", "setdefault", "update"):
            changed.add(ast.unparse(node.value).split(".")[-1])
    return [path for path in _written_out(tree.body) if path[-1] not in changed]


class _Finder(cloudpickle.Pickler):
    """Notes the code that a pickle refers to."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.code: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            self.code.append(value)
        return super().reducer_override(value)


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that code names, its inner functions included, in a fixed order."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def _look_up(module: str, path: Iterable[str]) -> Any:
    found: Any = sys.modules.get(module)
    for name in path:
        found = getattr(found, name, _MISSING)
    return found


class Assignments:
    """Those that the code in a picklable object may read."""

    def __init__(self, holder: object) -> None:
        finder = _Finder()
        finder.dump(holder)
        places: set[tuple[str, tuple[str, ...]]] = set()
        for item in finder.code:
            if getattr(item, "__module__", None) == "__main__":
                if isinstance(item, type):
                    places |= {("__main__", (item.__qualname__, name)) for name in vars(item)}
                else:
                    places |= {("__main__", (name,)) for name in names_in(item.__code__)}
        seen, todo = {"__main__"}, finder.code
        while todo:
            item = todo.pop()
            module = item if isinstance(item, types.ModuleType) else sys.modules.get(item.__module__)
            if module is not None and _is_users(module) and module.__name__ not in seen:
                seen.add(module.__name__)
                places |= {(module.__name__, path) for path in _settings("".join(_lines(module)))}
                todo += [
                    v for v in vars(module).values() if isinstance(v, type | types.FunctionType | types.ModuleType)
                ]
        self._places = sorted(place for place in places if not place[1][-1].startswith("__"))

    def values(self) -> bytes:
        """As they are now."""
        found = ((module, path, _look_up(module, path)) for module, path in self._places)
        return pickle.dumps([entry for entry in found if _is_plain(entry[2])])


def _lines(module: types.ModuleType) -> list[str]:
    try:
        return inspect.getsourcelines(module)[0]
    except OSError:  # an empty file, or one that is gone
        return []


def _assigned[T](holder: T, values: bytes) -> T:
    """What the script itself defines comes by value, with the globals that it reads."""
    for module, path, value in pickle.loads(values):
        if module != "__main__":
            with contextlib.suppress(ImportError):  # it comes by value
                importlib.import_module(module)
            if (owner := _look_up(module, path[:-1])) not in (None, _MISSING):
                setattr(owner, path[-1], value)
    return holder


def with_assignments(holder: object, values: bytes) -> Any:
    """Something that comes out of a pickle as `holder`, once these `Assignments.values` are assigned."""

    class Parcel:
        def __reduce__(self) -> tuple[Any, ...]:
            return _assigned, (holder, values)

    return Parcel()

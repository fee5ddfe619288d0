"""Digests of the code behind a result, so that a result is not reused once that code has changed.

Code reaches a run in two ways. What a script or notebook defines is sent by value, and `Fingerprint` covers it
beforehand. What lives in a module is imported by the run, which then lists the modules and files that it read.
"""

import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import os
import pkgutil
import sys
import time
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import torch as th

from sb3_frl.transports.assignments import names_in
from sb3_frl.version import VERSION

PACKAGE = Path(__file__).parent.parent
#: Code that keeps nothing between runs, and that `versions` covers.
_KNOWN = ("sb3_frl", "gymnasium", "numpy", "builtins")
_LIBRARIES = ("stable-baselines3", "gymnasium", "torch", "numpy", "numba", "scipy")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


@functools.cache
def own_code() -> str:
    """Installs from different commits can have the same version number."""
    return digest(b"".join(path.read_bytes() for path in sorted(PACKAGE.rglob("*.py"))))


@functools.cache
def versions(*simulators: str) -> dict[str, str]:
    """The versions of this package, of its libraries, and of those of the `simulators` that are installed."""
    found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in (*_LIBRARIES, *simulators))
    return {"sb3-frl": VERSION} | {
        package.name.lower().replace("_", "-"): package.version for package in found if package
    }


def _definition(value: types.FunctionType | type) -> list[object]:
    """What decides how a function or class behaves."""
    if isinstance(value, type):
        own = {
            name: item
            for name, item in vars(value).items()
            if name not in ("_abc_impl", "__annotate_func__")
            and (not name.startswith("__") or isinstance(item, types.FunctionType))
        }
        return [value.__bases__, own]
    used = {name: value.__globals__[name] for name in names_in(value.__code__) if name in value.__globals__}
    return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, used, vars(value)]


class Fingerprint(cloudpickle.Pickler):
    """A digest of an object as a worker would get it: code, closures, the globals that it uses, and attributes.

    It leaves out what differs between equal objects in two processes: addresses, line numbers and the order of sets.
    """

    def __init__(self, value: object) -> None:
        file = io.BytesIO()
        super().__init__(file)
        #: Every string in the object. One may be the name of a registered rule that it calls.
        self.strings: set[str] = set()
        #: Whether any of its code is neither ours nor Gymnasium's.
        self.has_users_code = False
        self.dump(value)
        self.digest = digest(file.getvalue())

    def persistent_id(self, value: Any) -> object:
        if type(value) is str:
            self.strings.add(value)
            return bytearray(value.encode(errors="surrogatepass"))
        if type(value) in (set, frozenset):
            items = [Fingerprint(item) for item in value]
            self.has_users_code |= any(item.has_users_code for item in items)
            return sorted(item.digest for item in items)
        if isinstance(value, types.CodeType):
            signature = [value.co_argcount, value.co_kwonlyargcount, value.co_flags, *value.co_varnames]
            return [value.co_code, value.co_exceptiontable, signature, [*value.co_names], [*value.co_consts]]
        if isinstance(value, th.Tensor):
            return [str(value.dtype), value.tolist()]
        if type(value).__module__.startswith("numba.") and hasattr(value, "py_func"):
            return [value.py_func]
        return None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not isinstance(value, types.FunctionType | type):
            return reduced
        self.has_users_code |= (value.__module__ or "").partition(".")[0] not in _KNOWN
        sent_by_name = reduced is NotImplemented or value.__module__ == "builtins"
        return reduced if sent_by_name else (object, (), _definition(value))


def _module_file(name: str) -> str | None:
    """Where a new process would import the module from. Nothing is imported."""
    top, *parts = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # it was made at run time
        return None
    for part in parts:
        finders = filter(None, map(pkgutil.get_importer, (spec and spec.submodule_search_locations) or []))
        spec = next(filter(None, (finder.find_spec(part) for finder in finders)), None)
    return spec.origin if spec and spec.has_location else None


class Inputs:
    """The modules (``module:NAME``) and files (``file:PATH``) that runs have read, as they are on this machine."""

    def __init__(self) -> None:
        self._path = functools.cache(_module_file)
        self._digests: dict[tuple[str, int, int], str] = {}

    def digest(self, name: str, unchanged_since: float = float("inf")) -> str | None:
        kind, _, rest = name.partition(":")
        path = self._path(rest) if kind == "module" else rest
        if path is None or not os.path.isfile(path):
            return None
        status = os.stat(path)
        if unchanged_since < status.st_mtime <= time.time():
            return "edited during the run"
        version = (path, status.st_size, status.st_mtime_ns)
        if version not in self._digests:
            with open(path, "rb") as file:
                self._digests[version] = hashlib.file_digest(file, "sha256").hexdigest()[:20]
        return self._digests[version]

    def changes(self, read: Mapping[str, str | None]) -> dict[str, str | None]:
        """The present digest of each input that is no longer as a run read it."""
        return {name: now for name, then in read.items() if (now := self.digest(name)) != then}


class Reading:
    """Notes what this process imports and reads from now on. It cannot be switched off again."""

    def __init__(self) -> None:
        self.started = time.time()
        self._libraries = {name.partition(".")[0] for name in sys.modules} | sys.stdlib_module_names
        self._read: set[str] = set()
        self._written: set[str] = set()
        sys.addaudithook(self._note)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            writes = arguments[2] & (os.O_WRONLY | os.O_RDWR)
            (self._written if writes else self._read).add(os.path.abspath(os.fsdecode(arguments[0])))

    def modules(self) -> list[str]:
        return [f"module:{name}" for name in sorted(sys.modules) if name.partition(".")[0] not in self._libraries]

    def files(self) -> list[str]:
        """Data files: not code, not the system's or Python's, and not the run's own output."""
        system = [sys.prefix, sys.base_prefix, str(PACKAGE), "/proc", "/sys", "/dev", "/etc"]
        paths = [Path(path) for path in sorted(self._read - self._written)]
        return [
            f"file:{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}"
            for path in paths
            if path.is_file()
            and path.suffix not in (".py", ".pyc", ".nbi", ".nbc")
            and not any(path.is_relative_to(folder) for folder in system if not Path.cwd().is_relative_to(folder))
        ]

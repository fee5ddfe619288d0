"""Unpickling that leaves this process's own classes alone, and refuses bytecode that would crash this Python."""

import dis
import io
import pickle
import sys
import types
from typing import Any

from cloudpickle import cloudpickle

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
#: What may come before RESUME, with which all code starts.
_PROLOGUE = {"MAKE_CELL", "COPY_FREE_VARS", "RETURN_GENERATOR", "POP_TOP", "EXTENDED_ARG"}


class ForeignCodeError(Exception):
    """The pickle holds a function or class that another version of Python compiled."""


class _Unpickler(pickle.Unpickler):
    """cloudpickle stores a script's class by value, and knows it again in the process that stored it.

    It would then replace the class's attributes with the stored ones, whose methods see only copies of the globals.
    """

    def __init__(self, pickled: bytes, python: str) -> None:
        super().__init__(io.BytesIO(pickled))
        self._python = python
        self._existing = set(cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.values())

    def _fill_if_new(self, cls: type, state: object) -> type:
        return cls if cls in self._existing else cloudpickle._class_setstate(cls, state)

    def _code(self, *fields: Any) -> types.CodeType:
        """Files of format 1 do not name their Python. Up to 3.13, its instructions have other numbers."""
        names = (dis.opname[number] for number in fields[6][::2])
        if self._python != PYTHON or next((name for name in names if name not in _PROLOGUE), None) != "RESUME":
            raise ForeignCodeError
        return types.CodeType(*fields)

    def _builtin_type(self, name: str) -> Any:
        return self._code if name == "CodeType" else cloudpickle._builtin_type(name)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is cloudpickle._builtin_type:
            return self._builtin_type
        return self._fill_if_new if found is cloudpickle._class_setstate else found


def loads(pickled: bytes, python: str) -> Any:
    """:param python: The version that wrote it."""
    return _Unpickler(pickled, python).load()

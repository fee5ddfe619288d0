"""Unpickling that leaves this process's own classes alone."""

import io
import pickle
from typing import Any

from cloudpickle import cloudpickle


class _Unpickler(pickle.Unpickler):
    """cloudpickle stores a script's class by value, and knows it again in the process that stored it.

    It would then replace the class's attributes with the stored ones, whose methods see only copies of the globals.
    """

    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self._existing = set(cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.values())

    def _fill_if_new(self, cls: type, state: object) -> type:
        return cls if cls in self._existing else cloudpickle._class_setstate(cls, state)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._fill_if_new if found is cloudpickle._class_setstate else found


def loads(pickled: bytes) -> Any:
    return _Unpickler(pickled).load()

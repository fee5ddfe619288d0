"""Settings as JSON. What is not built in is pickled, and unpickled only with the user's consent."""

import base64
import math
import os
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_frl import limits
from sb3_frl.storage import names, unpickling

_TAG = ":type:"

#: Objects that are stored as their constructor's arguments, and the attributes that hold those.
_OBJECTS: dict[type, dict[str, str]] = {
    spaces.Box: {"low": "low", "high": "high", "dtype": "dtype"},
    spaces.Discrete: {"n": "n", "start": "start", "dtype": "dtype"},
    spaces.MultiDiscrete: {"nvec": "nvec", "start": "start", "dtype": "dtype"},
    spaces.MultiBinary: {"n": "n"},
    LinearSchedule: {"start": "start", "end": "end", "end_fraction": "end_fraction"},
    NormalActionNoise: {"mean": "_mu", "sigma": "_sigma"},
    OrnsteinUhlenbeckActionNoise: {"mean": "_mu", "sigma": "_sigma", "theta": "_theta", "dt": "_dt"},
}
_BY_NAME = {cls.__name__: cls for cls in _OBJECTS}


class NotBuiltInError(Exception):
    pass


def encode(value: Any) -> Any:
    """Plain JSON values for built-in things. Raises `NotBuiltInError` for anything else."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike | np.dtype):
        return str(value)
    if isinstance(value, list):
        return [encode(item) for item in value]
    if type(value) is tuple:
        return {_TAG: "tuple", "items": encode(list(value))}
    if isinstance(value, dict) and all(isinstance(key, str) and key != _TAG for key in value):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, dict) and all(isinstance(key, int | np.integer | str) for key in value):
        return {_TAG: "dict", "items": encode([list(pair) for pair in value.items()])}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        flat = value.ravel()
        items = flat[:1] if len(flat) and (flat == flat[0]).all() else flat
        return {_TAG: "array", "dtype": str(value.dtype), "shape": list(value.shape), "items": items.tolist()}
    if isinstance(value, type) and (known := names.name_of(value)):
        return {_TAG: "class", "name": known}
    if type(value) is spaces.Dict:
        return {_TAG: "Dict", "items": [[key, encode(space)] for key, space in value.spaces.items()]}
    if type(value) in (FloatSchedule, ConstantSchedule):
        return encode(value.value_schedule if isinstance(value, FloatSchedule) else value.val)
    if (type(value).__module__, type(value).__name__) == ("rl_zoo3.utils", "SimpleLinearSchedule"):
        return encode(LinearSchedule(value(1.0), 0.0, 1.0))
    if type(value) in _OBJECTS:
        arguments = {name: encode(getattr(value, attribute)) for name, attribute in _OBJECTS[type(value)].items()}
        return {_TAG: type(value).__name__, **arguments}
    raise NotBuiltInError(value)


class _Decoder:
    """Counts the bytes that it makes: an array of equal values of any size takes a few characters in the file."""

    def __init__(self) -> None:
        self._bytes = 0

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        kind, fields = value.get(_TAG), {key: self.decode(item) for key, item in value.items() if key != _TAG}
        if kind is None:
            return fields
        if kind == "tuple":
            return tuple(fields["items"])
        if kind == "dict":
            return dict(fields["items"])
        if kind == "array":
            return self._array(**fields)
        if kind == "class":
            return names.class_of(fields["name"])
        if kind == "Dict":
            return spaces.Dict([tuple(pair) for pair in fields["items"]])
        cls = _BY_NAME[kind]
        built = cls(**{name: fields[name] for name in _OBJECTS[cls]})
        if isinstance(built, spaces.Space):
            limits.SPACE_VALUES.check(spaces.flatdim(built))
        return built

    def _array(self, dtype: str, shape: list[int], items: list[float]) -> np.ndarray:
        if np.dtype(dtype).kind not in "biuf" or not all(type(size) is int and size >= 0 for size in shape):
            raise TypeError(f"an array of {dtype} with the shape {shape}")
        self._bytes += math.prod(shape) * np.dtype(dtype).itemsize
        limits.ARRAY_BYTES.check(self._bytes)
        values = np.array(items, dtype)
        return np.full(shape, values[0]) if len(values) == 1 else values.reshape(shape)


def decode(value: Any) -> Any:
    return _Decoder().decode(value)


def encode_entries(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Encode each entry, pickling those that are not built in. One that cannot be pickled is only marked."""
    encoded = {}
    for name, value in entries.items():
        try:
            encoded[name] = encode(value)
        except NotBuiltInError:
            try:
                content = base64.b64encode(cloudpickle.dumps(value)).decode()
                encoded[name] = {_TAG: "pickle", "base64": content, "python": unpickling.PYTHON}
            except Exception:
                encoded[name] = {_TAG: "pickle", "base64": None}
    return encoded


def pickled(encoded: Mapping[str, Any]) -> set[str]:
    """The names of the entries that are not built in."""
    return {name for name, value in encoded.items() if isinstance(value, dict) and value.get(_TAG) == "pickle"}


def decode_entries(encoded: Mapping[str, Any], replacements: Mapping[str, Any], allow_pickle: bool) -> dict[str, Any]:
    """Decode the entries, taking from `replacements` those that it has."""
    entries, decoder = {}, _Decoder()
    for name, value in encoded.items():
        if name in replacements:
            entries[name] = replacements[name]
        elif not isinstance(value, dict) or value.get(_TAG) != "pickle":
            try:
                entries[name] = decoder.decode(value)
            except (KeyError, TypeError, AssertionError, OverflowError, RecursionError) as error:
                raise ValueError(f"The saved {name!r} is damaged or from a newer sb3-frl ({error!r})") from None
        elif value["base64"] is None:
            raise ValueError(f"The file's {name!r} could not be saved: pass custom_objects={{{name!r}: ...}}")
        elif not allow_pickle:
            raise ValueError(
                f"The file's {name!r} is a pickled custom object, and unpickling runs code from the file: "
                f"pass custom_objects={{{name!r}: ...}}, or allow_pickle=True if you trust the file"
            )
        else:
            try:
                entries[name] = unpickling.loads(
                    base64.b64decode(value["base64"]), value.get("python", unpickling.PYTHON)
                )
            except unpickling.ForeignCodeError:
                raise ValueError(
                    f"The file's {name!r} holds code of another version of Python, which this one cannot run: "
                    f"pass custom_objects={{{name!r}: ...}}"
                ) from None
    return entries

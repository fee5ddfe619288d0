"""Copying an env that the user built, and telling whether it has changed since."""

import contextlib
import functools
import io
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import Monitor

from sb3_frl.errors import NotCopyableError
from sb3_frl.sources.inspection import BOOKKEEPING, differences, is_plain_monitor, layers
from sb3_frl.sources.monitors import Tally

#: Attributes that are the next layer, describe the env without acting on it, or are set anew by a seeded reset.
_IGNORED = {"env", "spec", "_cached_spec", "_saved_kwargs", "_np_random_seed", "_metadata"}
_IGNORED |= {f"{prefix}{kind}_space" for prefix in ("", "_") for kind in ("observation", "action")}

Attributes = dict[tuple[int, str], object]


class _Copier(cloudpickle.Pickler):
    """Puts classes and functions in `shared`. Loading a script's class by value would overwrite the class itself."""

    def __init__(self, file: io.BytesIO, shared: list[object]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_id(self, value: Any) -> int | None:
        # A function with a closure or defaults may hold a part of the env.
        stateless = isinstance(value, types.FunctionType) and not (
            value.__closure__ or value.__defaults__ or value.__kwdefaults__
        )
        if not (stateless or (isinstance(value, type) and value.__module__ != "builtins")):
            return None
        self._shared.append(value)
        return len(self._shared) - 1

    def reducer_override(self, value: Any) -> Any:
        return (Tally, (value.env,)) if type(value) is Monitor else super().reducer_override(value)


class _Describer(cloudpickle.Pickler):
    """Leaves out generators, and references back to the env's own layers."""

    def __init__(self, file: io.BytesIO, own: Sequence[gym.Env]) -> None:
        super().__init__(file)
        self._own = set(map(id, own))

    def reducer_override(self, value: Any) -> Any:
        left_out = isinstance(value, np.random.Generator) or id(value) in self._own
        return (tuple, ()) if left_out else super().reducer_override(value)


def _pickled(value: object, pickler: Callable[[io.BytesIO], cloudpickle.Pickler]) -> bytes:
    file = io.BytesIO()
    pickler(file).dump(value)
    return file.getvalue()


class _Loader(pickle.Unpickler):
    def __init__(self, pickled: bytes, shared: Sequence[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._shared = shared

    def persistent_load(self, index: int) -> object:
        return self._shared[index]


def _unpickled(pickled: bytes, shared: Sequence[object]) -> Any:
    return _Loader(pickled, shared).load()


def attributes(env: gym.Env) -> Attributes:
    """The pickled bytes of every attribute that has any, by its layer's depth from the inside and its name."""
    found: Attributes = {}
    describer = functools.partial(_Describer, own=layers(env))
    counted = [layer for layer in reversed(layers(env)) if type(layer) not in (*BOOKKEEPING, Monitor, Tally)]
    for depth, layer in enumerate(counted):
        found[depth, "__class__"] = type(layer)
        for name, value in vars(layer).items():
            if name in _IGNORED or value is None or isinstance(value, np.random.Generator):
                continue
            if isinstance(value, int | float | str):
                found[depth, name] = repr(value)
            else:
                with contextlib.suppress(Exception):
                    found[depth, name] = _pickled(value, describer)
    return found


def changed(before: Attributes, after: Attributes) -> set[tuple[int, str]]:
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def snapshot(env: gym.Env) -> Callable[[], gym.Env]:
    """A picklable function that makes copies of `env` as it is now."""
    for layer in layers(env):
        if isinstance(layer, Monitor) and not is_plain_monitor(layer):
            raise NotCopyableError("its Monitor records more than returns and lengths")
        if isinstance(layer, gym.wrappers.RecordVideo | gym.wrappers.RecordEpisodeStatistics):
            raise NotCopyableError(f"{type(layer).__name__} has to see its episodes")
    if env.render_mode == "human":
        raise NotCopyableError("it renders to the screen")
    try:
        shared: list[object] = []
        make = functools.partial(_unpickled, _pickled(env, functools.partial(_Copier, shared=shared)), shared)
        cloudpickle.dumps(shared)  # as a worker will need them
        clone = make()
    except Exception as error:
        raise NotCopyableError(f"pickling it fails ({type(error).__name__}: {error})") from None
    # Box2D and MuJoCo envs come out of a pickle as they were constructed.
    if isinstance(env.unwrapped, EzPickle) and (lost := differences(env.unwrapped, clone.unwrapped)):
        raise NotCopyableError(f"a copy would lose its changed {', '.join(lost)}")
    return make


def without_bookkeeping(env: gym.Env) -> gym.Env:
    """Take out of a private copy the layers that only check or keep a history."""
    for layer in reversed(layers(env)[:-1]):
        if type(layer.env) in BOOKKEEPING:
            layer.env = layer.env.env
        elif is_plain_monitor(layer.env):
            layer.env = Tally(layer.env.env)
    return Tally(env.env) if isinstance(env, Monitor) and is_plain_monitor(env) else env

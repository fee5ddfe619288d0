"""The base class of users' compiled envs, and its Gymnasium side."""

import copy
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from sb3_frl import registry

#: The methods that a subclass writes.
HOOKS = ("on_reset", "on_step", "observe")
_WIDEST = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}


def as_numbers(value: object) -> np.ndarray | None:
    """A number or a nested sequence of numbers as a bool, int64 or float64 array. None for anything else."""
    if not isinstance(value, numbers.Real | np.bool_ | np.ndarray | list | tuple):
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array.astype(_WIDEST[array.dtype.kind], order="C") if array.dtype.kind in _WIDEST else None


class CompiledEnv(gym.Env):
    """A Gymnasium env in plain scalar Python, which FedPG compiles into its training loop.

    A subclass gives the two spaces (Box or Discrete), `state_variables`, and `on_reset`, `on_step` and `observe`.
    Every other number or array that they read from ``self`` is a constant, which may differ between sites.
    Random draws come from ``self.np_random``.

    :param constants: Values for this instance in place of the class's.
    """

    #: The attributes that change in an episode, each ``float``, ``int``, ``bool``, or for an array ``(float, shape)``.
    #: They are zero when `on_reset` starts.
    state_variables: ClassVar[Mapping[str, DTypeLike]] = {}
    #: Steps after which an episode is truncated.
    max_episode_steps: int | None = None

    def __init__(self, render_mode: str | None = None, **constants: Any) -> None:
        self.render_mode, kind = render_mode, type(self)
        for name in {"observation_space", "action_space"} & set(dir(kind)):
            setattr(self, name, copy.deepcopy(getattr(self, name)))  # a space has a random state
        defaults = {name: as_numbers(getattr(kind, name, None)) for name in dir(kind) if not name.startswith("_")}
        known = {name: default for name, default in defaults.items() if default is not None}
        self.max_episode_steps = constants.pop("max_episode_steps", self.max_episode_steps)
        registry.check_keys(f"constant of {kind.__name__}", constants, known)
        for name, default in known.items():
            if name in constants or name not in vars(self):
                setattr(self, name, _like(default, constants.get(name, default), f"{kind.__name__}'s {name}"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Arrays come out of a pickle writable."""
        vars(self).update(state)
        for name, value in state.items():
            if isinstance(value, np.ndarray) and hasattr(type(self), name) and name not in self.state_variables:
                value.flags.writeable = False

    def on_reset(self) -> None:
        """Set the state for a new episode."""
        raise NotImplementedError

    def on_step(self, action: Any) -> tuple[float, bool]:
        """Change the state, and return the reward and whether the episode has terminated.

        :param action: An int for a Discrete space, and for a Box a float64 array within its bounds.
        """
        raise NotImplementedError

    def observe(self) -> int | Sequence[float] | np.ndarray:
        """An int for a Discrete space, and for a Box a tuple or an array with all its values."""
        raise NotImplementedError

    @property
    def _max_episode_steps(self) -> int:
        """Under the name that ``TimeLimit`` has for it."""
        if self.max_episode_steps is None:
            raise AttributeError("_max_episode_steps")
        return math.ceil(self.max_episode_steps)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        for name, kind in checked_state(self).items():
            setattr(self, name, np.zeros(kind.shape, kind.base) if kind.shape else kind.type().item())
        self._elapsed_steps = 0
        self.on_reset()
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        space = self.action_space
        if "_elapsed_steps" not in vars(self):
            raise gym.error.ResetNeeded("Call reset() before step()")
        if isinstance(space, spaces.Box):
            action = np.minimum(np.maximum(np.asarray(action, np.float64).reshape(space.shape), space.low), space.high)
        else:
            action = _member(space, np.asarray(action).item(), "The action")
        reward, terminated = self.on_step(action)
        self._elapsed_steps += 1
        truncated = self.max_episode_steps is not None and self._elapsed_steps >= self.max_episode_steps
        return self._observation(), float(reward), bool(terminated), truncated, {}

    def _observation(self) -> int | np.ndarray:
        space, seen = self.observation_space, self.observe()
        if not isinstance(space, spaces.Box):
            return _member(space, seen, "The observation")
        values = np.array(seen, space.dtype)
        if values.size != space.low.size:
            raise ValueError(f"observe() returned {values.size} values, but the observation space has {space.low.size}")
        return values.reshape(space.shape)


def _member(space: Any, value: Any, what: str) -> int:
    if not (space.start <= value < space.start + space.n and value == int(value)):
        raise ValueError(f"{what} {value!r} is not in {space}")
    return int(value)


def _like(default: np.ndarray, value: object, name: str) -> Any:
    """A site's value in the type of the default, so that all sites run the same machine code."""
    array = as_numbers(value)
    if array is None or array.ndim != default.ndim:
        wanted = f"a {default.ndim}-dimensional array or list of numbers" if default.ndim else "a number"
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
    with np.errstate(invalid="ignore"):
        converted = array.astype(default.dtype)
    if not np.array_equal(converted, array, equal_nan=True):
        kind = type(default.dtype.type().item()).__name__
        raise ValueError(f"{name} has a default of type {kind}, which cannot hold {value!r}: write it as a float")
    converted.flags.writeable = False
    return converted if default.ndim else converted.item()


def checked_state(env: CompiledEnv) -> dict[str, np.dtype]:
    """The type and shape of each state variable, after checking what the class declares."""
    name = type(env).__name__
    for hook in HOOKS:
        if getattr(type(env), hook) is getattr(CompiledEnv, hook):
            raise TypeError(f"{name} must define {hook}(): a CompiledEnv has on_reset, on_step and observe")
    for role in ("observation_space", "action_space"):
        space = getattr(env, role, None)
        if not (isinstance(space, spaces.Discrete) or (isinstance(space, spaces.Box) and space.low.dtype.kind == "f")):
            raise TypeError(f"{name}.{role} must be a Discrete space or a Box of floats, not {space}")
    if env.max_episode_steps is not None and not env.max_episode_steps >= 1:
        raise ValueError(f"{name}.max_episode_steps must be None or at least 1, not {env.max_episode_steps}")
    try:
        kinds = {key: np.dtype(kind) for key, kind in env.state_variables.items()}
        return {key: np.dtype((_WIDEST[kind.base.kind], kind.shape)) for key, kind in kinds.items()}
    except AttributeError, KeyError, TypeError, ValueError:
        example = '{"level": float, "hour": int, "rooms": (float, 4)}'
        raise TypeError(f"{name}.state_variables must look like {example}, not {env.state_variables!r}") from None

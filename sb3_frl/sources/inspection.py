"""Looking inside a Gymnasium environment: its layers, its time limit and its settings."""

import pickle
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker
from stable_baselines3.common.monitor import Monitor

from sb3_frl import wrappers
from sb3_frl.envs.compiled_env import CompiledEnv
from sb3_frl.envs.snapshot import Snapshot
from sb3_frl.sources.monitors import Tally

#: Wrappers that ``gym.make`` adds and that change nothing.
BOOKKEEPING = (PassiveEnvChecker, OrderEnforcing)

# Known by name, because importing RL Zoo puts its own subclass in the place of Gymnasium's.
_TIME_LIMITS = {("gymnasium.wrappers.common", "TimeLimit"), ("rl_zoo3.gym_patches", "PatchedTimeLimit")}
#: Modules whose envs we have read. BipedalWalker, for one, keeps its Box2D world from one episode to the next.
_MEMORYLESS = tuple(
    f"gymnasium.envs.{name}" for name in ("classic_control.", "toy_text.", "mujoco.", "box2d.lunar_lander")
)
_NOT_SETTINGS = {"_np_random_seed", "_ezpickle_args", "_elapsed_steps", "_has_reset", "render_mode", "isopen"}


def layers(env: gym.Env) -> list[Any]:
    """The wrappers from the outside in, then the unwrapped env."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def is_time_limit(layer: gym.Env) -> bool:
    return (type(layer).__module__, type(layer).__name__) in _TIME_LIMITS


def is_plain_monitor(layer: gym.Env) -> bool:
    """Whether the layer is a ``Monitor`` that can be told of episodes played elsewhere."""
    return type(layer) is Monitor and not layer.info_keywords and not layer.reset_keywords


def is_memoryless(env: gym.Env) -> bool:
    """Whether we know that nothing in the env outlives a seeded reset, so that agents can share copies of it."""
    *outer, base = layers(env)
    known = type(base).__module__.startswith(_MEMORYLESS)
    return (known or (isinstance(base, CompiledEnv) and Snapshot(type(base)).keeps_nothing(base))) and all(
        type(layer) in (*BOOKKEEPING, Monitor, Tally)
        or is_time_limit(layer)
        or type(layer).__module__ == wrappers.__name__
        for layer in outer
    )


def time_limit(env: gym.Env) -> int | None:
    """The tightest limit: an outer ``TimeLimit`` does not lift an inner one."""
    return min(
        (layer._max_episode_steps for layer in layers(env) if hasattr(layer, "_max_episode_steps")), default=None
    )


def _comparable(value: Any) -> Any:
    """A copy of a plain value that ``==`` can compare, or None."""
    if isinstance(value, bool | int | float | str | np.generic):
        return repr(value) if value != value else value
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if type(value).__name__ == "MjModel":
        return pickle.dumps(value)
    if isinstance(value, tuple | list | dict) and 0 < len(value) <= 1000:
        items = [_comparable(item) for item in (value.values() if isinstance(value, dict) else value)]
        return None if None in items else items
    return None


def settings(layer: gym.Env) -> dict[str, Any]:
    """A layer's plain attributes: numbers, text, arrays, containers of those, and MuJoCo's model."""
    values = {name: _comparable(value) for name, value in vars(layer).items() if name not in _NOT_SETTINGS}
    return {name: value for name, value in values.items() if value is not None and not name.startswith("checked_")}


def differences(env: gym.Env, fresh: gym.Env) -> list[str]:
    """What was changed in an unwrapped env since it was like `fresh`, leaving out the state of its episode."""
    own, original = settings(env), settings(fresh)
    names = [name for name, value in original.items() if own.get(name) != value and name != "_ezpickle_kwargs"]
    if not type(env).__module__.startswith("gymnasium."):  # we cannot tell a stranger's episode state from a setting
        names += [name for name in own if name not in original]
    return names + [
        name for name in vars(env) if hasattr(type(env), name) and name not in vars(fresh) and _shadows(name)
    ]


def _shadows(name: str) -> bool:
    """Whether an instance attribute that hides one of the class, such as a method or a constant, can matter."""
    return name not in ("spec", "_np_random", "_np_random_seed", "metadata", "render_mode")

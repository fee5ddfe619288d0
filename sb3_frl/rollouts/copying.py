"""Copying an environment that the user built, where that can be done faithfully."""

import contextlib
import copy
import functools
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any, SupportsFloat

import cloudpickle
import gymnasium as gym
from gymnasium.utils import EzPickle
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.monitor import Monitor

from sb3_frl import wrappers
from sb3_frl.rollouts.inspection import BOOKKEEPING, all_settings, differences, is_plain_monitor, is_time_limit, layers

_PROBE_STEPS = 20


class Tally(gym.Wrapper):
    """Takes a ``Monitor``'s place in a copy: it reports the same episodes, but keeps no file and no history."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._return, self._length = 0.0, 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        self._return += float(result[1])
        self._length += 1
        if result[2] or result[3]:
            self.ended({"r": self._return, "l": self._length}, result[4])
        return result

    def ended(self, episode: dict[str, Any], info: dict[str, Any]) -> None:
        info["episode"] = episode


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (Tally, (value.env,)) if type(value) is Monitor else super().reducer_override(value)


def is_memoryless(env: gym.Env) -> bool:
    """Whether we know that nothing in the env outlives a seeded reset, so that agents can share copies of it."""
    *outer, base = layers(env)
    return type(base).__module__.startswith("gymnasium.envs.") and all(
        type(layer) in (*BOOKKEEPING, Monitor, Tally)
        or is_time_limit(layer)
        or type(layer).__module__ == wrappers.__name__
        for layer in outer
    )


def _probe(env: gym.Env, seed: int) -> Iterator[Any]:
    """The observations and rewards of the first steps of a seeded episode."""
    space = copy.deepcopy(env.action_space)
    space.seed(seed)
    yield copy.deepcopy(env.reset(seed=seed)[0])
    for _ in range(_PROBE_STEPS):
        observation, reward, terminated, truncated, _ = env.step(space.sample())
        yield copy.deepcopy((observation, float(reward)))
        if terminated or truncated:
            return


def _repeats(env: gym.Env) -> bool:
    """Whether the same seed and actions give the same steps twice. Running statistics, for one, do not."""
    return data_equivalence(list(_probe(env, 0)), list(_probe(env, 0)), exact=True)


def changed_by_playing(spare: gym.Env) -> set[tuple[int, str]]:
    """Which of `all_settings` are only the state of an episode. This uses up the given env."""
    with contextlib.closing(spare):
        before = all_settings(spare)
        states = (all_settings(spare) for seed in (0, 1) for _ in _probe(spare, seed))
        return {name for now in states for name, value in before.items() if now.get(name) != value}


def copier(env: gym.Env) -> Callable[[], gym.Env] | str:
    """A picklable function that makes copies of `env` as it is now, or the reason why it has to be stepped itself."""
    for layer in layers(env):
        if isinstance(layer, Monitor) and not is_plain_monitor(layer):
            return "its Monitor records more than returns and lengths"
        if type(layer).__name__ in ("RecordVideo", "RecordEpisodeStatistics", "HumanRendering"):
            return f"{type(layer).__name__} has to see its episodes"
    if env.render_mode == "human":
        return "it renders to the screen"
    try:
        file = io.BytesIO()
        _Pickler(file).dump(env)
        make = functools.partial(pickle.loads, file.getvalue())
        clone = make()
        if isinstance(env.unwrapped, EzPickle) and (changed := differences(env.unwrapped, clone.unwrapped)):
            return f"a copy would lose its changed {', '.join(changed)}"
        if not is_memoryless(env) and not _repeats(clone):
            return "it carries state from one episode to the next"
    except Exception as error:
        return f"it cannot be copied ({type(error).__name__}: {error})"
    return make

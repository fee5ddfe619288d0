"""An env as names and numbers: the keys that RL Zoo keeps for itself. Configs and saved models hold these."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from pydantic import PositiveInt
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_frl import limits, wrappers
from sb3_frl.registry import build, check_keys, keywords, options, unknown
from sb3_frl.sources.ids import make, portable_spec
from sb3_frl.storage.arguments import checked

_GYMNASIUM = ["TimeLimit", "FlattenObservation", "FrameStackObservation", "TimeAwareObservation", "ClipAction"]
_GYMNASIUM += ["RescaleAction", "ClipReward", "GrayscaleObservation", "ResizeObservation", "StickyAction"]
#: The wrappers that a file may name. Importing any other would run code that the file chose.
_WRAPPERS = {f"sb3_frl.wrappers.{name}": getattr(wrappers, name) for name in wrappers.__all__}
_WRAPPERS |= {f"gymnasium.wrappers.{name}": getattr(gym.wrappers, name) for name in _GYMNASIUM}


#: A wrapper's class and its arguments.
Layer = tuple[type[gym.Wrapper], dict[str, Any]]


def _wrapper(entry: str | dict[str, Any]) -> Layer:
    if isinstance(entry, dict) and len(entry) != 1:
        raise ValueError(f"Bad env_wrapper {entry!r}: indent a wrapper's arguments further than its name")
    name, arguments = next(iter(entry.items())) if isinstance(entry, dict) else (entry, None)
    cls = next((cls for known, cls in _WRAPPERS.items() if name in (known, known.rpartition(".")[2])), None)
    if cls is None:
        raise unknown("env_wrapper (pass others as an env factory in Python)", name, _WRAPPERS)
    if not isinstance(arguments, dict | None):
        example = f"{name}: {{{next(iter(keywords(cls)), 'NAME')}: {arguments}}}"
        advice = f"name its arguments, as in {example}" if keywords(cls) or cls is wrappers.Physics else "it takes none"
        raise ValueError(f"Bad env_wrapper {name}: {arguments!r}: {advice}")
    if cls is not wrappers.Physics:
        check_keys(f"argument of {name}", arguments or {}, keywords(cls))
    return cls, checked(f"argument of {name}", arguments or {}, cls)


def _check_stack(space: gym.Space, frames: int, n_envs: int = 1) -> None:
    limits.STACKED_FRAMES.check(frames)
    limits.SPACE_VALUES.check(gym.spaces.flatdim(space) * frames * n_envs)


def _wrap(env: gym.Env, cls: type[gym.Wrapper], arguments: dict[str, Any]) -> gym.Env:
    try:
        if cls is gym.wrappers.FrameStackObservation:
            _check_stack(env.observation_space, int(arguments.get("stack_size", 1)))
        elif cls is gym.wrappers.ResizeObservation:
            arguments = {"shape": tuple(map(int, arguments.get("shape", ())))}
            limits.SPACE_VALUES.check(math.prod([*arguments["shape"], *(env.observation_space.shape or ())[2:]]))
        return cls(env, **arguments)
    except (TypeError, AssertionError, NotImplementedError, gym.error.Error) as error:
        reason = str(error) or f"it does not suit {env.observation_space} and {env.action_space}"
        raise ValueError(f"Bad env_wrapper {cls.__name__}: {arguments}: {reason}") from None


def _build(spec: EnvSpec, arguments: dict[str, Any], layers: list[Layer]) -> gym.Env:
    try:
        env = make(spec, **arguments)
    except (TypeError, AssertionError) as error:
        raise ValueError(f"Bad env_kwargs {arguments}: {str(error).partition(' was raised')[0]}") from None
    for layer in layers:
        env = _wrap(env, *layer)
    return env


Wrappers = str | dict[str, Any] | list[str | dict[str, Any] | None] | None


def _listed(entries: Wrappers) -> list[str | dict[str, Any] | None]:
    return entries if isinstance(entries, list) else [entries]


@options
class _Site:
    """An entry of `sites`: so many agents, with these arguments and wrappers on top of those that all have."""

    count: PositiveInt = 1
    env_kwargs: dict[str, Any] | None = None
    env_wrapper: Wrappers = None


@options
class EnvRecipe:
    env_id: str
    env_kwargs: dict[str, Any] | None = None
    env_wrapper: Wrappers = None
    normalize: bool | dict[str, Any] = False
    frame_stack: PositiveInt | None = None
    #: Envs in the VecEnv that `normalize` and `frame_stack` need. Otherwise agents get as many copies as they use.
    n_envs: PositiveInt = 1
    sites: list[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        limits.STACKED_FRAMES.check(self.frame_stack or 1)
        limits.ENVS.check(self.n_envs if self.normalize or self.frame_stack else 1)
        if self.sites is not None:
            if not self.sites or self.normalize or self.frame_stack:
                raise ValueError(
                    "sites must list at least one entry, and goes with neither normalize nor frame_stack: "
                    "use normalize_observations, and the env_wrapper FrameStackObservation"
                )
            limits.AGENTS.check(sum(count for count, _ in self.kinds()))

    def kinds(self) -> list[tuple[int, "EnvRecipe"]]:
        """Each entry of `sites`, as its number of agents and a recipe of its own."""
        kinds = []
        for site in (build(_Site, entry, "key of a site") for entry in self.sites or []):
            arguments = (self.env_kwargs or {}) | (site.env_kwargs or {})
            layers = [*_listed(self.env_wrapper), *_listed(site.env_wrapper)]
            kinds.append((site.count, dataclasses.replace(self, env_kwargs=arguments, env_wrapper=layers, sites=None)))
        return kinds

    def factory(self, for_testing: bool = False) -> Callable[[], gym.Env]:
        """Test envs leave out poisoning and reward noise."""
        layers = [_wrapper(entry) for entry in _listed(self.env_wrapper) if entry is not None]
        if for_testing:
            layers = [
                layer for layer in layers if not issubclass(layer[0], wrappers.RewardChange | wrappers.ActionPoison)
            ]
        return functools.partial(_build, portable_spec(self.env_id), self.env_kwargs or {}, layers)

    def make(self, gamma: float | None = None) -> str | Callable[[], gym.Env] | VecEnv | list[Callable[[], gym.Env]]:
        """What to pass as `env`."""
        if self.sites:
            return [factory for count, kind in self.kinds() for factory in [kind.factory()] * count]
        return self.make_one(gamma)

    def make_one(self, gamma: float | None = None, for_testing: bool = False) -> str | Callable[[], gym.Env] | VecEnv:
        """The env of a recipe without `sites`."""
        if not (self.normalize or self.frame_stack):
            return self.factory(for_testing) if self.env_kwargs or self.env_wrapper else self.env_id
        env: VecEnv = VecMonitor(DummyVecEnv([self.factory(for_testing)] * (1 if for_testing else self.n_envs)))
        _check_stack(env.observation_space, self.frame_stack or 1, env.num_envs)
        if self.normalize:
            arguments = self.normalize if isinstance(self.normalize, dict) else {}
            check_keys("normalize option", arguments, keywords(VecNormalize))
            arguments = checked("normalize option", arguments, VecNormalize)
            testing: dict[str, Any] = {"training": False, "norm_reward": False} if for_testing else {}
            arguments = {"gamma": gamma or 0.99, **arguments, **testing}
            env = VecNormalize(env, **arguments)
        return VecFrameStack(env, self.frame_stack) if self.frame_stack else env

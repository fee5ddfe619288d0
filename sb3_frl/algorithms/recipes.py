"""An env as names and numbers: the keys that RL Zoo keeps for itself. Configs and saved models hold these."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from pydantic import PositiveInt
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_frl import limits, wrappers
from sb3_frl.algorithms.named_wrappers import Layer, check_stack, layer, wrap
from sb3_frl.registry import build, check_keys, keywords, options
from sb3_frl.sources.ids import make, portable_spec
from sb3_frl.sources.vectorized import FactoryVecEnv
from sb3_frl.storage.arguments import checked


def _build(spec: EnvSpec, arguments: dict[str, Any], layers: list[Layer]) -> gym.Env:
    try:
        env = make(spec, **arguments)
    except (TypeError, AssertionError) as error:
        raise ValueError(f"Bad env_kwargs {arguments}: {str(error).partition(' was raised')[0]}") from None
    for cls, its_arguments in layers:
        env = wrap(env, cls, its_arguments)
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
        limit = (self.env_kwargs or {}).get("max_episode_steps")
        if limit is not None and (type(limit) is not int or (limit < 1 and limit != -1)):
            raise ValueError(f"Bad env_kwargs max_episode_steps={limit!r}: it must be a positive whole number")
        if self.sites is not None:
            if not self.sites:
                raise ValueError("sites must list at least one entry")
            limits.AGENTS.check(n_agents := sum(count for count, _ in self.kinds()))
            limits.ENVS.check(n_agents if self.normalize or self.frame_stack else 1)

    def kinds(self) -> list[tuple[int, EnvRecipe]]:
        """Each entry of `sites`, as its number of agents and a recipe of its own."""
        kinds = []
        for site in (build(_Site, entry, "key of a site") for entry in self.sites or []):
            arguments = (self.env_kwargs or {}) | (site.env_kwargs or {})
            layers = [*_listed(self.env_wrapper), *_listed(site.env_wrapper)]
            kinds.append((site.count, dataclasses.replace(self, env_kwargs=arguments, env_wrapper=layers, sites=None)))
        return kinds

    def factory(self, for_testing: bool = False) -> Callable[[], gym.Env]:
        """Test envs leave out poisoning and reward noise."""
        layers = [layer(entry) for entry in _listed(self.env_wrapper) if entry is not None]
        if for_testing:
            layers = [each for each in layers if not issubclass(each[0], wrappers.RewardChange | wrappers.ActionPoison)]
        return functools.partial(_build, portable_spec(self.env_id), self.env_kwargs or {}, layers)

    def make(self, gamma: float | None = None) -> str | Callable[[], gym.Env] | VecEnv | list[Callable[[], gym.Env]]:
        """What to pass as `env`."""
        if not self.sites:
            return self.make_one(gamma)
        factories = [factory for count, kind in self.kinds() for factory in [kind.factory()] * count]
        if self.normalize or self.frame_stack:
            return self._wrapped(FactoryVecEnv(factories, are_sites=True), gamma, for_testing=False)
        return factories

    def make_one(self, gamma: float | None = None, for_testing: bool = False) -> str | Callable[[], gym.Env] | VecEnv:
        """The env of a recipe without `sites`."""
        if not (self.normalize or self.frame_stack):
            return self.factory(for_testing) if self.env_kwargs or self.env_wrapper else self.env_id
        factories = [self.factory(for_testing)] * (1 if for_testing else self.n_envs)
        return self._wrapped(FactoryVecEnv(factories), gamma, for_testing)

    def _wrapped(self, env: VecEnv, gamma: float | None, for_testing: bool) -> VecEnv:
        env = env if env.env_is_wrapped(Monitor)[0] else VecMonitor(env)
        check_stack(env.observation_space, self.frame_stack or 1, env.num_envs)
        if self.normalize:
            arguments = self.normalize if isinstance(self.normalize, dict) else {}
            check_keys("normalize option", arguments, keywords(VecNormalize))
            arguments = checked("normalize option", arguments, VecNormalize)
            testing: dict[str, Any] = {"training": False, "norm_reward": False} if for_testing else {}
            arguments = {"gamma": gamma or 0.99, **arguments, **testing}
            env = VecNormalize(env, **arguments)
        return VecFrameStack(env, self.frame_stack) if self.frame_stack else env

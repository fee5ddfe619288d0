"""The VecEnv that ``get_env()`` gives: one env for each site, so that a change made through it reaches that site."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_frl.sources.base import SpacesOnly


class SiteEnvs(DummyVecEnv):
    """A site that is a VecEnv of its own cannot be stepped here, but attributes and methods reach all of its envs."""

    def __init__(self, sites: Sequence[gym.Env | VecEnv]) -> None:
        self._sites = list({id(site.unwrapped): site for site in sites}.values())
        super().__init__([lambda site=site: self._steppable(site) for site in self._sites])  # type: ignore[misc]

    @staticmethod
    def _steppable(site: gym.Env | VecEnv) -> gym.Env:
        if isinstance(site, VecEnv):
            return SpacesOnly(site.observation_space, site.action_space)
        return site if is_wrapped(site, Monitor) else Monitor(site)

    def _chosen(self, indices: VecEnvIndices) -> list[gym.Env | VecEnv]:
        return [
            self._sites[i] if isinstance(self._sites[i], VecEnv) else self.envs[i] for i in self._get_indices(indices)
        ]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [
            site.get_attr(attr_name, 0)[0] if isinstance(site, VecEnv) else site.get_wrapper_attr(attr_name)
            for site in self._chosen(indices)
        ]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set it on the layer that has it. SB3 would set it on the outermost, where nothing reads it."""
        self.env_method("set_wrapper_attr", attr_name, value, indices=indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return [
            site.env_method(method_name, *args, **kwargs)[0]
            if isinstance(site, VecEnv)
            else site.get_wrapper_attr(method_name)(*args, **kwargs)
            for site in self._chosen(indices)
        ]

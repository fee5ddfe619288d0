"""Pools: environments that play a set of episodes in lock step."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_frl.rollouts.copying import Tally
from sb3_frl.rollouts.episodes import EnvError
from sb3_frl.rollouts.inspection import BOOKKEEPING, layers
from sb3_frl.rollouts.sites import Site

Observations = np.ndarray | dict[str, np.ndarray]


def select(observations: Observations, index: Any) -> Observations:
    if isinstance(observations, dict):
        return {name: values[index] for name, values in observations.items()}
    return observations[index]


def join(parts: Sequence[Any], how: Any = np.concatenate) -> Observations:
    if isinstance(parts[0], dict):
        return {name: how([part[name] for part in parts]) for name in parts[0]}
    return how(parts)


class Stepped(NamedTuple):
    observations: Observations
    rewards: Any
    #: The positions, among the running episodes, of those that have ended.
    ended: list[int]
    #: For each of those, the return that a ``Monitor`` reported, or None.
    reported: list[float | None]


class Pool(Protocol):
    def reset(self, seeds: Sequence[int]) -> Observations: ...

    def step(self, running: np.ndarray, actions: np.ndarray) -> Stepped:
        """Step the episodes with these numbers."""


def _reported(info: dict[str, Any]) -> float | None:
    episode = info.get("episode")
    return episode.get("r") if isinstance(episode, dict) else None


class GymPool:
    def __init__(self, envs: Sequence[gym.Env], owners: Sequence[int]) -> None:
        self._envs, self._owners = envs, owners
        self._steps = [env.step for env in envs]

    def reset(self, seeds: Sequence[int]) -> Observations:
        observations = []
        try:
            for env, seed in zip(self._envs, seeds, strict=False):
                observations.append(env.reset(seed=seed)[0])
        except Exception as error:
            raise EnvError(self._owners[len(observations)]) from error
        return join(observations, np.array)

    def step(self, running: np.ndarray, actions: np.ndarray) -> Stepped:
        observations: list[Any] = []
        rewards: list[Any] = []
        ended, reported, steps = [], [], self._steps
        try:
            for episode, action in zip(running.tolist(), actions):  # noqa: B905
                observation, reward, terminated, truncated, info = steps[episode](action)
                if terminated or truncated:
                    ended.append(len(rewards))
                    reported.append(_reported(info))
                rewards.append(reward)
                observations.append(observation)
        except Exception as error:
            raise EnvError(self._owners[running[len(observations)]]) from error
        return Stepped(join(observations, np.array), rewards, ended, reported)


class VecPool:
    """A VecEnv can only step all of its envs.

    Those whose episode is over play on by `act`, the policy, so that monitors and running statistics see nothing
    that the policy would not do. Their steps are not used.
    """

    def __init__(self, venv: VecEnv, owner: int, act: Callable[[Observations], np.ndarray]) -> None:
        self._venv: Any = venv
        self._owner, self._act = owner, act

    def reset(self, seeds: Sequence[int]) -> Observations:
        try:
            self._venv.seed(seeds[0])
            self._observations = self._venv.reset()
        except Exception as error:
            raise EnvError(self._owner) from error
        return select(self._observations, np.arange(len(seeds)))

    def step(self, running: np.ndarray, actions: np.ndarray) -> Stepped:
        if len(running) < self._venv.num_envs:
            chosen, actions = actions, self._act(self._observations)
            actions[running] = chosen
        try:
            self._observations, rewards, dones, infos = self._venv.step(actions)
        except Exception as error:
            raise EnvError(self._owner) from error
        ended = np.flatnonzero(dones[running]).tolist()
        reported = [_reported(infos[running[position]]) for position in ended]
        return Stepped(select(self._observations, running), rewards[running], ended, reported)


class EnvpoolPool:
    """envpool takes seeds only at construction, so each set of episodes gets a new pool."""

    def __init__(self, env_id: str) -> None:
        self._env_id = env_id

    def reset(self, seeds: Sequence[int]) -> Observations:
        import envpool

        self._pool = envpool.make_gymnasium(self._env_id, num_envs=len(seeds), seed=list(seeds), num_threads=1)
        return self._pool.reset()[0]

    def step(self, running: np.ndarray, actions: np.ndarray) -> Stepped:
        observations, rewards, terminated, truncated, _ = self._pool.step(actions, running.astype(np.int32))
        ended = np.flatnonzero(terminated | truncated).tolist()
        return Stepped(observations, rewards, ended, [None] * len(ended))


def lean(env: gym.Env) -> gym.Env:
    """A copy without the layers that only check or keep a history."""
    for layer in reversed(layers(env)[:-1]):
        if type(layer.env) in BOOKKEEPING:
            layer.env = layer.env.env
        elif type(layer.env) is Monitor:
            layer.env = Tally(layer.env.env)
    return Tally(env.env) if type(env) is Monitor else env


class Stock:
    """The copies that one process keeps. Agents share those of a memoryless site, and own all others."""

    def __init__(self) -> None:
        self._shelves: dict[Any, list[gym.Env]] = {}

    def lend(self, sites: Sequence[Site], owners: Sequence[int]) -> list[gym.Env]:
        """A different env for each entry."""
        envs, used = [], dict.fromkeys(map(self._shelf, sites, owners), 0)
        for site, owner in zip(sites, owners, strict=True):
            assert site.build is not None
            name = self._shelf(site, owner)
            shelf = self._shelves.setdefault(name, [])
            if used[name] == len(shelf):
                try:
                    shelf.append(lean(site.build()))
                except Exception as error:
                    raise EnvError(owner) from error
            envs.append(shelf[used[name]])
            used[name] += 1
        return envs

    @staticmethod
    def _shelf(site: Site, owner: int) -> Any:
        return site if site.facts.memoryless else owner

    def discard(self, site: Site, owner: int) -> None:
        """Close the copies that this agent uses, so that it gets new ones."""
        self._close(self._shelf(site, owner))

    def close(self) -> None:
        for name in list(self._shelves):
            self._close(name)

    def _close(self, name: Any) -> None:
        for env in self._shelves.pop(name, []):
            with contextlib.suppress(Exception):  # it may be the env that just failed
                env.close()

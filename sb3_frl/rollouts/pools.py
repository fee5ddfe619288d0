"""Pools: environments that play a set of episodes in lock step."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_frl.policies import masks
from sb3_frl.policies.normalization import Observations
from sb3_frl.rollouts.episodes import EnvError

_NUMBERS = (float, int, np.floating)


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
    #: The last ``info`` of each of those.
    infos: list[dict[str, Any]]


class Pool(Protocol):
    def reset(self, seeds: Sequence[int]) -> Observations: ...

    def step(self, running: np.ndarray, actions: np.ndarray) -> Stepped:
        """Step the episodes with these numbers."""

    def action_masks(self, running: np.ndarray) -> np.ndarray | None:
        """Those of these episodes, if any of the envs has some."""


class GymMasks:
    """Asks Gymnasium envs for their action masks. An env that has no such method allows everything."""

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self._space = envs[0].action_space
        self._methods = [] if isinstance(self._space, gym.spaces.Box) else list(map(masks.mask_method, envs))
        self.exist = any(self._methods)
        self._everything = np.ones(masks.value_counts(self._space).sum() if self.exist else 0, bool)

    def of(self, indices: Iterable[int | None]) -> np.ndarray:
        """A row for each of these envs. One for None allows everything."""
        methods = [None if index is None else self._methods[index] for index in indices]
        rows = [self._everything if method is None else np.ravel(method()) for method in methods]
        return masks.checked(np.concatenate(rows), self._space, len(rows))


class VecMasks:
    """The same for a VecEnv."""

    def __init__(self, venv: VecEnv) -> None:
        self._venv, self.exist = venv, False
        with contextlib.suppress(NotImplementedError):
            self.exist = not isinstance(venv.action_space, gym.spaces.Box) and venv.has_attr("action_masks")

    def all(self) -> np.ndarray:
        return masks.checked(self._venv.env_method("action_masks"), self._venv.action_space, self._venv.num_envs)


def _fits(observations: Observations, space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Dict):
        return isinstance(observations, dict) and all(_fits(observations[key], part) for key, part in space.items())
    return (
        isinstance(observations, np.ndarray)
        and observations.shape[1:] == space.shape
        and observations.dtype.kind in "biuf"
    )


def stack(observations: Sequence[Any], space: gym.Space) -> Observations:
    """The observations as one batch. Raises ValueError unless each is numbers of the space's shape."""
    try:
        batch = join(observations, np.array)
        if _fits(batch, space):
            return batch
    except ValueError, TypeError, LookupError:
        pass
    shown = (
        f"of shape {observations[0].shape}" if isinstance(observations[0], np.ndarray) else f"{observations[0]!r:.80}"
    )
    raise ValueError(f"the observation {shown} does not fit {space}")


def as_reward(reward: Any) -> float:
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"the reward {reward!r:.80} is not one number: wrap the env in TransformReward")
    return float(array.item())


class GymPool:
    """An env that raises, or gives what does not fit its spaces, is its owner's fault."""

    def __init__(self, envs: Sequence[gym.Env], owners: Sequence[int]) -> None:
        self._envs, self._owners, self._space = envs, owners, envs[0].observation_space
        self._steps, self._masks = [env.step for env in envs], GymMasks(envs)

    def action_masks(self, running: np.ndarray) -> np.ndarray | None:
        if not self._masks.exist:
            return None
        try:
            return self._masks.of(running.tolist())
        except Exception as error:
            culprit = next((episode for episode in running.tolist() if self._fails(episode)), running[0])
            raise EnvError(self._owners[culprit]) from error

    def _fails(self, episode: int) -> bool:
        with contextlib.suppress(Exception):
            self._masks.of([episode])
            return False
        return True

    def _stacked(self, observations: list[Any], running: Iterable[int]) -> Observations:
        try:
            return stack(observations, self._space)
        except ValueError:
            for episode, observation in zip(running, observations, strict=False):
                try:
                    stack([observation], self._space)
                except ValueError as error:
                    raise EnvError(self._owners[episode]) from error
            raise

    def reset(self, seeds: Sequence[int]) -> Observations:
        observations = []
        try:
            for env, seed in zip(self._envs, seeds, strict=False):
                observations.append(env.reset(seed=seed)[0])
        except Exception as error:
            raise EnvError(self._owners[len(observations)]) from error
        return self._stacked(observations, range(len(seeds)))

    def step(self, running: np.ndarray, actions: np.ndarray) -> Stepped:
        observations: list[Any] = []
        rewards: list[Any] = []
        ended, infos, steps = [], [], self._steps
        try:
            for episode, action in zip(running.tolist(), actions):  # noqa: B905
                observation, reward, terminated, truncated, info = steps[episode](action)
                if terminated or truncated:
                    ended.append(len(rewards))
                    infos.append(info)
                rewards.append(reward if isinstance(reward, _NUMBERS) else as_reward(reward))
                observations.append(observation)
        except Exception as error:
            raise EnvError(self._owners[running[len(observations)]]) from error
        return Stepped(self._stacked(observations, running), rewards, ended, infos)


class VecPool:
    """A VecEnv can only step all of its envs.

    Those whose episode is over play on by `act`, the policy, so that monitors and running statistics see nothing
    that the policy would not do. Their steps are not used.
    """

    def __init__(
        self,
        venv: VecEnv,
        columns: np.ndarray,
        owner: int,
        seed: int,
        act: Callable[[Observations, np.ndarray | None], np.ndarray],
    ) -> None:
        """:param columns: The env that plays each episode."""
        self._venv: Any = venv
        self._columns, self._owner, self._seed, self._act = columns, owner, seed, act
        self._masks = VecMasks(venv)
        self._allowed: np.ndarray | None = None

    def action_masks(self, running: np.ndarray) -> np.ndarray | None:
        if not self._masks.exist:
            return None
        try:
            self._allowed = self._masks.all()
        except Exception as error:
            raise EnvError(self._owner) from error
        return self._allowed[self._columns[running]]

    def reset(self, seeds: Sequence[int]) -> Observations:
        try:
            self._venv.seed(self._seed)
            self._observations = self._venv.reset()
        except Exception as error:
            raise EnvError(self._owner) from error
        return select(self._observations, self._columns)

    def step(self, running: np.ndarray, actions: np.ndarray) -> Stepped:
        columns = self._columns[running]
        if len(columns) < self._venv.num_envs:
            chosen, actions = actions, self._act(self._observations, self._allowed)
            actions[columns] = chosen
        try:
            self._observations, rewards, dones, infos = self._venv.step(actions)
        except Exception as error:
            raise EnvError(self._owner) from error
        ended = np.flatnonzero(dones[columns]).tolist()
        last = [infos[columns[position]] for position in ended]
        return Stepped(select(self._observations, columns), rewards[columns], ended, last)


class EnvpoolPool:
    """envpool takes seeds only at construction, so each set of episodes gets a new pool."""

    def __init__(self, env_id: str) -> None:
        self._env_id = env_id

    def action_masks(self, running: np.ndarray) -> None:
        return None

    def reset(self, seeds: Sequence[int]) -> Observations:
        import envpool

        self._pool = envpool.make_gymnasium(self._env_id, num_envs=len(seeds), seed=list(seeds), num_threads=1)
        return self._pool.reset()[0]

    def step(self, running: np.ndarray, actions: np.ndarray) -> Stepped:
        observations, rewards, terminated, truncated, _ = self._pool.step(actions, running.astype(np.int32))
        ended = np.flatnonzero(terminated | truncated).tolist()
        return Stepped(observations, rewards, ended, [{}] * len(ended))

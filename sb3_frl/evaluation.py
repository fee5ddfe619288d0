"""The one loop that plays test episodes. It counts episodes and returns as SB3's ``evaluate_policy`` does."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped, unwrap_vec_normalize
from stable_baselines3.common.vec_env.util import obs_space_info

from sb3_frl import limits, rng
from sb3_frl.ensemble.certified import CertifyingPlayer
from sb3_frl.ensemble.policy import EnsembleVotingPolicy
from sb3_frl.policies import MlpPolicy
from sb3_frl.policies.isolation import one_thread
from sb3_frl.policies.masks import takes_masks
from sb3_frl.policies.spaces import first_value
from sb3_frl.policies.stock import is_stock
from sb3_frl.rollouts.pools import GymMasks, VecMasks, as_reward
from sb3_frl.sources.base import EnvSource
from sb3_frl.sources.inspection import is_memoryless, layers, time_limit
from sb3_frl.sources.monitors import Tally
from sb3_frl.sources.normalizers import FixedStatistics, observation_normalizer

TestEnv = gym.Env | VecEnv | Callable[[], gym.Env]
Observations = np.ndarray | dict[str, np.ndarray]
#: An env's number, its reward, whether it is done, and its info.
Step = tuple[int, float, bool, dict[str, Any]]

_AT_ONCE = 50


class _GymEnvs:
    """Gymnasium envs side by side. Episode k is seeded by k alone, whichever env plays it."""

    def __init__(self, envs: Sequence[gym.Env], seed: int) -> None:
        self._envs, self._seed, self._started = envs, seed, 0
        self.count, self.space = len(envs), envs[0].observation_space
        self.monitored = is_wrapped(envs[0], Monitor) or is_wrapped(envs[0], Tally)
        self.limited = time_limit(envs[0]) is not None
        self.masks = GymMasks(envs)
        keys, shapes, dtypes = obs_space_info(self.space)
        self._buffers: dict[Any, np.ndarray] = {key: np.zeros((len(envs), *shapes[key]), dtypes[key]) for key in keys}

    def _show(self, index: int, observation: Any) -> None:
        for key, buffer in self._buffers.items():
            buffer[index] = observation if key is None else observation[key]

    def observe(self) -> Observations:
        if None in self._buffers:
            return self._buffers[None].copy()
        return {key: buffer.copy() for key, buffer in self._buffers.items()}

    def action_masks(self, playing: Sequence[int]) -> np.ndarray:
        return self.masks.of(index if index in playing else None for index in range(self.count))

    def start(self, indices: Sequence[int]) -> None:
        for index in indices:
            self.go_on(index, new_episode=True)

    def go_on(self, index: int, new_episode: bool) -> None:
        seed = rng.seed(self._seed, "test", self._started) if new_episode else None
        self._started += new_episode
        self._show(index, self._envs[index].reset(seed=seed)[0])

    def step(self, indices: Sequence[int], actions: np.ndarray) -> Iterator[Step]:
        for index in indices:
            observation, reward, terminated, truncated, info = self._envs[index].step(actions[index])
            self._show(index, observation)
            yield index, reward if type(reward) is float else as_reward(reward), terminated or truncated, info


class _VecEnvs:
    """A VecEnv, which steps all of its envs and resets them itself. Its rewards are taken before ``VecNormalize``."""

    def __init__(self, venv: VecEnv, seed: int) -> None:
        self._venv, self._normalizer = venv, unwrap_vec_normalize(venv)
        self.count, self.space = venv.num_envs, venv.observation_space
        self.monitored = is_vecenv_wrapped(venv, VecMonitor) or venv.env_is_wrapped(Monitor)[0]
        self.limited = venv.has_attr("_max_episode_steps")
        self.masks = VecMasks(venv)
        venv.seed(rng.seed(seed, "test"))

    def action_masks(self, playing: Sequence[int]) -> np.ndarray:
        return self.masks.all()

    def observe(self) -> Observations:
        return self._observations

    def start(self, indices: Sequence[int]) -> None:
        self._observations: Any = self._venv.reset()

    def go_on(self, index: int, new_episode: bool) -> None:
        pass

    def step(self, indices: Sequence[int], actions: np.ndarray) -> Iterator[Step]:
        self._observations, rewards, dones, infos = self._venv.step(actions)
        if self._normalizer is not None and self._normalizer.norm_reward:
            rewards = self._normalizer.get_original_reward()
        return ((index, float(rewards[index]), dones[index], infos[index]) for index in indices)


@contextlib.contextmanager
def _opened(env: TestEnv, most_copies: int, independent: bool, seed: int) -> Iterator[_GymEnvs | _VecEnvs]:
    """What was given is played itself, with its statistics frozen. What a factory makes is closed afterwards."""
    with contextlib.ExitStack() as stack:
        if isinstance(env, VecEnv):
            if normalizer := unwrap_vec_normalize(env):
                stack.callback(setattr, normalizer, "training", normalizer.training)
                normalizer.training = False
            yield _VecEnvs(env, seed)
        elif isinstance(env, gym.Env):
            for layer in layers(env):
                if isinstance(layer, gym.wrappers.NormalizeObservation):
                    stack.callback(setattr, layer, "update_running_mean", layer.update_running_mean)
                    layer.update_running_mean = False
            yield _GymEnvs([env], seed)
        else:
            envs = [env()]
            if not isinstance(envs[0], gym.Env):
                raise ValueError(f"An env factory must return one Gymnasium env, not {type(envs[0]).__name__}")
            stack.callback(envs[0].close)
            # Any other env may share a simulator with its copies, or carry something from episode to episode.
            while len(envs) < most_copies and (independent or is_memoryless(envs[0])):
                if (copy := env()).unwrapped is envs[0].unwrapped:
                    break
                envs.append(stack.enter_context(copy))
            yield _GymEnvs(envs, seed)


def quickest(player: PolicyPredictor) -> PolicyPredictor:
    """A policy with a stock ``predict`` as an ensemble of one: an MLP runs in the kernels, and NaN does not raise."""
    policy = player.policy if isinstance(player, BaseAlgorithm) and is_stock(player, "predict") else player
    if isinstance(policy, EnsembleVotingPolicy):
        return policy
    if not isinstance(policy, BasePolicy) or not is_stock(policy, "predict"):
        return player
    # An ensemble would add a discrete space's start, which SB3's own policies leave out.
    shifted = first_value(policy.action_space) is not None and not isinstance(policy, MlpPolicy)
    return player if shifted else EnsembleVotingPolicy([policy])


def play(
    player: PolicyPredictor,
    env: TestEnv,
    n_episodes: int = 10,
    seed: int = 0,
    *,
    horizon: int | None = None,
    always_cut: bool = True,
    statistics: FixedStatistics | None = None,
    independent_copies: bool = False,
) -> np.ndarray:
    """The returns of seeded episodes with deterministic actions. Under a ``Monitor`` they are those that it reports.

    :param player: A model, a policy, or anything else with SB3's ``predict``.
    :param env: An env, a VecEnv, whose envs share the episodes evenly, or a factory.
    :param horizon: The most steps of an episode.
    :param always_cut: If False, `horizon` counts only in an env that has no time limit.
    :param statistics: Normalise the observations for the player, unless the env's own ``VecNormalize`` does.
    :param independent_copies: The factory's envs are known to share nothing and to carry nothing between episodes.
    """
    if n_episodes < 1:
        raise ValueError(f"n_episodes={n_episodes} must be at least 1")
    player = quickest(player)
    takes_any_batch = isinstance(player, EnsembleVotingPolicy | CertifyingPlayer)
    most_copies = min(n_episodes, _AT_ONCE) if takes_any_batch else 1
    statistics = None if observation_normalizer(env) else statistics
    with one_thread(), _opened(env, most_copies, independent_copies, seed) as envs:
        if statistics is not None:
            statistics.check(envs.space)
        return _episodes(player, envs, n_episodes, horizon if always_cut or not envs.limited else None, statistics)


def site_return(policy: BasePolicy, source: EnvSource, n_episodes: int, seed: int, horizon: int | None) -> float:
    """The mean return in a site's env, played in this process."""
    env = source.make if source.can_copy else source.env
    independent = source.behaviour.repeats and not source.behaviour.exclusive
    return float(play(policy, env, n_episodes, seed, horizon=horizon, independent_copies=independent).mean())


def _episodes(
    player: PolicyPredictor,
    envs: _GymEnvs | _VecEnvs,
    n_episodes: int,
    horizon: int | None,
    statistics: FixedStatistics | None,
) -> np.ndarray:
    # Shares that are fixed beforehand do not favour the envs with short episodes.
    left = [(n_episodes + index) // envs.count for index in range(envs.count)]
    totals, lengths, returns = [0.0] * envs.count, [0] * envs.count, []
    certifier = player if isinstance(player, CertifyingPlayer) else None
    endless = None if envs.limited or horizon else limits.ENDLESS_TEST_EPISODE
    state, masked = None, envs.masks.exist and takes_masks(player)
    while playing := [index for index, count in enumerate(left) if count]:
        envs.start(playing)
        starts = np.ones(envs.count, bool)
        while playing:
            observations = envs.observe() if statistics is None else statistics(envs.observe())
            masks = {"action_masks": envs.action_masks(playing)} if masked else {}
            actions, state = player.predict(
                observations, state=state, episode_start=starts, deterministic=True, **masks
            )
            starts = np.zeros(envs.count, bool)
            for index, reward, done, info in envs.step(playing.copy(), actions):
                totals[index] += reward
                lengths[index] += 1
                reported = info.get("episode") if done and envs.monitored else None
                # Under a Monitor, done without its report is only a lost life, as in Atari games.
                ended = bool(reported) if envs.monitored else bool(done)
                cut = not ended and lengths[index] == horizon
                if certifier is not None:
                    certifier.note(index, ended or cut)
                if ended or cut:
                    returns.append(float(reported["r"]) if reported else totals[index])
                    totals[index], lengths[index], left[index] = 0.0, 0, left[index] - 1
                elif lengths[index] == endless:
                    raise ValueError(f"A test episode has not ended after {endless:,} steps: wrap the env in TimeLimit")
                if cut or not left[index]:  # a VecEnv can only reset all of its envs, so one that was cut waits
                    playing.remove(index)
                elif done:
                    starts[index] = True
                    envs.go_on(index, ended)
    return np.array(returns)

"""A `Federated` site's experience: recorded for the reply, checked before it reaches a buffer, and poisoned."""

import copy
import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_frl import rng
from sb3_frl.attacks.poison import Poison
from sb3_frl.policies import normalization
from sb3_frl.rollouts.pools import as_reward, stack
from sb3_frl.sources.monitors import Tally
from sb3_frl.wrappers import zero_action


class SiteEnvError(Exception):
    """The env failed, and not the learner. The cause is chained."""


class Recorder(Tally):
    """Keeps one round's episodes and observations, and poisons observations and actions."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._parts = normalization.vector_parts(env.observation_space)
        self._actions = copy.deepcopy(env.action_space)
        self.begin_round(Poison(), 0)
        #: The last action that the env got.
        self.taken: Any = None

    def begin_round(self, poison: Poison, seed: int) -> None:
        self.episodes: list[tuple[float, int]] = []
        self.features: list[np.ndarray] = []
        self._poison, self._generator = poison, rng.generator(seed, "poison")
        self._actions.seed(seed)

    def _seen(self, observation: Any) -> Any:
        if self._poison.observations:
            observation = self._poison.observations(observation, self._generator)
        batch = stack([observation], self.observation_space)
        if self._parts:
            self.features.append(features := normalization.features(batch, self._parts))
            if not np.isfinite(features).all():
                raise ValueError(f"the observation {observation} is not finite")
        return observation

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        try:
            observation, info = super().reset(**kwargs)
            return self._seen(observation), info
        except Exception as error:
            raise SiteEnvError from error

    def step(self, action: Any) -> Any:
        change = self._poison.actions
        if callable(change):
            action = change(action, self._generator)
        elif change is not None:
            action = self._actions.sample() if change == "random" else zero_action(self.action_space)
        self.taken = action
        try:
            observation, reward, *rest = super().step(action)
            if not math.isfinite(reward := as_reward(reward)):
                raise ValueError(f"the reward {reward} is not finite")
            return self._seen(observation), reward, *rest
        except Exception as error:
            raise SiteEnvError from error

    def ended(self, episode: dict[str, Any], info: dict[str, Any]) -> None:
        self.episodes.append((info.get("episode", episode).get("r", episode["r"]), episode["l"]))


class Poisoning(BaseCallback):
    """Makes an SB3 learner store the poisoned actions as its own, and the poisoned rewards.

    It learns before an episode ends, so each step poisons anew the part of the episode that is in its buffer.
    """

    def __init__(self, poison: Poison, recorders: list[Recorder], seed: int) -> None:
        super().__init__()
        self._poison, self._recorders, self._generator = poison, recorders, rng.generator(seed, "shuffle")
        #: For each env's running episode: the places in the buffer, the true rewards, and the stored ones.
        self._episodes: list[tuple[list[int], list[float], list[float]]] = [([], [], []) for _ in recorders]

    def _on_rollout_start(self) -> None:
        if not isinstance(self.model, OffPolicyAlgorithm):
            self._episodes = [([], [], []) for _ in self._recorders]

    def _on_step(self) -> bool:
        if self._poison.actions is not None:
            self._store_actions(np.array([recorder.taken for recorder in self._recorders]))
        if self._poison.rewards is not None:
            self._store_rewards()
        return True

    def _store_actions(self, taken: np.ndarray) -> None:
        policy: Any = self.model.policy
        off_policy = isinstance(self.model, OffPolicyAlgorithm)
        scaled = isinstance(policy.action_space, gym.spaces.Box) and (off_policy or policy.squash_output)
        stored = self.locals["buffer_actions" if off_policy else "actions"]
        stored[...] = (policy.scale_action(taken) if scaled else taken).reshape(stored.shape)
        if not off_policy:
            with th.no_grad():
                law = policy.get_distribution(self.locals["obs_tensor"])
                self.locals["log_probs"].copy_(law.log_prob(th.as_tensor(stored, device=policy.device)))

    def _store_rewards(self) -> None:
        assert self._poison.rewards is not None
        off_policy, normalizer = isinstance(self.model, OffPolicyAlgorithm), self.model.get_vec_normalize_env()
        buffer = self.locals["replay_buffer" if off_policy else "rollout_buffer"]
        rewards = normalizer.old_reward if off_policy and normalizer else self.locals["rewards"]
        for env, (places, true, stored) in enumerate(self._episodes):
            true.append(rewards[env])
            poisoned = np.array(self._poison.rewards(np.array(true), self._generator))
            buffer.rewards[places, env] += poisoned[:-1] - stored  # a stored reward may include a bootstrapped value
            rewards[env], stored[:] = poisoned[-1], poisoned
            places.append(buffer.pos)
            if self.locals["dones"][env] or len(places) == buffer.buffer_size:
                self._episodes[env] = [], [], []

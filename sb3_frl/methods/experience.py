"""A `Federated` site's experience: recorded for the reply, checked before it reaches a buffer, and poisoned."""

import copy
import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_frl import rng
from sb3_frl.attacks.poison import Poison
from sb3_frl.federation.metrics import episode_values
from sb3_frl.policies import normalization
from sb3_frl.rollouts.pools import as_reward, stack
from sb3_frl.sources.inspection import layers
from sb3_frl.sources.monitors import Tally
from sb3_frl.wrappers import zero_action

#: The longest running episode whose actions are kept.
_MOST_ACTIONS = 100_000


class SiteEnvError(Exception):
    """The env failed, and not the learner. The cause is chained."""


class Recorder(Tally):
    """Keeps one round's episodes and observations, and poisons observations and actions.

    It also keeps how the running episode began, and its actions: simulators cannot be saved, but can play them again.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._parts = normalization.vector_parts(env.observation_space)
        self._actions = copy.deepcopy(env.action_space)
        self.begin_round(Poison(), 0)
        #: The last action that the env got.
        self.taken: Any = None
        self._is_monitored = any(isinstance(layer, Monitor | Tally) for layer in layers(env))
        self._seed: int | None = None
        self._generator_states: list[Mapping[str, Any]] | None = None
        self._played: list[np.ndarray] | None = None

    def begin_round(self, poison: Poison, seed: int) -> None:
        self.episodes: list[tuple[float, int]] = []
        #: For each of them, the numbers in its last ``info`` that are meant for the logs.
        self.values: list[dict[str, float]] = []
        self.features: list[np.ndarray] = []
        self._poison, self._generator = poison, rng.generator(seed, "poison")
        self._actions.seed(seed)

    def _seen(self, observation: Any) -> Any:
        self._observation = observation
        if self._poison.observations:
            observation = self._poison.observations(observation, self._generator)
        batch = stack([observation], self.observation_space)
        if self._parts:
            self.features.append(features := normalization.features(batch, self._parts))
            if not np.isfinite(features).all():
                raise ValueError(f"the observation {observation} is not finite")
        return observation

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._played, self._generator_states = [], None
        if kwargs.get("seed") is None:
            self._generator_states = [each.state for each in self._bit_generators()]
        else:
            self._seed = kwargs["seed"]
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
        if self._played is not None:
            self._played.append(np.array(action))
            self._played = self._played if len(self._played) <= _MOST_ACTIONS else None
        try:
            observation, reward, *rest = super().step(action)
            if not math.isfinite(reward := as_reward(reward)):
                raise ValueError(f"the reward {reward} is not finite")
            return self._seen(observation), reward, *rest
        except Exception as error:
            raise SiteEnvError from error

    def ended(self, episode: dict[str, Any], info: dict[str, Any], truncated: bool) -> None:
        """Under a ``Monitor``, an end without its report is only a lost life, as in Atari games."""
        if "episode" in info or not self._is_monitored or truncated:
            reported = episode | info.get("episode", {})
            self.episodes.append((reported["r"], reported["l"]))
            self.values.append(episode_values(info))

    def _bit_generators(self) -> list[np.random.BitGenerator]:
        values = [value for layer in layers(self.env) for value in vars(layer).values()]
        return [value.bit_generator for value in values if isinstance(value, np.random.Generator)]

    def _position(self) -> str:
        """Equal after two plays only if they ended alike."""
        batch = stack([self._observation], self.observation_space)
        arrays = batch.values() if isinstance(batch, dict) else [batch]
        return hashlib.sha256(b"".join(map(np.ndarray.tobytes, arrays)) + repr(self._return).encode()).hexdigest()

    def running_episode(self) -> dict[str, Any] | None:
        if self._played is None:
            return None
        states = json.dumps(self._generator_states, default=np.ndarray.tolist)
        actions = th.from_numpy(np.array(self._played))
        return {"seed": self._seed, "generators": states, "actions": actions, "position": self._position()}

    def replay(self, episode: Mapping[str, Any] | None) -> bool:
        """Bring a new env to where `running_episode` was called. Returns whether it got there."""
        if episode is None:
            return False
        self.reset(seed=episode["seed"])
        if (states := json.loads(episode["generators"])) is not None:
            if len(generators := self._bit_generators()) != len(states):
                return False
            for generator, state in zip(generators, states, strict=True):
                generator.state = state
            self.reset()
        ended = any(any(self.step(action)[2:4]) for action in episode["actions"].numpy())
        return not ended and self._position() == episode["position"]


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
                law = self._distribution()
                self.locals["log_probs"].copy_(law.log_prob(th.as_tensor(stored, device=policy.device)))

    def _distribution(self) -> Distribution:
        """The one that this step's action was drawn from. sb3-contrib's policies also take a memory, or masks."""
        learner: Any = self.model
        observations = self.locals["obs_tensor"]
        if "lstm_states" in self.locals:
            memory, starts = learner._last_lstm_states.pi, self.locals["episode_starts"]
            return learner.policy.get_distribution(observations, memory, starts)[0]
        masks = [self.locals["action_masks"]] if "action_masks" in self.locals else []
        return learner.policy.get_distribution(observations, *masks)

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

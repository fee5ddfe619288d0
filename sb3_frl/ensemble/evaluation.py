"""Evaluating an ensemble: its reward, its members', their agreement, and how much of its play is certified."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_frl.ensemble.policy import EnsembleVotingPolicy


class Witness:
    """Acts as the ensemble does, and keeps the certificate of the last states that it saw."""

    def __init__(self, ensemble: EnsembleVotingPolicy, max_radius: float | None = None) -> None:
        self.ensemble = ensemble
        self.most = max((len(ensemble.members) - 1) // 2, 1)
        space = ensemble.action_space
        self._max_radius = 0.0
        if isinstance(space, spaces.Box):
            self._max_radius = 0.1 * float(np.linalg.norm(space.high - space.low)) if max_radius is None else max_radius

    def predict(self, observation: Any, *_: Any, **__: Any) -> tuple[np.ndarray, None]:
        ballots, voting, _batched = self.ensemble.ballots(observation)
        certificates = [self.ensemble.judge(ballots, voting, n) for n in range(1, self.most + 1)]
        actions = certificates[0].actions
        chosen = actions - np.ravel(getattr(self.ensemble.action_space, "start", 0))
        agrees = voting & (np.square(ballots - chosen).sum(axis=2) <= self._max_radius**2)
        #: For each state: the share of members that agree, then whether it is certified against 1, 2, ... attackers.
        self.last = np.stack([agrees.mean(axis=0), *(c.radius <= self._max_radius for c in certificates)], axis=1)
        return actions.reshape(-1, *self.ensemble.action_space.shape or ()), None


def shares(episodes: list[np.ndarray]) -> dict[str, float]:
    """Agreement and certified shares, from each episode's rows of `Witness.last`."""
    states = np.concatenate(episodes).mean(axis=0)
    whole = np.mean([episode.min(axis=0) for episode in episodes], axis=0)
    result = {"agreement": float(states[0])}
    for n in range(1, len(states)):
        result |= {f"certified_states_{n}": float(states[n]), f"certified_episodes_{n}": float(whole[n])}
    return result


def evaluate_ensemble(
    ensemble: Any,
    env: str | gym.Env | VecEnv,
    n_eval_episodes: int = 10,
    *,
    max_radius: float | None = None,
    tensorboard_log: str | None = None,
    step: int = 0,
) -> dict[str, float]:
    """Play the ensemble and each member alone, and return the results under their ``ensemble/`` tags.

    :param ensemble: An `EnsembleVotingPolicy`, or a model with several groups.
    :param max_radius: For Box actions, a state is certified if its radius is at most this, and a member agrees if
        it is this near. A tenth of the action space's diagonal by default.
    :param tensorboard_log: A folder to log the results to, at `step`.
    """
    policy = getattr(ensemble, "policy", ensemble)
    if not isinstance(policy, EnsembleVotingPolicy):
        raise ValueError("evaluate_ensemble needs an EnsembleVotingPolicy, or a model with n_groups above 1")
    instance = gym.make(env) if isinstance(env, str) else env
    venv = instance if isinstance(instance, VecEnv) else DummyVecEnv([lambda: instance])
    witness = Witness(policy, max_radius)
    running: list[list[np.ndarray]] = [[] for _ in range(venv.num_envs)]
    episodes = []

    def note(local: dict[str, Any], _: dict[str, Any]) -> None:
        running[local["i"]].append(witness.last[local["i"]])
        if local["done"]:
            episodes.append(np.array(running[local["i"]]))
            running[local["i"]].clear()

    def reward(player: Any, callback: Any = None) -> float:
        return float(np.mean(evaluate_policy(player, venv, n_eval_episodes, callback=callback, warn=False)[0]))

    results = {"mean_reward": reward(witness, note), **shares(episodes)}
    for index, member in enumerate(policy.members):  # alone in an ensemble, a member with NaN weights still acts
        results[f"member_{index}_reward"] = reward(EnsembleVotingPolicy([member]))  # type: ignore[list-item]
    results = {f"ensemble/{name}": value for name, value in results.items()}
    if tensorboard_log is not None:
        logger = configure(str(tensorboard_log), ["tensorboard"])
        for tag, value in results.items():
            logger.record(tag, value)
        logger.dump(step)
        logger.close()
    return results


class EnsembleEvalCallback(BaseCallback):
    """Logs `evaluate_ensemble` every `eval_freq` steps while a model with several groups trains."""

    def __init__(
        self,
        eval_env: str | gym.Env | VecEnv,
        eval_freq: int = 1_000_000,
        n_eval_episodes: int = 5,
        max_radius: float | None = None,
    ) -> None:
        super().__init__()
        self.eval_env, self.eval_freq = eval_env, eval_freq
        self.n_eval_episodes, self.max_radius = n_eval_episodes, max_radius
        self.last_results: dict[str, float] = {}

    def _init_callback(self) -> None:
        if not isinstance(self.model.policy, EnsembleVotingPolicy):
            raise ValueError("EnsembleEvalCallback needs a model with n_groups above 1: use EvalCallback")

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq == 0:
            self.last_results = evaluate_ensemble(
                self.model, self.eval_env, self.n_eval_episodes, max_radius=self.max_radius
            )
            for tag, value in self.last_results.items():
                self.logger.record(tag, value)
            self.logger.dump(self.num_timesteps)
        return True

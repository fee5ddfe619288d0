"""Federated's agents: each keeps an SB3 learner, trains it locally and replies with the change in its parameters."""

import contextlib
import copy
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_frl import rng, wrappers
from sb3_frl.agents.sharing import SharedState
from sb3_frl.agents.team import Job, fault
from sb3_frl.federation.messages import Broadcast, Fault, Reply
from sb3_frl.federation.steps import Correction
from sb3_frl.policies.isolation import complains_of_nan, seeded
from sb3_frl.rollouts.copying import Tally
from sb3_frl.rollouts.pools import lean
from sb3_frl.rollouts.sites import Site

_POISONS = {
    "random_action": wrappers.RandomAction,
    "constant_action": wrappers.ConstantAction,
    "reward_flip": wrappers.FlipReward,
    "reward_shuffle": wrappers.ShuffleReward,
}


class _Recorder(Tally):
    """Keeps the returns and lengths of this round's episodes."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.episodes: list[tuple[float, int]] = []

    def ended(self, episode: dict[str, Any], info: dict[str, Any]) -> None:
        self.episodes.append((info.get("episode", episode).get("r", episode["r"]), episode["l"]))


@dataclass(frozen=True)
class Recipe:
    """How to build a site's learner."""

    algorithm: type[BaseAlgorithm]
    policy: Any
    arguments: Mapping[str, Any]

    def build(self, env: gym.Env | VecEnv, **overrides: Any) -> BaseAlgorithm:
        arguments = copy.deepcopy({**self.arguments, **overrides})  # SB3 edits policy_kwargs, and noise has state
        learner = self.algorithm(self.policy, env, **arguments)
        learner.set_logger(Logger(None, []))
        return learner


class _SiteLearner:
    def __init__(self, team: "TrainingTeam", site: Site, broadcast: Broadcast) -> None:
        assert site.build is not None or isinstance(site.env, gym.Env)
        self._owns_env = site.build is not None
        env = DummyVecEnv([lambda: _Recorder(lean(site.build()) if site.build else site.env)] * team.n_envs)  # type: ignore[arg-type]
        self._recorders: list[Any] = env.envs
        normalizer = None if team.normalizer is None else pickle.loads(team.normalizer)
        if normalizer is not None:
            normalizer.set_venv(env)
        self.learner = team.recipe.build(normalizer or env)
        self._shared = SharedState(self.learner, normalizer)
        self._shared.write(broadcast.parameters)
        self._shared.reset_targets()
        self._conduct: str | None = "not yet seeded"

    def train(self, agent: int, broadcast: Broadcast, n_steps: int, seed: int, conduct: str | None) -> Reply:
        learner = self.learner
        assert learner.env is not None
        if conduct != self._conduct:
            if conduct is not None:
                for recorder in self._recorders:
                    recorder.env = _POISONS[conduct](recorder.env)
            self._conduct, learner._last_obs = conduct, None
            learner.env.seed(seed)
        learner.action_space.seed(seed)
        self._shared.write(broadcast.parameters)
        first, (start, end) = learner.num_timesteps, broadcast.progress

        def follow_the_federation(num_timesteps: int, total_timesteps: int) -> None:
            """Schedules run once over the whole training, not once for each round."""
            learner._current_progress_remaining = start + (end - start) * min((num_timesteps - first) / n_steps, 1)

        learner._update_current_progress_remaining = follow_the_federation  # type: ignore[method-assign]
        ended: list[tuple[float, int]] = []
        for recorder in self._recorders:
            recorder.episodes = ended
        learner.learn(n_steps, log_interval=None, reset_num_timesteps=False)  # type: ignore[arg-type]
        taken = learner.num_timesteps - first
        episodes = np.zeros((2, max(n_steps, len(ended))), np.float32)
        episodes[:, : len(ended)] = np.transpose(ended)
        return Reply(agent, broadcast.round, self._shared.read() - broadcast.parameters, taken, *episodes)

    def close(self) -> None:
        for recorder in self._recorders if self._owns_env else []:
            with contextlib.suppress(Exception):  # it may be the env that just failed
                recorder.close()


@dataclass
class TrainingTeam:
    recipe: Recipe
    sites: Mapping[int, Site]
    local_steps: int
    n_envs: int
    seed: int
    #: A pickled ``VecNormalize``, of which each site gets its own.
    normalizer: bytes | None = None
    roams: bool = False
    _learners: dict[int, _SiteLearner] = field(default_factory=dict)

    def agents_per_block(self, batch_size: int) -> int:
        return 1

    def warm_up(self) -> None:
        th.optim.SGD([th.zeros(1, requires_grad=True)]).step()  # the first optimiser imports half of torch

    def work(self, job: Job) -> list[Reply | Fault]:
        (agent,), broadcast = job.agents, job.broadcast
        seed = rng.seed(self.seed, "site", agent, broadcast.round)
        try:
            with seeded(seed):
                if agent not in self._learners:
                    self._learners[agent] = _SiteLearner(self, self.sites[agent], broadcast)
                return [self._learners[agent].train(agent, broadcast, self.local_steps, seed, job.conduct.get(agent))]
        except Exception as error:
            if agent in self._learners:
                self._learners.pop(agent).close()
            if complains_of_nan(error):  # the site diverged, and is screened
                return [Reply(agent, broadcast.round, np.full_like(broadcast.parameters, np.nan), self.local_steps)]
            return [fault(agent, error)]

    def close(self) -> None:
        while self._learners:
            self._learners.popitem()[1].close()


@dataclass
class TrainingServer:
    """The server's own learner. In the team, each group's server is the agent with the group's number."""

    team: TrainingTeam

    def update(self, broadcast: Broadcast) -> tuple[np.ndarray, int]:
        (result,) = self.team.work(Job(broadcast, (broadcast.group,), {}))
        if isinstance(result, Fault):
            raise RuntimeError(f"The server's own learner {result.cause}\n{result.traceback}")
        return np.nan_to_num(result.update.astype(np.float64), nan=0.0, posinf=0.0, neginf=0.0), result.n_steps

    def correction(self, current: Broadcast, start: np.ndarray, draw: int, per_episode: bool) -> Correction:
        raise TypeError("Variance-reduced server steps need policy gradients, which only FedPG has")

    def close(self) -> None:
        self.team.close()

"""Federated's agents: each keeps an SB3 learner, trains it locally and replies with the change in its parameters."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_frl import rng
from sb3_frl.attacks.poison import Poison
from sb3_frl.federation.messages import Broadcast, Fault, Reply
from sb3_frl.federation.steps import Correction
from sb3_frl.methods.base import (
    ClosableServerAgent,
    Job,
    NeedsOwnProcessError,
    Program,
    RewardScaling,
    fault,
    normalize,
)
from sb3_frl.methods.experience import Poisoning, Recorder, SiteEnvError
from sb3_frl.methods.sharing import SharedState
from sb3_frl.policies.isolation import complains_of_nan, seeded, unvalidated
from sb3_frl.policies.normalization import moments
from sb3_frl.sources.base import EnvSource
from sb3_frl.sources.factory import close_quietly


def site_seed(seed: int, agent: int, round_: int) -> int:
    return rng.seed(seed, "site", agent, round_)


@dataclass(frozen=True)
class Recipe:
    """How to build a site's learner."""

    algorithm: type[BaseAlgorithm]
    policy: type[BasePolicy]
    arguments: Mapping[str, Any]
    normalize_observations: bool | None

    def build(self, env: gym.Env | VecEnv, **overrides: Any) -> BaseAlgorithm:
        arguments = copy.deepcopy({**self.arguments, **overrides})  # SB3 edits policy_kwargs, and noise has state
        learner = self.algorithm(self.policy, env, **arguments)
        normalize(learner.policy, self.normalize_observations)
        learner.set_logger(Logger(None, []))
        return learner


class _Envs:
    """The envs that one site steps together."""

    def __init__(self, source: EnvSource, count: int, rewards: RewardScaling) -> None:
        self._owned = source.can_copy
        envs: list[Any] = [source.make() for _ in range(count)] if source.can_copy else [source.env]
        self.recorders = list(map(Recorder, envs))
        self.venv: VecEnv = DummyVecEnv([lambda recorder=recorder: recorder for recorder in self.recorders])  # type: ignore[misc]
        if rewards is not None:
            self.venv = VecNormalize(self.venv, norm_obs=False, **rewards)  # type: ignore[arg-type]

    def close(self) -> None:
        for recorder in self.recorders if self._owned else []:
            close_quietly(recorder)


class _Site:
    """One agent's learner. It outlives its envs, which are made anew after a fault or a change."""

    def __init__(self, recipe: Recipe, envs: _Envs, broadcast: Broadcast) -> None:
        self.learner = recipe.build(envs.venv)
        self.envs: _Envs | None = envs
        self._shared = SharedState(self.learner)
        self._shared.receive(broadcast)
        self._shared.reset_targets()

    def use(self, envs: _Envs) -> None:
        old, new = self.learner.get_vec_normalize_env(), envs.venv
        if old is not None and isinstance(new, VecNormalize):
            new.ret_rms = old.ret_rms
        self.learner.set_env(new)
        self.envs = envs

    def train(self, agent: int, broadcast: Broadcast, n_steps: int, seed: int, poison: Poison | None) -> Reply:
        learner = self.learner
        assert learner.env is not None and self.envs is not None
        if learner._last_obs is None:
            learner.env.seed(seed)
        learner.action_space.seed(seed)
        self._shared.receive(broadcast)
        first, (start, end), recorders = learner.num_timesteps, broadcast.progress, self.envs.recorders

        def follow_the_federation(num_timesteps: int, total_timesteps: int) -> None:
            """Schedules run once over the whole training, not once for each round."""
            learner._current_progress_remaining = start + (end - start) * min((num_timesteps - first) / n_steps, 1)

        learner._update_current_progress_remaining = follow_the_federation  # type: ignore[method-assign]
        for index, recorder in enumerate(recorders):
            recorder.begin_round(poison or Poison(), seed + index)
        callback = None if poison is None else Poisoning(poison, recorders, seed)
        learner.learn(n_steps, callback, log_interval=None, reset_num_timesteps=False)  # type: ignore[arg-type]

        ended = [episode for recorder in recorders for episode in recorder.episodes][:n_steps]
        episodes = np.zeros((2, n_steps), np.float32)
        episodes[:, : len(ended)] = np.transpose(ended)
        update = self._shared.flat.read() - broadcast.parameters
        reply = Reply(agent, broadcast.round, update, learner.num_timesteps - first, *episodes)
        if not len(broadcast.scaling):
            return reply
        return reply._replace(moments=moments(np.concatenate([row for each in recorders for row in each.features])))

    def close_envs(self) -> None:
        if self.envs is not None:
            self.envs.close()
        self.envs = None


class TrainingProgram(Program):
    engine_name = "sb3"

    def __init__(
        self,
        recipe: Recipe,
        sources: Mapping[int, EnvSource],
        *,
        local_steps: int,
        n_envs: int,
        seed: int,
        rewards: RewardScaling,
    ) -> None:
        self.recipe, self.sources, self.seed = recipe, sources, seed
        self._local_steps, self._n_envs, self._rewards = local_steps, n_envs, rewards
        self._serials = {agent: source.serial for agent, source in sources.items()}
        self.sites: dict[int, _Site] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"sites": {}}

    def warm_up(self) -> None:
        th.optim.SGD([th.zeros(1, requires_grad=True)]).step()  # the first optimiser imports half of torch

    def _site(self, agent: int, broadcast: Broadcast) -> _Site:
        site = self.sites.get(agent)
        if site is not None and site.envs is not None:
            return site
        try:
            envs = _Envs(self.sources[agent], self._n_envs, self._rewards)
        except Exception as error:
            raise SiteEnvError from error
        if site is None:
            site = self.sites[agent] = _Site(self.recipe, envs, broadcast)
        else:
            site.use(envs)
        return site

    def _check_room(self, agent: int) -> None:
        """A site's episodes run on from round to round, so sites cannot take turns at one simulator."""
        if self.sources[agent].behaviour.exclusive:
            if self._n_envs > 1:
                raise ValueError("two of its envs in one process disturb each other: leave out envs_per_site")
            if self.sites.keys() - {agent}:
                raise NeedsOwnProcessError

    def work(self, job: Job) -> list[Reply | Fault]:
        (agent,), broadcast = job.agents, job.broadcast
        seed = site_seed(self.seed, agent, broadcast.round) if job.key is None else job.key
        try:
            self._check_room(agent)
            with seeded(seed):
                site = self._site(agent, broadcast)
                reply = site.train(agent, broadcast, self._local_steps, seed, job.poisons.get(agent))
        except NeedsOwnProcessError:
            raise
        except SiteEnvError as error:
            if agent in self.sites:
                self.sites[agent].close_envs()
            return [fault(agent, error.__cause__ or error)]
        except Exception as error:
            if not complains_of_nan(error):
                self._restart(agent)
                return [fault(agent, error)]
            reply = Reply(agent, broadcast.round, np.full_like(broadcast.parameters, np.nan), self._local_steps)
        if not np.isfinite(reply.update).all():  # it is screened, and its optimiser would never recover
            self._restart(agent)
        return [reply]

    def _restart(self, agent: int) -> None:
        if agent in self.sites:
            self.sites.pop(agent).close_envs()

    def take_over(self, previous: Program) -> None:
        assert isinstance(previous, TrainingProgram)
        self.sites, previous.sites = previous.sites, {}
        rate = self.recipe.arguments.get("learning_rate")
        for agent, site in self.sites.items():
            if self._serials[agent] != previous._serials[agent]:
                site.close_envs()
            if rate is not None:
                site.learner.learning_rate = rate
                site.learner._setup_lr_schedule()

    def close(self) -> None:
        for agent in list(self.sites):
            self._restart(agent)


class TrainingServerAgent(ClosableServerAgent):
    """The server's own learner. In the program, each group's server is the agent with the group's number.

    :param make_policy: Gives a private policy with a broadcast's parameters.
    """

    def __init__(self, program: TrainingProgram, make_policy: Callable[[Broadcast], BasePolicy]) -> None:
        self._program, self._make_policy = program, make_policy

    def update(self, broadcast: Broadcast) -> tuple[np.ndarray, int]:
        (result,) = self._program.work(Job(broadcast, (broadcast.group,), {}))
        if isinstance(result, Fault):
            raise RuntimeError(f"The server's own learner {result.cause}\n{result.traceback}")
        return np.nan_to_num(result.update.astype(np.float64), nan=0.0, posinf=0.0, neginf=0.0), result.n_steps

    def correction(self, current: Broadcast, start: np.ndarray, draw: int, per_episode: bool) -> Correction:
        raise TypeError("Variance-reduced server steps need policy gradients, which only FedPG has")

    def play(self, broadcast: Broadcast, purpose: str) -> tuple[float, int]:
        seed = rng.seed(self._program.seed, purpose, broadcast.group, broadcast.round)
        envs = _Envs(self._program.sources[broadcast.group], 1, None)
        try:
            with seeded(seed), unvalidated():
                envs.venv.seed(seed)
                policy = self._make_policy(broadcast)
                returns, lengths = evaluate_policy(
                    policy, envs.venv, broadcast.batch_size, return_episode_rewards=True, warn=False
                )
        finally:
            envs.close()
        return float(np.mean(returns)), int(np.sum(lengths))

    def close(self) -> None:
        self._program.close()

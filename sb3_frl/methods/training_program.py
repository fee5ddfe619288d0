"""Federated's agents: each keeps an SB3 learner, trains it locally and replies with the change in its parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_frl import evaluation, rng
from sb3_frl.federation.messages import Broadcast, Fault, Reply
from sb3_frl.federation.steps import Correction
from sb3_frl.methods.base import (
    ClosableServerAgent,
    Job,
    NeedsOwnProcessError,
    Program,
    RewardScaling,
    fault,
)
from sb3_frl.methods.experience import SiteEnvError
from sb3_frl.methods.site_learner import Envs, Recipe, SiteLearner
from sb3_frl.policies.isolation import complains_of_nan, seeded, unvalidated
from sb3_frl.sources.base import EnvSource
from sb3_frl.sources.factory import close_quietly


def site_seed(seed: int, agent: int, round_: int) -> int:
    return rng.seed(seed, "site", agent, round_)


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
        self.sites: dict[int, SiteLearner] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"sites": {}}

    def warm_up(self) -> None:
        th.optim.SGD([th.zeros(1, requires_grad=True)]).step()  # the first optimiser imports half of torch

    def _site(self, agent: int) -> SiteLearner:
        site = self.sites.get(agent)
        if site is not None and site.envs is not None:
            return site
        try:
            envs = Envs(self.sources[agent], self._n_envs, self._rewards)
        except Exception as error:
            raise SiteEnvError from error
        if site is None:
            site = self.sites[agent] = SiteLearner(self.recipe, envs, self._local_steps)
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
                reply = self._site(agent).train(agent, broadcast, seed, job.poisons.get(agent))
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

    def site_state(self, agent: int) -> dict[str, Any] | None:
        """None for a site that has no learner yet."""
        return self.sites[agent].state_dict() if agent in self.sites else None

    def restore_site(self, agent: int, state: Mapping[str, Any] | None) -> bool:
        """Returns whether the site is just as it was. If the state does not fit, the site stays as it is."""
        if state is None:
            self._restart(agent)
            return True
        self._check_room(agent)
        source = self.sources[agent]
        if agent in self.sites:
            self.sites[agent].close_envs()
        with seeded(0):
            site = SiteLearner(self.recipe, Envs(source, self._n_envs, self._rewards), self._local_steps)
            try:
                is_exact = site.load_state_dict(state, source.behaviour.repeats)
            except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
                site.close_envs()
                reason = " ".join(str(error).split())[:200]
                raise ValueError(f"The saved buffers are for a model with other settings: {reason}") from None
        self.sites[agent] = site
        return is_exact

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


class _Counted(gym.Wrapper):
    n_steps = 0

    def step(self, action: Any) -> Any:
        self.n_steps += 1
        return self.env.step(action)


class TrainingServerAgent(ClosableServerAgent):
    """The server's own learner. In the program, each group's server is the agent with the group's number.

    :param make_policy: Gives a private policy with a broadcast's parameters.
    """

    def __init__(self, program: TrainingProgram, make_policy: Callable[[Broadcast], BasePolicy]) -> None:
        self.program, self._make_policy = program, make_policy

    def update(self, broadcast: Broadcast) -> tuple[np.ndarray, int]:
        (result,) = self.program.work(Job(broadcast, (broadcast.group,), {}))
        if isinstance(result, Fault):
            raise RuntimeError(f"The server's own learner {result.cause}\n{result.traceback}")
        return np.nan_to_num(result.update.astype(np.float64), nan=0.0, posinf=0.0, neginf=0.0), result.n_steps

    def correction(self, current: Broadcast, start: np.ndarray, draw: int, per_episode: bool) -> Correction:
        raise TypeError("Variance-reduced server steps need policy gradients, which only FedPG has")

    def play(self, broadcast: Broadcast, purpose: str) -> tuple[float, int]:
        seed = rng.seed(self.program.seed, purpose, broadcast.group, broadcast.round)
        source = self.program.sources[broadcast.group]
        env: Any = source.make() if source.can_copy else source.env
        counted = _Counted(env)
        try:
            with seeded(seed), unvalidated():
                returns = evaluation.play(self._make_policy(broadcast), counted, broadcast.batch_size, seed)
        finally:
            if source.can_copy:
                close_quietly(env)
        return float(returns.mean()), counted.n_steps

    def close(self) -> None:
        self.program.close()

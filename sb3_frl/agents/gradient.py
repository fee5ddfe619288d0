"""FedPG's agents: play episodes, reply with a policy gradient."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_frl import rng
from sb3_frl.agents.team import Job, fault
from sb3_frl.federation.messages import Broadcast, Fault, Reply
from sb3_frl.federation.steps import Correction
from sb3_frl.kernels.simd import LANES
from sb3_frl.policies.mlp import Mlp
from sb3_frl.rollouts.compiled import CompiledEngine
from sb3_frl.rollouts.episodes import Engine, EnvError, Episodes
from sb3_frl.rollouts.estimators import Estimator
from sb3_frl.rollouts.general import GeneralEngine
from sb3_frl.rollouts.sites import Site


@dataclass
class GradientTeam:
    #: The layout of the network for the compiled engine, or a private copy of the policy for the general one.
    network: Mlp | ActorCriticPolicy
    sites: Mapping[int, Site]
    estimator: Estimator
    gamma: float
    horizon: int | None
    seed: int
    envpool: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "engine"}

    @property
    def roams(self) -> bool:
        sites = set(self.sites.values())
        return len(sites) == 1 and sites.pop().facts.memoryless

    @functools.cached_property
    def engine(self) -> Engine:
        if isinstance(self.network, Mlp):
            tasks: dict[int, Any] = {agent: site.facts.task for agent, site in self.sites.items()}
            return CompiledEngine(self.network, tasks, self.horizon)
        return GeneralEngine(self.network, self.sites, self.horizon, self.envpool)

    def agents_per_block(self, batch_size: int) -> int:
        return self.engine.agents_per_block(batch_size)

    def warm_up(self) -> None:
        lengths = np.zeros(2 * LANES, np.float32)
        lengths[:2] = 1
        self.estimator(Episodes([0], 2, lengths.copy(), lengths, lengths[:2], 1, LANES, None), self.gamma)
        self.engine.warm_up()

    def weighted_episodes(self, job: Job, purpose: str = "episodes") -> Episodes:
        key = rng.key(self.seed, purpose, job.broadcast.round)
        episodes = self.engine.play(job.broadcast, job.agents, key, job.conduct)
        if job.conduct:
            _poison_rewards(episodes, job.conduct, key)
        self.estimator(episodes, self.gamma)
        return episodes

    def work(self, job: Job) -> list[Reply | Fault]:
        try:
            episodes = self.weighted_episodes(job)
        except EnvError as error:
            others = tuple(agent for agent in job.agents if agent != error.agent)
            failure = fault(error.agent, error.__cause__ or error)
        else:
            updates = self.engine.gradients(job.broadcast.parameters, episodes)
            lengths = episodes.by_agent(episodes.lengths).astype(np.int32)
            reports = zip(
                job.agents,
                updates,
                lengths.sum(axis=1).tolist(),
                episodes.by_agent(episodes.returns),
                lengths,
                strict=True,
            )
            return [Reply(agent, job.broadcast.round, *report) for agent, *report in reports]
        return [failure, *(self.work(job._replace(agents=others)) if others else [])]

    def close(self) -> None:
        if "engine" in vars(self):
            self.engine.close()


def _poison_rewards(episodes: Episodes, conduct: Mapping[int, str], key: int) -> None:
    size = episodes.batch_size
    for index, agent in enumerate(episodes.agents):
        if conduct.get(agent) == "reward_flip":
            episodes.values[:, index * size : (index + 1) * size] *= -1
        elif conduct.get(agent) == "reward_shuffle":
            generator = rng.generator(key, "shuffle", agent)
            for column in range(index * size, (index + 1) * size):
                generator.shuffle(episodes.values[: int(episodes.lengths[column]), column])


@dataclass
class GradientServer:
    """The server's own episodes. In the team, each group's server is the agent with the group's number."""

    team: GradientTeam

    def _play(self, broadcast: Broadcast, purpose: str) -> tuple[Episodes, np.ndarray, int]:
        try:
            episodes = self.team.weighted_episodes(Job(broadcast, (broadcast.group,), {}), purpose)
        except EnvError as error:
            raise RuntimeError(f"The server's own env failed: {error.__cause__!r}") from error.__cause__
        gradient = self.team.engine.gradients(broadcast.parameters, episodes)[0].astype(np.float64)
        return episodes, gradient, int(episodes.lengths[: broadcast.batch_size].sum(dtype=np.float64))

    def update(self, broadcast: Broadcast) -> tuple[np.ndarray, int]:
        return self._play(broadcast, "server")[1:]

    def correction(self, current: Broadcast, start: np.ndarray, draw: int, per_episode: bool) -> Correction:
        episodes, gradient, n_steps = self._play(current, f"server step {draw}")
        if draw == 0:  # no step has been taken, so every ratio is 1
            return Correction(gradient, gradient, 1.0, n_steps)
        engine = self.team.engine
        log_ratios = np.subtract(*engine.log_probs([start, current.parameters], episodes))
        values, alive = (array[:, : current.batch_size] for array in (episodes.values, episodes.alive()))
        with np.errstate(over="ignore", invalid="ignore"):  # the server skips a step that is not finite
            ratios = np.exp(log_ratios)
            if per_episode:
                values *= np.exp(np.bincount(alive.nonzero()[1], log_ratios))
            else:
                values[alive] *= ratios
        return Correction(gradient, engine.gradients(start, episodes)[0], float(ratios.mean()), n_steps)

    def close(self) -> None:
        self.team.close()

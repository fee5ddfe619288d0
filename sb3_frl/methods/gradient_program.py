"""FedPG's agents: play episodes, reply with a policy gradient."""

from collections.abc import Callable, Mapping

import numpy as np

from sb3_frl import rng
from sb3_frl.attacks.poison import Poison
from sb3_frl.federation import metrics
from sb3_frl.federation.messages import Broadcast, Fault, Reply, Scaling
from sb3_frl.federation.steps import Correction
from sb3_frl.kernels.simd import LANES
from sb3_frl.methods.base import ClosableServerAgent, Job, Program, fault
from sb3_frl.rollouts.episodes import Engine, EnvError, Episodes
from sb3_frl.rollouts.estimators import Estimator


def episodes_key(seed: int, round_: int, purpose: str = "episodes") -> int:
    return rng.key(seed, purpose, round_)


class GradientProgram(Program):
    """:param make_engine: Called once in each process that runs the program.

    :param scale_rewards: Divide each agent's rewards by their root mean square in the round.
    """

    def __init__(
        self,
        engine_name: str,
        make_engine: Callable[[], Engine],
        *,
        estimator: Estimator,
        gamma: float,
        seed: int,
        is_stateless: bool,
        scale_rewards: bool,
    ) -> None:
        self.engine_name, self.runs_on_threads, self.is_stateless = engine_name, engine_name == "compiled", is_stateless
        self._make_engine, self.estimator, self.gamma, self.seed = make_engine, estimator, gamma, seed
        self._scale_rewards = scale_rewards and not estimator.scale_free
        self._engine: Engine | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_engine": None}

    @property
    def engine(self) -> Engine:
        self._engine = self._engine or self._make_engine()
        return self._engine

    def agents_per_block(self, batch_size: int) -> int:
        return self.engine.agents_per_block(batch_size)

    def warm_up(self) -> None:
        lengths = np.zeros(2 * LANES, np.float32)
        lengths[:2] = 1
        self.estimator(Episodes([0], 2, lengths.copy(), lengths, lengths[:2], 1, LANES, None), self.gamma)
        self.engine.warm_up()

    def weighted_episodes(self, job: Job, purpose: str = "episodes") -> Episodes:
        key = episodes_key(self.seed, job.broadcast.round, purpose) if job.key is None else job.key
        episodes = self.engine.play(job.broadcast, job.agents, key, job.poisons, Scaling.of(job.broadcast))
        if job.poisons:
            _poison_rewards(episodes, job.poisons, key)
        if self._scale_rewards:
            _scale_rewards(episodes)
        self.estimator(episodes, self.gamma)
        episodes.penalty = self.estimator.penalty_in(job.broadcast.round)
        return episodes

    def work(self, job: Job) -> list[Reply | Fault]:
        try:
            episodes = self.weighted_episodes(job)
        except EnvError as error:
            others = tuple(agent for agent in job.agents if agent != error.agent)
            failure = fault(error.agent, error.__cause__ or error)
        else:
            updates = self.engine.gradients(job.broadcast.parameters, episodes)
            returns, lengths = episodes.by_agent(episodes.returns), episodes.by_agent(episodes.lengths).astype(np.int32)
            summaries = [returns, lengths] if episodes.moments is None else [returns, lengths, episodes.moments]
            reports = zip(job.agents, updates, lengths.sum(axis=1).tolist(), *summaries, strict=True)
            replies = [Reply(agent, job.broadcast.round, *report) for agent, *report in reports]
            return [*(_with_infos(replies, episodes) if episodes.infos else replies)]
        return [failure, *(self.work(job._replace(agents=others)) if others else [])]

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()


def _with_infos(replies: list[Reply], episodes: Episodes) -> list[Reply]:
    numbers = episodes.by_agent(np.arange(len(episodes.returns))).tolist()
    infos = ([episodes.infos.get(number, {}) for number in own] for own in numbers)
    return [reply._replace(metrics=metrics.pack({}, own)) for reply, own in zip(replies, infos, strict=True)]


def _poison_rewards(episodes: Episodes, poisons: Mapping[int, Poison], key: int) -> None:
    size, values = episodes.batch_size, episodes.values
    for index, agent in enumerate(episodes.agents):
        if agent in poisons and (change := poisons[agent].rewards):
            generator = rng.generator(key, "shuffle", agent)
            for column, length in enumerate(episodes.by_agent(episodes.lengths)[index].tolist(), index * size):
                values[: int(length), column] = change(values[: int(length), column], generator)


def _scale_rewards(episodes: Episodes) -> None:
    size, alive = episodes.batch_size, episodes.alive()
    for start in range(0, len(episodes.agents) * size, size):
        rewards, own = (array[:, start : start + size] for array in (episodes.values, alive))
        rewards[own] /= np.sqrt(np.square(rewards[own], dtype=np.float64).mean()) or 1.0


class GradientServerAgent(ClosableServerAgent):
    """The server's own episodes. In the program, each group's server is the agent with the group's number."""

    def __init__(self, program: GradientProgram) -> None:
        self.program = program

    def _episodes(self, broadcast: Broadcast, purpose: str) -> tuple[Episodes, int]:
        try:
            episodes = self.program.weighted_episodes(Job(broadcast, (broadcast.group,), {}), purpose)
        except EnvError as error:
            raise RuntimeError(f"The server's own env failed: {error.__cause__!r}") from error.__cause__
        return episodes, int(episodes.lengths[: broadcast.batch_size].sum(dtype=np.float64))

    def play(self, broadcast: Broadcast, purpose: str) -> tuple[float, int]:
        episodes, n_steps = self._episodes(broadcast, purpose)
        return float(episodes.returns.mean()), n_steps

    def _gradient(self, broadcast: Broadcast, purpose: str) -> tuple[Episodes, np.ndarray, int]:
        episodes, n_steps = self._episodes(broadcast, purpose)
        return episodes, self.program.engine.gradients(broadcast.parameters, episodes)[0].astype(np.float64), n_steps

    def update(self, broadcast: Broadcast) -> tuple[np.ndarray, int]:
        return self._gradient(broadcast, "server")[1:]

    def correction(self, current: Broadcast, start: np.ndarray, draw: int, per_episode: bool) -> Correction:
        episodes, gradient, n_steps = self._gradient(current, f"server step {draw}")
        if draw == 0:  # no step has been taken, so every ratio is 1
            return Correction(gradient, gradient, 1.0, n_steps)
        engine = self.program.engine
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
        self.program.close()

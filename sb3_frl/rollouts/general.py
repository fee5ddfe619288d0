"""The general engine: any Gymnasium env and any SB3 actor.

The episodes of a block of agents advance in lock step, with one forward pass for each step.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_frl import limits, rng
from sb3_frl.attacks.poison import Poison
from sb3_frl.federation.messages import Broadcast, Scaling
from sb3_frl.federation.metrics import episode_values
from sb3_frl.kernels.simd import LANES
from sb3_frl.policies import normalization
from sb3_frl.policies.isolation import seeded, unvalidated
from sb3_frl.policies.normalization import Observations
from sb3_frl.rollouts.cache import EnvCache
from sb3_frl.rollouts.episodes import EnvError, Episodes, padded, refuse_endless
from sb3_frl.rollouts.network import Network, Tape
from sb3_frl.rollouts.pools import EnvpoolPool, GymPool, Pool, VecPool, join, select
from sb3_frl.rollouts.sampling import Sampler, make_sampler
from sb3_frl.sources.base import EnvSource
from sb3_frl.sources.probing import Behaviour
from sb3_frl.sources.vectorized import VecEnvSource

_BLOCK_EPISODES = 64
_NOISE_STEPS = 128


@dataclass
class _Log:
    """One entry for each lock step."""

    observations: list[Observations] = field(default_factory=list)
    actions: list[np.ndarray] = field(default_factory=list)
    masks: list[np.ndarray | None] = field(default_factory=list)
    rewards: list[Sequence[float]] = field(default_factory=list)
    episodes: list[np.ndarray] = field(default_factory=list)
    times: list[int] = field(default_factory=list)
    #: By episode: the return that a ``Monitor`` reported, and its `episode_values`, where there are any.
    reported: dict[int, float] = field(default_factory=dict)
    values: dict[int, dict[str, float]] = field(default_factory=dict)

    def all_masks(self) -> np.ndarray | None:
        """If only some of the envs have masks, the others allow everything."""
        if (known := next((masks for masks in self.masks if masks is not None), None)) is None:
            return None
        pairs = zip(self.masks, self.actions, strict=True)
        return np.concatenate([np.ones((len(a), known.shape[1]), bool) if m is None else m for m, a in pairs])

    def note_end(self, episode: int, info: dict[str, Any]) -> None:
        if isinstance(summary := info.get("episode"), dict) and summary.get("r") is not None:
            self.reported[episode] = summary["r"]
        if values := episode_values(info):
            self.values[episode] = values


class _Poisoner:
    """Poisons the observations and actions of some of a pool's episodes."""

    def __init__(self, poisons: Sequence[Poison | None], keys: Sequence[int], sampler: Sampler) -> None:
        self._poisons, self._sampler = [poison or Poison() for poison in poisons], sampler
        self._generators = [rng.generator(key, "poison") for key in keys]
        self._random, self._zero = (np.array([p.actions == name for p in self._poisons]) for name in ("random", "zero"))
        self._sees = any(poison.observations for poison in self._poisons)
        self._calls = np.array([callable(poison.actions) for poison in self._poisons])

    def observations(self, observations: Observations, running: np.ndarray) -> Observations:
        if not self._sees:
            return observations
        seen = []
        for position, episode in enumerate(running):
            change, observation = self._poisons[episode].observations, select(observations, position)
            seen.append(change(observation, self._generators[episode]) if change else observation)
        return join(seen, np.array)

    def change_actions(self, actions: np.ndarray, draws: np.ndarray, running: np.ndarray) -> None:
        sampler, random = self._sampler, self._random[running]
        actions[random] = sampler.uniform(draws[random])
        actions[self._zero[running]] = sampler.constant()
        for position in np.flatnonzero(self._calls[running]):
            episode, own = running[position], sampler.for_env(actions[position : position + 1])[0]
            actions[position] = sampler.from_env(self._poisons[episode].actions(own, self._generators[episode]))


class GeneralEngine:
    def __init__(
        self, policy: ActorCriticPolicy, sources: Mapping[int, EnvSource], horizon: int | None, envpool: bool
    ) -> None:
        self._network, self._sampler = Network(policy), make_sampler(policy.action_space)
        self._vector_parts = normalization.vector_parts(policy.observation_space)
        self._sources, self._horizon, self._envpool = sources, horizon, envpool
        self._cache = EnvCache()
        self._copies_only = all(source.can_copy for source in sources.values())
        self._one_env = len({source.origin for source in sources.values()}) == 1

    def agents_per_block(self, batch_size: int) -> int:
        first = next(iter(self._sources.values()))
        if isinstance(first, VecEnvSource) and first.column is not None:
            return first.env.num_envs
        if not (self._network.rows_are_independent and self._copies_only):
            return 1
        return max(1, _BLOCK_EPISODES * (2 if self._envpool else 1) // batch_size)

    def _behaviour(self, agent: int) -> Behaviour:
        try:
            return self._sources[agent].behaviour
        except Exception as error:
            raise EnvError(agent) from error

    def _pools(self, owners: np.ndarray, numbers: np.ndarray, key: int) -> Iterator[tuple[Pool, np.ndarray]]:
        """Pools, and which of the episodes with these numbers each plays."""
        agents = owners[numbers].tolist()
        source = self._sources[agents[0]]
        if self._envpool:
            assert source.env_id is not None
            yield EnvpoolPool(source.env_id), numbers
        elif isinstance(source, VecEnvSource):
            yield from self._vec_pools(source, agents, numbers, key)
        elif source.can_copy and not source.behaviour.exclusive:
            yield GymPool(self._cache.lend([self._sources[agent] for agent in agents], agents), agents), numbers
        else:
            env = self._cache.lend_exclusively(source, agents[0]) if source.can_copy else source.env
            assert isinstance(env, gym.Env)
            for number in numbers:
                yield GymPool([env], agents), np.array([number])

    def _vec_pools(
        self, source: VecEnvSource, agents: list[int], numbers: np.ndarray, key: int
    ) -> Iterator[tuple[Pool, np.ndarray]]:
        """In each pool, every env plays the next of its own agent's episodes."""
        width, act = source.env.num_envs, functools.partial(self._act, rng.generator(key, "idle", agents[0]))
        queues: dict[int, list[int]] = {}
        for position, agent in enumerate(agents):
            column = getattr(self._sources[agent], "column", None)
            queues.setdefault(position % width if column is None else column, []).append(numbers[position])
        for turn in range(max(map(len, queues.values()))):
            columns = sorted(column for column, queue in queues.items() if turn < len(queue))
            pool = VecPool(source.env, np.array(columns), agents[0], rng.seed(key, agents[0], turn), act)
            yield pool, np.array([queues[column][turn] for column in columns])

    def _act(self, generator: np.random.Generator, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        outputs, deviation = self._network.outputs(observations)
        noise = self._sampler.noise(generator, len(outputs))
        noise = noise if masks is None else self._sampler.restricted(noise, masks)
        return self._sampler.for_env(self._sampler.sample(outputs, deviation, noise))

    def play(
        self,
        broadcast: Broadcast,
        agents: Sequence[int],
        key: int,
        poisons: Mapping[int, Poison],
        scaling: Scaling | None,
    ) -> Episodes:
        size, log = broadcast.batch_size, _Log()
        keys = [rng.key(key, agent, episode) for agent in agents for episode in range(size)]
        owners = np.repeat(agents, size)
        self._network.receive(broadcast)
        try:
            behaviours = [self._behaviour(agent) for agent in agents]
            in_turn = any(behaviour.exclusive or behaviour.uses_global_generators for behaviour in behaviours)
            for part in np.split(np.arange(len(owners)), len(agents) if in_turn else 1):
                generators = seeded(rng.seed(key, "global", owners[part[0]])) if in_turn else contextlib.nullcontext()
                with generators, unvalidated(), np.errstate(over="ignore", invalid="ignore"):
                    for pool, numbers in self._pools(owners, part, key):
                        self._run(pool, numbers, [keys[number] for number in numbers], owners, poisons, log)
        except EnvError as error:
            self._cache.discard(self._sources[error.agent], error.agent)
            raise

        numbers = np.concatenate(log.episodes)
        times = np.repeat(log.times, [len(running) for running in log.episodes])
        rewards = np.concatenate(log.rewards, axis=None, dtype=np.float64)
        n_times, width = max(log.times) + 1, padded(len(keys))
        buffer = np.zeros(n_times * width + LANES, np.float32)
        buffer[times * width + numbers] = rewards
        lengths = np.bincount(numbers, minlength=width + LANES).astype(np.float32)
        returns = np.bincount(numbers, rewards)
        returns[list(log.reported)] = list(log.reported.values())
        tape = Tape(join(log.observations), np.concatenate(log.actions), log.all_masks(), times, numbers)
        moments = None
        if scaling is not None:
            samples, block = normalization.features(tape.observations, self._vector_parts), numbers // size
            moments = np.array([normalization.moments(samples[block == index]) for index in range(len(agents))])
        return Episodes(agents, size, buffer, lengths, returns, n_times, width, tape, moments, log.values)

    def _refuse_endless(self, agents: Sequence[int]) -> None:
        for agent in agents:
            if self._horizon is None and self._sources[agent].info.time_limit is None:
                refuse_endless(agent, self._one_env)

    def _run(
        self,
        pool: Pool,
        numbers: np.ndarray,
        keys: list[int],
        owners: np.ndarray,
        poisons: Mapping[int, Poison],
        log: _Log,
    ) -> None:
        sampler, generators = self._sampler, [np.random.default_rng(key) for key in keys]
        own_poisons = [poisons.get(agent) for agent in owners[numbers].tolist()]
        poisoner = _Poisoner(own_poisons, keys, sampler) if any(own_poisons) else None
        running, observations = np.arange(len(keys)), pool.reset([key >> 33 for key in keys])
        t = 0
        while len(running) and t != self._horizon:
            if t == limits.ENDLESS_EPISODE:
                self._refuse_endless(owners[numbers].tolist())
            if poisoner:
                observations = poisoner.observations(observations, running)
            if t % _NOISE_STEPS == 0:
                noise = np.stack([sampler.noise(generators[index], _NOISE_STEPS) for index in running], axis=1)
            draws, masks = noise[t % _NOISE_STEPS], pool.action_masks(running)
            if masks is not None:
                draws = sampler.restricted(draws, masks)
            actions = sampler.sample(*self._network.outputs(observations), draws)
            if poisoner:
                poisoner.change_actions(actions, draws, running)
            log.observations.append(observations)
            log.actions.append(actions)
            log.masks.append(masks)
            log.episodes.append(numbers)
            log.times.append(t)
            observations, rewards, ended, infos = pool.step(running, sampler.for_env(actions))
            log.rewards.append(rewards)
            if ended:
                for episode, info in zip(numbers[ended].tolist(), infos, strict=True):
                    log.note_end(episode, info)
                going = np.ones(len(running), bool)
                going[ended] = False
                running, numbers, noise = running[going], numbers[going], noise[:, going]
                observations = select(observations, going)
            t += 1

    def gradients(self, parameters: np.ndarray, episodes: Episodes) -> np.ndarray:
        tape: Tape = episodes.tape
        weights, owners = episodes.values[tape.times, tape.episodes], tape.episodes // episodes.batch_size
        self._network.load(parameters)
        rows = []
        with unvalidated():
            for index in range(len(episodes.agents)):
                steps = np.flatnonzero((owners == index) & (weights != 0))
                rows.append(self._network.gradient(tape, steps, weights[steps], episodes.penalty))
        return np.array(rows)

    def log_probs(self, candidates: Sequence[np.ndarray], episodes: Episodes) -> np.ndarray:
        tape: Tape = episodes.tape
        order, rows = np.lexsort((tape.episodes, tape.times)), []
        with unvalidated():
            for parameters in candidates:
                self._network.load(parameters)
                rows.append(self._network.log_probs(tape, order))
        return np.array(rows)

    def warm_up(self) -> None:
        observations = join([self._network.example_observation()], np.array)
        noise = self._sampler.noise(np.random.default_rng(0), 1)
        with unvalidated(), np.errstate(over="ignore", invalid="ignore"):
            actions = self._sampler.sample(*self._network.outputs(observations), noise)
            step = np.arange(1)
            self._network.gradient(Tape(observations, actions, None, step, step), step, np.ones(1, np.float32), 1.0)

    def close(self) -> None:
        self._cache.close()

"""The general engine: any Gymnasium env and any SB3 actor.

The episodes of a block of agents advance in lock step, with one forward pass for each step.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_frl import limits, rng
from sb3_frl.federation.messages import Broadcast
from sb3_frl.kernels.simd import LANES
from sb3_frl.policies.isolation import unvalidated
from sb3_frl.rollouts.episodes import EnvError, Episodes, padded
from sb3_frl.rollouts.network import Network
from sb3_frl.rollouts.pools import EnvpoolPool, GymPool, Observations, Pool, Stock, VecPool, join, select
from sb3_frl.rollouts.sampling import make_sampler
from sb3_frl.rollouts.sites import Site

_BLOCK_EPISODES = 64
_NOISE_STEPS = 128


class Tape(NamedTuple):
    """One entry for each step."""

    observations: Observations
    actions: np.ndarray
    times: np.ndarray
    episodes: np.ndarray


@dataclass
class _Log:
    """One entry for each lock step."""

    observations: list[Observations] = field(default_factory=list)
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[Sequence[float]] = field(default_factory=list)
    episodes: list[np.ndarray] = field(default_factory=list)
    times: list[int] = field(default_factory=list)
    reported: dict[int, float] = field(default_factory=dict)


class GeneralEngine:
    def __init__(
        self, policy: ActorCriticPolicy, sites: Mapping[int, Site], horizon: int | None, envpool: bool
    ) -> None:
        self._network, self._sampler = Network(policy), make_sampler(policy.action_space)
        self._sites, self._horizon, self._envpool = sites, horizon, envpool
        self._stock = Stock()
        self._copies_only = all(site.build is not None for site in sites.values())

    def agents_per_block(self, batch_size: int) -> int:
        if not (self._network.rows_are_independent and self._copies_only):
            return 1
        return max(1, _BLOCK_EPISODES * (2 if self._envpool else 1) // batch_size)

    def _pools(self, agents: Sequence[int], batch_size: int, key: int) -> Iterator[tuple[Pool, np.ndarray]]:
        """Pools and the episodes that each plays. An env that cannot be copied plays them in turn."""
        owners = np.repeat(agents, batch_size).tolist()
        site, numbers = self._sites[agents[0]], np.arange(len(owners))
        if self._envpool:
            assert site.env_id is not None
            yield EnvpoolPool(site.env_id), numbers
        elif site.build is not None:
            yield GymPool(self._stock.lend([self._sites[owner] for owner in owners], owners), owners), numbers
        elif isinstance(site.env, VecEnv):
            act = functools.partial(self._act, rng.generator(key, "idle", agents[0]))
            for start in range(0, len(numbers), site.env.num_envs):
                yield VecPool(site.env, agents[0], act), numbers[start : start + site.env.num_envs]
        else:
            assert site.env is not None
            for number in numbers:
                yield GymPool([site.env], owners), numbers[number : number + 1]

    def _act(self, generator: np.random.Generator, observations: Observations) -> np.ndarray:
        outputs, deviation = self._network.outputs(observations)
        noise = self._sampler.noise(generator, len(outputs))
        return self._sampler.for_env(self._sampler.sample(outputs, deviation, noise))

    def play(self, broadcast: Broadcast, agents: Sequence[int], key: int, conduct: Mapping[int, str]) -> Episodes:
        size, log = broadcast.batch_size, _Log()
        keys = [rng.key(key, agent, episode) for agent in agents for episode in range(size)]
        conducts = np.repeat([conduct.get(agent, "") for agent in agents], size)
        endless = any(self._sites[agent].facts.time_limit is None for agent in agents)
        self._network.load(broadcast.parameters, broadcast.constants)
        try:
            with unvalidated(), np.errstate(over="ignore", invalid="ignore"):
                for pool, numbers in self._pools(agents, size, key):
                    self._run(pool, numbers, [keys[number] for number in numbers], conducts[numbers], endless, log)
        except EnvError as error:
            self._stock.discard(self._sites[error.agent], error.agent)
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
        tape = Tape(join(log.observations), np.concatenate(log.actions), times, numbers)
        return Episodes(agents, size, buffer, lengths, returns, n_times, width, tape)

    def _run(
        self, pool: Pool, numbers: np.ndarray, keys: list[int], conducts: np.ndarray, endless: bool, log: _Log
    ) -> None:
        sampler, generators = self._sampler, [np.random.default_rng(key) for key in keys]
        random, constant = conducts == "random_action", conducts == "constant_action"
        misbehaves = random.any() or constant.any()
        running, observations = np.arange(len(keys)), pool.reset([key >> 33 for key in keys])
        t = 0
        while len(running) and t != self._horizon:
            if t == limits.ENDLESS_EPISODE and endless and self._horizon is None:
                raise ValueError(
                    f"An episode has not ended after {t:,} steps, and the env has no time limit. FedPG learns from "
                    "whole episodes: pass horizon=<the most steps of one>, or wrap the env in TimeLimit"
                )
            if t % _NOISE_STEPS == 0:
                noise = np.stack([sampler.noise(generators[index], _NOISE_STEPS) for index in running], axis=1)
            draws = noise[t % _NOISE_STEPS]
            actions = sampler.sample(*self._network.outputs(observations), draws)
            if misbehaves:
                actions[random[running]] = sampler.uniform(draws[random[running]])
                actions[constant[running]] = sampler.constant()
            log.observations.append(observations)
            log.actions.append(actions)
            log.episodes.append(numbers)
            log.times.append(t)
            observations, rewards, ended, reported = pool.step(running, sampler.for_env(actions))
            log.rewards.append(rewards)
            if ended:
                log.reported |= {
                    numbers[i]: value for i, value in zip(ended, reported, strict=True) if value is not None
                }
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
                rows.append(self._network.gradient(tape.observations, tape.actions, steps, weights[steps]))
        return np.array(rows)

    def log_probs(self, candidates: Sequence[np.ndarray], episodes: Episodes) -> np.ndarray:
        tape: Tape = episodes.tape
        order, rows = np.lexsort((tape.episodes, tape.times)), []
        with unvalidated():
            for parameters in candidates:
                self._network.load(parameters)
                rows.append(self._network.log_probs(tape.observations, tape.actions, order))
        return np.array(rows)

    def warm_up(self) -> None:
        observations = join([self._network.example_observation()], np.array)
        noise = self._sampler.noise(np.random.default_rng(0), 1)
        with unvalidated(), np.errstate(over="ignore", invalid="ignore"):
            actions = self._sampler.sample(*self._network.outputs(observations), noise)
            self._network.gradient(observations, actions, np.arange(1), np.ones(1, np.float32))

    def close(self) -> None:
        self._stock.close()

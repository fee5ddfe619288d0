"""The compiled engine: an env that `sb3_frl.envs` describes and an MLP, entirely in kernels."""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_frl import limits, rng
from sb3_frl.attacks.poison import Affine, Poison
from sb3_frl.federation.messages import Broadcast, Scaling
from sb3_frl.kernels import episodes as kernels
from sb3_frl.kernels.buffers import aligned_zeros, scratch
from sb3_frl.kernels.lanes import ALIVE, BUSY, Lanes, new_lanes
from sb3_frl.kernels.moments import MOMENT_ROWS, combine
from sb3_frl.kernels.simd import LANES
from sb3_frl.policies.mlp import Mlp
from sb3_frl.rollouts.episodes import EnvError, Episodes, padded, refuse_endless
from sb3_frl.rollouts.tasks import Override, Task
from sb3_frl.wrappers import zero_action

#: Lanes idle while a block's last episodes end, so long blocks waste less. Short ones stay in the cache, which matters
#: more for a small network. So a block has room for these steps, or for so many for each parameter if that is more.
_BLOCK_STEPS, _STEPS_PER_PARAMETER = 128_000, 200
#: The most values on a block's tape.
_BLOCK_VALUES = 10_000_000


class _Memory(NamedTuple):
    """What one thread plays in."""

    live: Lanes
    fresh: Lanes
    work: kernels.Work


def _join_tables(tasks: Mapping[int, Task]) -> tuple[np.ndarray, np.ndarray]:
    """The distinct tables end to end, and where each agent's starts."""
    places: dict[bytes, int] = {}
    starts, size, contents = np.zeros(max(tasks) + 1, np.int64), 0, {}
    for agent, task in tasks.items():
        table = task.description.table
        if id(table) not in contents:
            contents[id(table)] = table.tobytes()
        starts[agent] = places.setdefault(contents[id(table)], size)
        size = max(size, starts[agent] + len(table))
    return np.frombuffer(bytearray().join(places)), starts


def _sound_sensors(n_agents: int, n_inputs: int) -> np.ndarray:
    """(agents, 2, F): the scale and the offset with which each agent sees each feature."""
    return np.tile(np.array([[1], [0]], np.float32), (n_agents, 1, n_inputs))


def _distort(sensors: np.ndarray, change: Affine, task: Task) -> None:
    """Apply a change to what one agent's sensors read."""
    shaped = sensors.reshape(2, *task.observation_shape or [1])
    shaped *= change.scale
    shaped[1] += change.offset


class CompiledEngine:
    """`tasks` has one entry for each agent, all with the same dynamics and spaces. Thread-safe."""

    def __init__(self, mlp: Mlp, tasks: Mapping[int, Task], horizon: int | None) -> None:
        first = next(iter(tasks.values()))
        self._mlp, self._tasks, self._space = mlp, tasks, first.action_space
        self._dynamics, self._threads = first.description.dynamics, threading.local()
        self._discrete = isinstance(self._space, spaces.Discrete)
        if isinstance(self._space, spaces.Box):
            self._bounds = np.array([self._space.low.ravel(), self._space.high.ravel()], np.float32)
        else:
            self._bounds = np.array([[0], [mlp.n_outputs - 1]], np.float32)
        zero = tuple(np.ravel(zero_action(self._space)).tolist())
        self._poison_rules = {"random": self._rule(Override(1.0)), "zero": self._rule(Override(1.0, zero))}

        self._table, self._starts = _join_tables(tasks)
        honest = self._rule(Override())
        self._setup = np.zeros((max(tasks) + 1, kernels.OVERRIDES + 2 * len(honest)), np.float32)
        self._constants = np.zeros((max(tasks) + 1, len(first.description.constants)), np.float32)
        for agent, task in tasks.items():
            self._setup[agent, kernels.LIMIT] = min(task.time_limit or math.inf, horizon or math.inf)
            self._setup[agent, kernels.OVERRIDES :] = honest + self._rule(task.override)
            self._constants[agent] = task.description.constants
        self._sensors: np.ndarray | None = None
        if any(task.sensors for task in tasks.values()):
            self._sensors = _sound_sensors(max(tasks) + 1, self._dynamics.n_observations)
            for agent, task in tasks.items():
                for fault in task.sensors:
                    _distort(self._sensors[agent], fault, task)
        self._room = int(np.nan_to_num(self._setup[:, kernels.LIMIT], posinf=limits.ENDLESS_EPISODE).max())
        self._changes_rewards = any(task.reward_changes for task in tasks.values())

    def _rule(self, override: Override) -> list[float]:
        """As `sb3_frl.kernels.heads.override` reads it."""
        if override.action is None:
            return [override.probability, 1.0, *[0.0] * self._dynamics.n_actions]
        return [override.probability, 0.0, *np.subtract(override.action, getattr(self._space, "start", 0))]

    def agents_per_block(self, batch_size: int) -> int:
        n_steps = max(_BLOCK_STEPS, _STEPS_PER_PARAMETER * self._mlp.n_parameters)
        n_steps = min(n_steps, _BLOCK_VALUES // (self._dynamics.n_observations + self._dynamics.n_actions))
        return max(1, max(n_steps // self._room, LANES) // batch_size)

    def _memory(self) -> _Memory:
        if not hasattr(self._threads, "memory"):
            n_inputs, n_actions = self._dynamics.n_observations, self._dynamics.n_actions
            sizes = self._dynamics.n_state, self._constants.shape[1], n_actions, n_inputs
            work = kernels.Work(
                units=aligned_zeros(self._mlp.n_units * LANES),
                setup=aligned_zeros((self._setup.shape[1] + 2 * n_inputs) * LANES),
                moments=aligned_zeros(MOMENT_ROWS * n_inputs * LANES),
                draws=aligned_zeros(LANES),
                deviations=np.zeros(n_actions),
                keys=aligned_zeros(LANES, np.uint64),
                episodes=np.zeros(LANES, np.int64),
                places=np.zeros(LANES, np.int64),
                fresh_episodes=np.zeros(LANES, np.int64),
            )
            self._threads.memory = _Memory(new_lanes(*sizes, self._table), new_lanes(*sizes, self._table), work)
        return self._threads.memory

    def _block(self, agents: Sequence[int], poisons: Mapping[int, Poison], scaling: Scaling | None) -> kernels.Block:
        ids, n_inputs = np.array(agents, np.int64), self._dynamics.n_observations
        setup, sensors = self._setup[ids], None if self._sensors is None else self._sensors[ids]
        for index, poison in [(index, poisons[agent]) for index, agent in enumerate(agents) if agent in poisons]:
            assert poison.is_compilable
            if isinstance(poison.actions, str):
                rule = self._poison_rules[poison.actions]
                setup[index, kernels.OVERRIDES : kernels.OVERRIDES + len(rule)] = rule
            if isinstance(poison.observations, Affine):
                sensors = _sound_sensors(len(ids), n_inputs) if sensors is None else sensors
                _distort(sensors[index], poison.observations, self._tasks[agents[index]])
        if sensors is not None:
            setup = np.hstack([setup, sensors.reshape(len(ids), 2 * n_inputs)])
        if self._mlp.one_hot and (scaling is not None or sensors is not None):
            raise ValueError("The compiled engine cannot scale or shift Discrete observations")
        rows = np.empty((3, 0 if scaling is None else n_inputs), np.float32)
        if scaling is not None:
            rows[0], rows[1], rows[2] = scaling.shift, scaling.gain, scaling.clip
        return kernels.Block(ids, setup, self._constants[ids], self._starts[ids], self._bounds, rows)

    def play(
        self,
        broadcast: Broadcast,
        agents: Sequence[int],
        key: int,
        poisons: Mapping[int, Poison],
        scaling: Scaling | None,
    ) -> Episodes:
        size, block, memory = broadcast.batch_size, self._block(agents, poisons, scaling), self._memory()
        count, n_inputs, n_actions = len(agents) * size, self._dynamics.n_observations, self._dynamics.n_actions
        width, entry = padded(count), self._dynamics.entry()
        values = scratch("tape", self._room * width * (n_inputs + n_actions))
        tape = kernels.Tape(values, np.empty(count, np.int64), n_inputs, n_actions)
        rewards, outcomes = scratch("rewards", self._room * width + LANES), np.zeros(2 * width, np.float32)
        moments = scratch("moments", count * n_inputs * MOMENT_ROWS)
        network, records = (broadcast.parameters, self._mlp.shape), (tape, rewards[:-LANES], outcomes, moments)
        try:
            n_times = kernels.play(entry, *network, np.uint64(key), block, size, *memory, *records)
        except Exception as error:
            del self._threads.memory
            if (episode := _failed_episode(memory)) is None:
                raise
            error.add_note('This was raised in compiled code. With engine="general", Python shows the line.')
            raise EnvError(agents[episode // size]) from error
        if n_times == kernels.NO_ROOM:
            oldest = np.argmax(_row(memory.work.setup, kernels.LENGTH) * _row(memory.live.status, ALIVE))
            refuse_endless(agents[memory.work.episodes[oldest] // size], len(set(map(id, self._tasks.values()))) == 1)
        episodes = Episodes(agents, size, rewards, outcomes, outcomes[width : width + count], n_times, width, tape)
        if scaling is not None:
            episodes.moments = np.empty((len(agents), 2, n_inputs))
            combine(moments, outcomes, size, episodes.moments)
        if self._changes_rewards:
            self._change_rewards(episodes, key)
        return episodes

    def _change_rewards(self, episodes: Episodes, key: int) -> None:
        size, lengths = episodes.batch_size, episodes.by_agent(episodes.lengths)
        for index, agent in enumerate(episodes.agents):
            task, generator = self._tasks[agent], rng.generator(key, "rewards", agent)
            rewards = episodes.values[: int(lengths[index].max()), index * size : (index + 1) * size]
            for depth, wrapper in enumerate(task.reward_changes, start=1):
                rewards[...] = wrapper.change(rewards, generator)
                if depth == task.reported_depth:
                    alive = np.arange(len(rewards), dtype=np.float32)[:, None] < lengths[index]
                    episodes.by_agent(episodes.returns)[index] = np.where(alive, rewards, 0).sum(axis=0)

    def gradients(self, parameters: np.ndarray, episodes: Episodes) -> np.ndarray:
        gradients = np.zeros((len(episodes.agents), len(parameters)), np.float32)
        tile = kernels.Tile(
            units=scratch("units", self._mlp.n_units * kernels.TILE_STRIDE),
            extras=scratch("extras", (1 + self._dynamics.n_actions) * kernels.TILE_STRIDE),
            places=scratch("places", kernels.TILE, np.int64),
            bounds=self._bounds,
            penalty=episodes.penalty,
        )
        steps = episodes.batch_size, episodes.tape, episodes.width, episodes.buffer, episodes.lengths
        kernels.score(parameters, self._mlp.shape, *steps, gradients, tile)
        return gradients

    def steps(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """The network's inputs (steps, F) and the actions (steps, C), in the order of ``values[alive()]``."""
        lengths, n_inputs = episodes.lengths[: len(episodes.agents) * episodes.batch_size], episodes.tape.n_inputs
        steps = np.empty((int(lengths.sum(dtype=np.float64)), n_inputs + episodes.tape.n_actions), np.float32)
        kernels.unwind(episodes.tape, episodes.n_times, lengths, steps)
        return steps[:, :n_inputs].copy(), steps[:, n_inputs:]

    def log_probs(self, candidates: Sequence[np.ndarray], episodes: Episodes) -> np.ndarray:
        inputs, actions = self.steps(episodes)
        outputs = np.array([self._mlp.outputs(parameters, inputs) for parameters in candidates])
        if not self._discrete:
            log_std = np.array(candidates)[:, None, : self._mlp.n_outputs]
            return (-0.5 * np.square((actions - outputs) * np.exp(-log_std)) - log_std).sum(axis=2)
        if self._mlp.n_outputs == 2:
            against = (outputs[..., 0] - outputs[..., 1]) * (2 * actions[:, 0] - 1)
            return -np.maximum(against, 0) - np.log(1 + np.exp(-np.abs(against)))
        logits = np.moveaxis(outputs, 2, 0).copy()  # NumPy is slow along a short last axis
        logits -= logits.max(axis=0)
        return np.take_along_axis(logits, actions.T[None].astype(np.intp), 0)[0] - np.log(np.exp(logits).sum(axis=0))

    def warm_up(self) -> None:
        """Load the kernels by playing no episodes, so that no env can fail here."""
        parameters = np.zeros(self._mlp.n_parameters, np.float32)
        scaling = None if self._mlp.one_hot else Scaling(np.zeros(1), np.ones(1), math.inf)
        self.gradients(parameters, self.play(Broadcast(0, 0, (), parameters), [], 0, {}, scaling))

    def close(self) -> None:
        pass


def _row(array: np.ndarray, index: int) -> np.ndarray:
    return array.reshape(-1, LANES)[index]


def _failed_episode(memory: _Memory) -> int | None:
    """The episode in which the env raised, if it did."""
    for lanes, episodes in ((memory.live, memory.work.episodes), (memory.fresh, memory.work.fresh_episodes)):
        for lane in _row(lanes.status, BUSY).nonzero()[0]:
            return int(episodes[lane])
    return None

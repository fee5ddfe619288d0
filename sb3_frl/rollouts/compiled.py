"""The compiled engine: CartPole and InvertedPendulum with an MLP, entirely in kernels."""

from collections.abc import Mapping, Sequence

import numpy as np

from sb3_frl import rng
from sb3_frl.attacks.poison import Poison
from sb3_frl.federation.messages import Broadcast, Scaling
from sb3_frl.kernels import episodes as kernels
from sb3_frl.kernels.buffers import scratch
from sb3_frl.kernels.dynamics import CARTPOLE
from sb3_frl.kernels.simd import LANES
from sb3_frl.policies.mlp import Mlp
from sb3_frl.rollouts.episodes import Episodes, padded
from sb3_frl.rollouts.tasks import Task

_BLOCK_STEPS = 128_000
_OVERRIDES: dict[object, tuple[float, float, float]] = {
    "random": (1.0, 1.0, 0.0),
    "zero": (1.0, 0.0, 0.0),
    None: (0.0, 0.0, 0.0),
}


class CompiledEngine:
    """`tasks` has one entry for each agent, all of one kind. Thread-safe."""

    def __init__(self, mlp: Mlp, tasks: Mapping[int, Task], horizon: int | None) -> None:
        self._mlp, self._tasks = mlp, tasks
        self._kind = next(iter(tasks.values())).kind
        self._columns = np.zeros((kernels.SETUP_ROWS, max(tasks) + 1), np.float32)
        for agent, task in tasks.items():
            self._columns[kernels.HORIZON, agent] = min(limit for limit in (task.time_limit, horizon) if limit)
            self._columns[kernels.PHYSICS : kernels.PHYSICS + len(task.physics), agent] = task.physics
            self._columns[kernels.ENV_OVERRIDE : kernels.ENV_OVERRIDE + 3, agent] = task.override
        self._horizon = int(self._columns[kernels.HORIZON].max())
        self._changes_rewards = any(task.reward_changes for task in tasks.values())

    def agents_per_block(self, batch_size: int) -> int:
        return max(1, max(_BLOCK_STEPS // self._horizon, LANES) // batch_size)

    def _setup(self, ids: np.ndarray, batch_size: int, width: int, poisons: Mapping[int, Poison]) -> np.ndarray:
        columns = self._columns[:, ids]
        if poisons:
            overrides = [_OVERRIDES[poisons[agent].actions if agent in poisons else None] for agent in ids.tolist()]
            columns[kernels.AGENT_OVERRIDE : kernels.AGENT_OVERRIDE + 3] = np.transpose(overrides)
        setup = columns.take(np.arange(width) // batch_size, axis=1, mode="clip")
        setup[kernels.HORIZON, len(ids) * batch_size :] = 0
        return setup.ravel()

    def play(
        self,
        broadcast: Broadcast,
        agents: Sequence[int],
        key: int,
        poisons: Mapping[int, Poison],
        scaling: Scaling | None,
    ) -> Episodes:
        ids, size = np.array(agents, np.int64), broadcast.batch_size
        count = len(ids) * size
        width = padded(count)
        tape = scratch("tape", self._horizon * width * kernels.TAPE_ROWS)
        rewards = scratch("rewards", self._horizon * width + LANES)
        outcomes = np.empty(2 * width, np.float32)
        n_times = kernels.play(
            self._kind,
            broadcast.parameters,
            self._mlp.shape,
            np.uint64(key),
            ids,
            size,
            self._setup(ids, size, width, poisons),
            tape,
            rewards[:-LANES],
            outcomes,
            scratch("units", self._mlp.n_units * LANES),
            scratch("draws", LANES),
            scratch("keys", LANES, np.uint64),
        )
        episodes = Episodes(agents, size, rewards, outcomes, outcomes[width : width + count], n_times, width, tape)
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
                    episodes.by_agent(episodes.returns)[index] = (rewards * alive).sum(axis=0)

    def gradients(self, parameters: np.ndarray, episodes: Episodes) -> np.ndarray:
        gradients = np.zeros((len(episodes.agents), len(parameters)), np.float32)
        kernels.score(
            self._kind,
            parameters,
            self._mlp.shape,
            episodes.batch_size,
            episodes.tape,
            episodes.width,
            episodes.buffer,
            episodes.lengths,
            gradients,
            scratch("units", self._mlp.n_units * kernels.TILE_STRIDE),
            scratch("extras", 2 * kernels.TILE_STRIDE),
        )
        return gradients

    def steps(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """The observations (steps, 4) and actions (steps,), in the order of ``values[alive()]``."""
        count = len(episodes.agents) * episodes.batch_size
        n_steps = int(episodes.lengths[:count].sum(dtype=np.float64))
        observations, actions = np.empty((n_steps, 4), np.float32), np.empty(n_steps, np.float32)
        lengths = episodes.lengths[:count]
        kernels.unwind(episodes.tape, self._horizon, episodes.n_times, lengths, observations, actions)
        return observations, actions

    def log_probs(self, candidates: Sequence[np.ndarray], episodes: Episodes) -> np.ndarray:
        observations, actions = self.steps(episodes)
        outputs = np.array([self._mlp.outputs(parameters, observations) for parameters in candidates])
        if self._kind == CARTPOLE:
            against = (outputs[..., 0] - outputs[..., 1]) * (2 * actions - 1)
            return -np.maximum(against, 0) - np.log(1 + np.exp(-np.abs(against)))
        log_std = np.array([parameters[:1] for parameters in candidates])
        return -0.5 * np.square((actions - outputs[..., 0]) * np.exp(-log_std)) - log_std

    def warm_up(self) -> None:
        parameters = np.zeros(self._mlp.n_parameters, np.float32)
        self.gradients(parameters, self.play(Broadcast(0, 0, (), parameters), [next(iter(self._tasks))], 0, {}, None))

    def close(self) -> None:
        pass

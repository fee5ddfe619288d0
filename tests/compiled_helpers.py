"""Driving a compiled env or the compiled engine directly, and a `CompiledEnv` with any spaces."""

from typing import ClassVar

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_frl.envs.compiled_env import CompiledEnv
from sb3_frl.federation.messages import Broadcast
from sb3_frl.kernels import lanes as kernels
from sb3_frl.kernels.simd import LANES
from sb3_frl.policies.actors import MlpPolicy
from sb3_frl.policies.mlp import as_mlp
from sb3_frl.rollouts.compiled import CompiledEngine
from sb3_frl.rollouts.tasks import as_task


class Stepper:
    """LANES episodes of one description. `state`, `action`, `observation` and `alive` are views, lanes first."""

    def __init__(self, description, seed=0):
        dynamics, self._generator = description.dynamics, np.random.default_rng(seed)
        sizes = dynamics.n_state, len(description.constants), dynamics.n_actions, dynamics.n_observations
        self.lanes, self._entry = kernels.new_lanes(*sizes, description.table), dynamics.entry()
        self.state, constants, self.action, self.observation, self._status = (
            array.reshape(-1, LANES).T for array in self.lanes[:5]
        )
        constants[...] = description.constants
        self.alive = self._status[:, kernels.ALIVE]

    def reset(self):
        self.lanes.keys[...] = self._generator.integers(2**64, size=LANES, dtype=np.uint64)
        self.alive[...] = 1
        kernels.advance(self._entry, self.lanes, kernels.RESET)
        return self.observation.copy()

    def step(self, actions):
        """The observations, rewards and terminations."""
        self.action[...] = np.reshape(actions, (LANES, -1))
        kernels.advance(self._entry, self.lanes, kernels.STEP)
        return self.observation.copy(), self._status[:, kernels.REWARD].copy(), self._status[:, kernels.TERMINATED] > 0


def policy_for(env, **network):
    with th.random.fork_rng():
        th.manual_seed(0)
        network = {"net_arch": [8], "uniform_init": True} | network
        return MlpPolicy(env.observation_space, env.action_space, lambda _: 0.0, **network)


class Player:
    """The compiled engine for one env per agent."""

    def __init__(self, envs, horizon=None, **network):
        self.policy = policy_for(envs[0], **network)
        mlp, self._flat = as_mlp(self.policy)
        self.engine, self._agents = CompiledEngine(mlp, dict(enumerate(map(as_task, envs))), horizon), range(len(envs))

    @property
    def parameters(self):
        return self._flat.read()

    def play(self, batch_size, agents=None, poisons=None, scaling=None, key=0):
        """The episodes, and each step's input, action and episode."""
        broadcast = Broadcast(0, 0, (), self.parameters, batch_size=batch_size)
        episodes = self.engine.play(broadcast, agents or self._agents, key, poisons or {}, scaling)
        return episodes, *self.engine.steps(episodes), episodes.alive().nonzero()[1]


class Echo(CompiledEnv):
    """Observes noise of some size around `level`, then the step's number. It pays the sum of the action it got."""

    state_variables: ClassVar = {"t": int}
    max_episode_steps = 40
    level, spread, stop = 0.0, 1.0, 0.1

    def __init__(self, action_space, n_features=3, **constants):
        super().__init__(**constants)
        self.action_space, self.observation_space = action_space, spaces.Box(-np.inf, np.inf, (n_features,))
        self.n_features = n_features

    def on_reset(self):
        pass

    def on_step(self, action):
        self.t += 1
        return np.sum(action), self.np_random.random() < self.stop

    def observe(self):
        values = np.full(self.n_features, float(self.t))
        for i in range(self.n_features - 1):
            values[i] = self.level + self.spread * (self.np_random.random() - 0.5)
        return values

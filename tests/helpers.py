"""Small environments and shortcuts that several test files use."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_frl import FedPG

SMALL = {"n_agents": 6, "batch_size": 4, "n_rounds": 2, "seed": 0, "n_workers": 1, "policy_kwargs": {"net_arch": [8]}}


def small(env="CartPole-v1", policy="MlpPolicy", **overrides):
    agents = {"n_agents": None} if isinstance(env, list) else {}
    return FedPG(policy, env, **SMALL | agents | overrides)


def weights(model):
    return np.concatenate([policy.parameters_to_vector() for policy in model.policies])


class Guess(gym.Env):
    """Pays for actions near a target. Its observations are noise."""

    def __init__(self, action_space=None, observation_space=None, target=1, length=3):
        self.action_space = action_space or spaces.Discrete(3)
        self.observation_space = observation_space or spaces.Box(-1, 1, (2,))
        self.target, self.length = target, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        reward = -float(np.abs(np.asarray(action, float) - self.target).sum())
        return self.observation_space.sample(), reward, self.t == self.length, False, {}


class Failing(gym.Wrapper):
    """Raises, exits or hangs in `step` for as long as the file `switch` exists."""

    def __init__(self, env, how, switch):
        super().__init__(env)
        self.how, self.switch = how, Path(switch)

    def step(self, action):
        if self.switch.exists():
            if self.how == "exit":
                os._exit(1)
            if self.how == "hang":
                time.sleep(600)
            raise OSError("the sensor is unplugged")
        return self.env.step(action)


def failing(how, switch):
    return lambda: Failing(gym.make("CartPole-v1"), how, switch)

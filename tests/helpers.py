"""Small environments and shortcuts that several test files use."""

import concurrent.futures
import contextlib
import os
import subprocess
import sys
import time
import types
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_frl import Federated, FedPG
from sb3_frl.policies.masks import value_counts

FIXTURES = Path(__file__).parent / "fixtures"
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


class OneSimulator(gym.Env):
    """Talks to a simulator of which a process has one. Its episodes last 48 steps."""

    observation_space, action_space, clock = spaces.Box(-1, 1, (1,)), spaces.Discrete(2), 0

    def __init__(self, noisy=False):
        self.noisy = noisy

    def reset(self, *, seed=None, options=None):
        OneSimulator.clock = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        OneSimulator.clock += 1
        reward = float(action) + self.noisy * np.random.default_rng().normal()
        return np.zeros(1, np.float32), reward, OneSimulator.clock >= 48, False, {}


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
                self.switch.with_suffix(".hanging").touch()
                time.sleep(600)
            raise OSError("the sensor is unplugged")
        return self.env.step(action)


def failing(how, switch):
    return lambda: Failing(gym.make("CartPole-v1"), how, switch)


@contextlib.contextmanager
def time_flies(switch):
    """The workers' clock jumps by an hour when all that it waits for is a `Failing` env that hangs."""
    hanging, jumps = Path(switch).with_suffix(".hanging"), []

    def wait(futures, *arguments):
        if len(futures) == 1 and hanging.exists():
            hanging.unlink()
            jumps.append(3600)
        return concurrent.futures.wait(futures, *arguments)

    clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + sum(jumps))
    with mock.patch.multiple("sb3_frl.transports.pool", wait=wait, time=clock):
        yield


OFF_POLICY = {"learning_starts": 8, "batch_size": 8, "buffer_size": 500}
CASES = {
    PPO: ("CartPole-v1", {"n_steps": 32, "batch_size": 32, "n_epochs": 2}),
    A2C: ("CartPole-v1", {"n_steps": 8}),
    DQN: ("CartPole-v1", OFF_POLICY),
    SAC: ("Pendulum-v1", OFF_POLICY | {"train_freq": 8}),
    TD3: ("Pendulum-v1", OFF_POLICY | {"train_freq": 8, "action_noise": NormalActionNoise(np.zeros(1), np.ones(1))}),
}


def federated(algorithm=PPO, env=None, **overrides):
    options = {
        "n_agents": None if isinstance(env, list) else 3,
        "n_rounds": 2,
        "local_steps": 32,
        "seed": 0,
        "n_workers": 1,
    }
    options |= {"policy_kwargs": {"net_arch": [8]}, "algorithm_kwargs": CASES[algorithm][1], "device": "cpu"}
    return Federated("MlpPolicy", env or CASES[algorithm][0], algorithm, **options | overrides)


def site_learners(model):
    return [site.learner for site in model.environment.sites.program.sites.values()]


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # workers need not load it

    events = EventAccumulator(str(folder)).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def with_scaling(model):
    """Skip the first round, in which the policy sees nothing. Its input is then 2 (observation + 0.01)."""
    for learner in model.learners if model.normalizes else []:
        learner.set_scaling(np.float32([[-0.01], [2], [1e6]]).repeat(learner.scaling()[0].shape[1], axis=1), 1)
    return model


def by_hand(server, site, n_rounds, change=lambda reply: reply):
    for _ in range(n_rounds):
        replies = [site.reply(broadcast, agent) for broadcast in server.broadcast() for agent in broadcast.agents]
        assert {server.submit(change(reply)) for reply in reversed(replies)} == {"accepted"}
        server.finish_round()
    return server


def living(group):
    """The processes of a group that are not zombies."""
    lines = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True).stdout.splitlines()
    return [line for line in lines if int(line.split()[0]) == group and "Z" not in line]


def wait_until(condition):
    give_up = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


def start(*arguments):
    """Start the command as a terminal would: in a group of its own, and with Ctrl-C not ignored."""
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import sb3_frl.cli as c; c.main()"
    )
    return subprocess.Popen(
        [sys.executable, "-c", script, *arguments], process_group=0, stderr=subprocess.PIPE, text=True
    )


class Scored(Guess):
    """Its last ``info`` has `is_success` if the last action was right, and the `cost` of the episode."""

    def reset(self, **kwargs):
        self.cost = 0.0
        return super().reset(**kwargs)

    def step(self, action):
        observation, reward, done, cut, _ = super().step(action)
        self.cost -= reward
        return observation, reward, done, cut, {"is_success": np.bool_(reward == 0), "cost": self.cost, "note": "text"}


def scored(target=1):
    return Monitor(Scored(target=target), info_keywords=("cost", "note"))


class Reach(gym.Env):
    """A goal env: walk to a point on a line within 5 steps."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(
        {key: spaces.Box(-9, 9, (1,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x, self.goal = 0, np.zeros(1, np.float32), self.np_random.uniform(-2, 2, 1).astype(np.float32)
        return self.seen(), {}

    def seen(self):
        return {"observation": self.x.copy(), "achieved_goal": self.x.copy(), "desired_goal": self.goal.copy()}

    def compute_reward(self, achieved, desired, info):
        return -(np.abs(achieved - desired).sum(axis=-1) > 0.3).astype(np.float32)

    def step(self, action):
        self.t, self.x = self.t + 1, self.x + action
        return self.seen(), float(self.compute_reward(self.x, self.goal, {})), False, self.t == 5, {"cost": 1.0}


def masked_cartpole():
    from sb3_contrib.common.wrappers import ActionMasker

    return ActionMasker(gym.make("CartPole-v1"), lambda _: [True, True])


CONTRIB = {
    "TQC": CASES[SAC],
    "CrossQ": CASES[SAC],
    "TRPO": ("CartPole-v1", {"n_steps": 32, "batch_size": 32, "n_critic_updates": 1, "cg_max_steps": 2}),
    "QRDQN": ("CartPole-v1", OFF_POLICY | {"train_freq": 8}),
    "RecurrentPPO": ("CartPole-v1", {"n_steps": 32, "batch_size": 32, "n_epochs": 1}),
    "MaskablePPO": (masked_cartpole, CASES[PPO][1]),
}


def contrib(name, **overrides):
    recurrent = name == "RecurrentPPO"
    options = {"n_agents": 3, "n_rounds": 2, "local_steps": 32, "seed": 0, "n_workers": 1, "device": "cpu"}
    options["policy_kwargs"] = {"net_arch": [8]} | ({"lstm_hidden_size": 4} if recurrent else {})
    env, arguments = CONTRIB[name]
    return Federated("MlpLstmPolicy" if recurrent else "MlpPolicy", env, name, arguments, **options | overrides)


class Blocked(Guess):
    """Like `Guess`, but in each step other actions are forbidden, and taking one raises."""

    def _masked(self, result):
        counts = value_counts(self.action_space)
        self.parts = [self.np_random.permutation(count) > self.np_random.integers(-1, count - 1) for count in counts]
        return result

    def action_masks(self):
        return np.concatenate(self.parts).tolist()

    def reset(self, **kwargs):
        return self._masked(super().reset(**kwargs))

    def step(self, action):
        indices = np.ravel(action - getattr(self.action_space, "start", 0)).astype(int)
        assert all(part[index] for part, index in zip(self.parts, indices, strict=True)), "forbidden"
        return self._masked(super().step(action))


def trained_under_vec_normalize(algorithm=PPO, env=None, policy="MlpPolicy", normalize=(), **options):
    """Some of its observations are clipped."""
    make = env or (lambda: Guess(spaces.Box(-1, 1, (1,)), spaces.Box(280, 300, (2,))))
    venv = VecNormalize(DummyVecEnv([make] * 2), clip_obs=1.2, **dict(normalize))
    options = (
        ({"n_steps": 8, "batch_size": 8} if algorithm is PPO else {}) | {"policy_kwargs": {"net_arch": [8]}} | options
    )
    return algorithm(policy, venv, seed=0, **options).learn(16)

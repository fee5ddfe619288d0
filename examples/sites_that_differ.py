"""Ten sites with different poles train one PPO policy. Three of them flip the sign of their updates."""

import argparse
import functools

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO

from sb3_frl import Federated
from sb3_frl.wrappers import Physics

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1_000_000)
steps = parser.parse_args().steps


def make_site(length: float) -> gym.Env:
    return Physics(gym.make("CartPole-v1"), length=length)


lengths = np.linspace(0.3, 1.0, 10)
model = Federated(
    "MlpPolicy",
    [functools.partial(make_site, length) for length in lengths],
    algorithm=PPO,
    algorithm_kwargs={"n_steps": 128, "batch_size": 512, "n_epochs": 6, "gae_lambda": 1.0, "learning_rate": 3e-3},
    envs_per_site=16,
    momentum=0.6,
    server_learning_rate="lin_1.5",
    attack="sign_flip",
    seed=0,
).learn(steps, progress_bar=True)

for agent, (length, reward) in enumerate(zip(lengths, model.evaluate_sites(), strict=True)):
    print(f"site {agent}, pole {length:.2f}: {reward:5.1f}{' (attacker)' if agent in model.byzantine else ''}")

"""Ten sites with different poles train one PPO policy. Three of them flip the sign of their updates."""

import argparse
import functools

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO

from sb3_frl import Federated
from sb3_frl.wrappers import Physics

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=600_000)
steps = parser.parse_args().steps


def make_site(length: float) -> gym.Env:
    return Physics(gym.make("CartPole-v1"), length=length)


lengths = np.linspace(0.3, 1.0, 10)
model = Federated(
    "MlpPolicy",
    [functools.partial(make_site, length) for length in lengths],
    algorithm=PPO,
    algorithm_kwargs={"n_steps": 256, "batch_size": 256, "learning_rate": 1e-3},
    momentum=0.5,
    attack="sign_flip",
    seed=0,
).learn(steps, progress_bar=True)

for agent, (length, reward) in enumerate(zip(lengths, model.evaluate_sites(), strict=True)):
    print(f"site {agent}, pole {length:.2f}: {reward:5.1f}{' (attacker)' if agent in model.byzantine else ''}")

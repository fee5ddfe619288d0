"""Whether the units of observations matter."""

import functools
import math

import common
import gymnasium as gym
import numpy as np
from common import header, row
from gymnasium import spaces

from sb3_frl import CompiledEnv, Federated, FedPG, evaluate
from sb3_frl.envs.heating import Heating, heating_sites

SCALE, OFFSET = np.array([1000, 0.01, 50, 3]), np.array([293, -5, 120, 0])
SEEDS = range(5)


class SwingUp(CompiledEnv):
    """Pendulum's dynamics, seen in any units."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(-2, 2, (1,))
    max_episode_steps, state_variables = 200, {"angle": float, "spin": float}
    scale, offset = np.ones(3), np.zeros(3)

    def on_reset(self):
        self.angle, self.spin = self.np_random.uniform(-math.pi, math.pi), self.np_random.uniform(-1, 1)

    def on_step(self, action):
        cost = ((self.angle + math.pi) % (2 * math.pi) - math.pi) ** 2 + 0.1 * self.spin**2 + 0.001 * action[0] ** 2
        self.spin = min(max(self.spin + 0.05 * (15 * math.sin(self.angle) + 3 * action[0]), -8.0), 8.0)
        self.angle += 0.05 * self.spin
        return -cost, False

    def observe(self):
        a, b = self.scale, self.offset
        return math.cos(self.angle) * a[0] + b[0], math.sin(self.angle) * a[1] + b[1], self.spin * a[2] + b[2]


def summary(scores):
    return f"{np.mean(scores):.1f} ({np.min(scores):.1f} to {np.max(scores):.1f})"


def pendulum():
    def score(seed, units, **options):
        model = FedPG("MlpPolicy", SwingUp(**units), seed=seed, **common.WIDE, **options).learn()
        return evaluate(model, SwingUp(**units), 50)

    header("FedPG, a pendulum", "clean", "rescaled and shifted", "the same, not normalised")
    other = {"scale": SCALE[:3].astype(float), "offset": OFFSET[:3].astype(float)}
    for attack in (None, "normalized"):
        cases = [({}, None), (other, None), (other, False)]
        scores = [[score(s, units, attack=attack, normalize_observations=on) for s in SEEDS] for units, on in cases]
        row(attack or "no attack", *map(summary, scores))


class Rescaled(Heating):
    """Temperatures from 293 K in tens, prices from 250 in hundreds, and the time in days."""

    observation_space = spaces.Box(-np.inf, np.inf, (8,))

    def observe(self):
        time = self.quarter / 4 % 24
        now, soon = int(time), int(time + 2) % 24
        return (
            (self.air - 293) / 10,
            (self.walls - 293) / 10,
            (self.outside - 293) / 10,
            (self.prices[now] - 250) / 100,
            (self.prices[soon] - 250) / 100,
            time / 24,
            (self.comfort[now] - 293) / 10,
            (self.comfort[soon] - 293) / 10,
        )


def heating():
    def score(sites, **options):
        return FedPG("MlpPolicy", sites, **common.WIDE, **options).learn().evaluate_sites().mean()

    raw = heating_sites(8)
    clean = [Rescaled(heat_loss=site.heat_loss, climate=site.climate, prices=site.prices) for site in raw]
    header("FedPG, 8 houses", "scaled by hand", "raw units", "the same, not normalised")
    for attack in (None, "normalized"):
        cases = [(clean, None), (raw, None), (raw, False)]
        scores = [
            [score(sites, seed=s, attack=attack, normalize_observations=on) for s in SEEDS] for sites, on in cases
        ]
        row(attack or "no attack", *map(summary, scores))


def ppo():
    def pole(scale, offset):
        space = spaces.Box(-np.inf, np.inf, (4,))
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x * scale + offset, space)

    def score(seed, units, on):
        make, arguments = functools.partial(pole, *units), {"n_steps": 64, "batch_size": 256, "gae_lambda": 1.0}
        options = {
            "n_agents": 5,
            "envs_per_site": 16,
            "learning_rate": 3e-3,
            "n_rounds": 15,
            "attack": "sign_flip",
            "aggregator": common.WIDE["aggregator"],
        }
        model = Federated("MlpPolicy", make, "PPO", arguments, seed=seed, normalize_observations=on, **options)
        return evaluate(model.learn(), make)

    header("Federated PPO, CartPole", "clean", "rescaled and shifted", "the same, not normalised")
    cases = [((1, 0), None), ((SCALE, OFFSET), None), ((SCALE, OFFSET), False)]
    row("sign_flip", *(summary([score(seed, *case) for seed in SEEDS[:3]]) for case in cases))


if __name__ == "__main__":
    common.main(__doc__, [pendulum, heating, ppo])

"""The figures of docs/health.md, and the backdoor's in docs/attacks.md. All have 100 rounds of FedPG's defaults."""

import functools
import logging

import common
import gymnasium as gym
import numpy as np

from sb3_frl import FedPG, attack_success, evaluate
from sb3_frl.envs.heating import Thermostat, heating_sites
from sb3_frl.wrappers import OffsetSensor, Physics, ScaledSensor, StuckSensor

SEEDS = range(10, 20)
BACKDOORS = [("CartPole-v1", 0), ("Pendulum-v1", 0.0), ("Pendulum-v1", 2.0)]
#: Of the air's temperature.
FAULTS = {
    "stuck at 293 K": functools.partial(StuckSensor, index=0, value=293.0),
    "3 K too high": functools.partial(OffsetSensor, index=0, offset=3.0),
    "in Rankine": functools.partial(ScaledSensor, index=0, scale=1.8),
}


def train(env, seed, **arguments):
    return FedPG("MlpPolicy", env, seed=seed, n_workers=1, **arguments).learn()


def named(model):
    return {site["agent"] for site in model.health() if site["suspect"]}


def false_alarms():
    sites = [functools.partial(gym.make, "Pendulum-v1", g=g) for g in np.linspace(8.5, 11.5, 30)]
    print(f"Honest agents named: {sum(len(named(train(sites, seed))) for seed in SEEDS)} of {30 * len(SEEDS)}")


def faults():
    """Two of eight houses, drawn for each seed, have the fault. Rewards are those of the other six."""
    common.header("fault", "reward", "lowest run", "thermostat", "faulty sites named", "others named")
    for label, fault in FAULTS.items():
        runs = []
        for seed in SEEDS:
            faulty, houses = set(np.random.default_rng(seed).choice(8, 2, replace=False)), heating_sites(8)
            model = train([fault(house) if i in faulty else house for i, house in enumerate(houses)], seed)
            sound = [house for i, house in enumerate(houses) if i not in faulty]
            rewards = [np.mean([evaluate(player, house, 3) for house in sound]) for player in (model, Thermostat())]
            runs.append([*rewards, len(named(model) & faulty), len(named(model) - faulty)])
        ours, thermostat, found, wronged = np.transpose(runs)
        rewards = (f"{value:.2f}" for value in (ours.mean(), ours.min(), thermostat.mean()))
        common.row(label, *rewards, f"{found.sum():.0f} of {2 * len(runs)}", f"{wronged.sum():.0f} of {6 * len(runs)}")


def backdoor():
    common.header("env", "target", "against `fedavg`", "against the default", "a clean model")
    clean = {env: [train(env, seed) for seed in SEEDS] for env in dict(BACKDOORS)}
    for env, target in BACKDOORS:
        options = {"trigger": {0: 10.0}, "target": target}
        attacked = functools.partial(train, env, attack="backdoor", attack_kwargs=options)
        groups = [[attacked(seed, aggregator="fedavg") for seed in SEEDS[:3]], map(attacked, SEEDS), clean[env]]
        rates = [np.mean([attack_success(model, n_episodes=3, **options) for model in group]) for group in groups]
        common.row(env, target, *(f"{rate:.0%}" for rate in rates))


def poles():
    common.header("seed", "worst site, shared policy", "worst site, personal policy", "sites that kept their own")
    sites = [Physics(gym.make("CartPole-v1"), length=length) for length in [0.5] * 24 + [3.0] * 6]
    for seed in SEEDS[:5]:
        model = train(sites, seed)
        policies = model.personalize()
        worst = min(evaluate(policy, site) for policy, site in zip(policies, sites, strict=True))
        kept = sum(policy.personalization.kept for policy in policies)
        common.row(seed, f"{model.evaluate_sites().min():.0f}", f"{worst:.0f}", kept)


if __name__ == "__main__":
    logging.getLogger("sb3_frl").setLevel(logging.ERROR)
    common.main(__doc__, [false_alarms, faults, backdoor, poles])

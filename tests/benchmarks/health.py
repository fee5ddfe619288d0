"""The figures of docs/health.md, and the backdoor's in docs/attacks.md. All have 30 agents and 100 rounds."""

import functools
import logging

import common
import gymnasium as gym
import numpy as np

from sb3_frl import FedPG, attack_success, evaluate
from sb3_frl.aggregators import DEFAULT_AGGREGATOR
from sb3_frl.wrappers import Physics

SEEDS = range(3)
ATTACKS = ["sign_flip", "random_noise", "reward_flip", "normalized", "drift"]
BACKDOORS = {"CartPole-v1": {"trigger": {0: 10.0}, "target": 0}, "Pendulum-v1": {"trigger": {0: 10.0}, "target": 1.0}}


def train(env, seed, aggregator=DEFAULT_AGGREGATOR, **arguments):
    return FedPG("MlpPolicy", env, seed=seed, aggregator=aggregator, n_workers=1, **arguments).learn()


def named(model):
    return {site["agent"] for site in model.health() if site["suspect"]}


def each(values, form=".0f"):
    return ", ".join(format(value, form) for value in values)


def attackers():
    common.header("attack", "attackers named", "honest agents named", "test reward")
    for attack in ATTACKS:
        models = [train("Pendulum-v1", seed, attack=attack) for seed in SEEDS]
        caught = [len(named(model) & set(model.byzantine)) for model in models]
        wronged = [len(named(model) - set(model.byzantine)) for model in models]
        common.row(attack, each(caught), each(wronged), each(map(evaluate, models)))


def false_alarms():
    sites = [functools.partial(gym.make, "Pendulum-v1", g=g) for g in np.linspace(8.5, 11.5, 30)]
    print("Honest agents named:", each(len(named(train(sites, seed))) for seed in SEEDS))


def backdoor():
    common.header("env", "rule", "success", "a clean model's", "test reward", "a clean model's")
    for env, options in BACKDOORS.items():
        for rule in ("fedavg", DEFAULT_AGGREGATOR):
            attacked = [train(env, seed, rule, attack="backdoor", attack_kwargs=options) for seed in SEEDS]
            both = attacked, [train(env, seed, rule) for seed in SEEDS]
            rates = [each((attack_success(model, **options) for model in models), ".0%") for models in both]
            common.row(env, rule, *rates, *(each(map(evaluate, models)) for models in both))


def poles():
    common.header("seed", "worst site, shared policy", "worst site, personal policy", "sites that kept their own")
    sites = [Physics(gym.make("CartPole-v1"), length=length) for length in [0.5] * 24 + [3.0] * 6]
    for seed in SEEDS:
        model = train(sites, seed)
        policies = model.personalize()
        worst = min(evaluate(policy, site) for policy, site in zip(policies, sites, strict=True))
        kept = sum(policy.personalization.kept for policy in policies)
        common.row(seed, f"{model.evaluate_sites().min():.0f}", f"{worst:.0f}", kept)


if __name__ == "__main__":
    logging.getLogger("sb3_frl").setLevel(logging.ERROR)
    common.main(__doc__, [attackers, false_alarms, backdoor, poles])

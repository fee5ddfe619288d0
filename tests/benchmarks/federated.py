"""How well and how fast `Federated` trains."""

import functools

import common
import gymnasium as gym
import numpy as np
from common import header, row, seconds
from stable_baselines3 import PPO, SAC

from sb3_frl import Federated, FedPG, evaluate
from sb3_frl.algorithms import configs
from sb3_frl.envs.heating import heating_sites
from sb3_frl.policies.isolation import one_thread
from sb3_frl.wrappers import Physics

PPO_ARGUMENTS = {"n_steps": 256, "batch_size": 256, "learning_rate": 1e-3}
PPO_ON_HOUSES = {
    "envs_per_site": 16,
    "learning_rate": 3e-3,
    "algorithm_kwargs": {"n_steps": 96, "batch_size": 512, "n_epochs": 6},
}


def pole(length):
    return Physics(gym.make("CartPole-v1"), length=length)


def one_site():
    """The mean return of the last 100 training episodes, and its range over 5 seeds."""

    def recent_return(model):
        return np.mean([episode["r"] for episode in model.learn(4096, reset_num_timesteps=False).ep_info_buffer])

    header("steps", "PPO", "one site with `fedavg`")
    curves = []
    for seed in range(5):
        plain = PPO("MlpPolicy", "CartPole-v1", seed=seed, device="cpu", **PPO_ARGUMENTS)
        site = Federated("MlpPolicy", "CartPole-v1", PPO, PPO_ARGUMENTS, n_agents=1, aggregator="fedavg", seed=seed)
        with one_thread():
            curves.append([[recent_return(plain), recent_return(site)] for _ in range(4)])
    for stage, rewards in enumerate(np.transpose(curves, (1, 2, 0)), start=1):
        row(f"{4096 * stage:,}", *(f"{each.mean():.0f} ({each.min():.0f} to {each.max():.0f})" for each in rewards))


def poles():
    """`federated_ppo` was tuned on seeds from 100 up."""
    header("attack", "seed", "mean over the sites", "worst site")
    sites = [functools.partial(pole, length) for length in np.linspace(0.3, 1.0, 10)]
    settings = configs.entry("federated_ppo", "CartPole-v1")
    policy, steps = settings.pop("policy"), settings.pop("n_timesteps")
    cases = [{"attack": attack, "seed": seed} for seed, attack in enumerate(("normalized", "adaptive"))]
    for case in cases:
        model = Federated(policy, sites, **settings, **case)
        rewards = model.learn(float(steps)).evaluate_sites()
        model.close()
        row(model.attack, model.seed, f"{rewards.mean():.1f}", f"{rewards.min():.1f}")


def pendulum():
    header("attack, 2 of 7 sites", "test reward over 50 episodes")
    model = Federated.from_config("federated_sac", "Pendulum-v1", n_agents=7, attack="normalized", seed=0).learn()
    row(model.attack, f"{evaluate(model, n_episodes=50):.1f}")


def heating():
    """What the defence costs where nobody attacks."""
    header("aggregator", "mean over 8 houses")
    for aggregator in ("history", "fedavg"):
        model = Federated("MlpPolicy", heating_sites(8), **PPO_ON_HOUSES, aggregator=aggregator, n_rounds=30, seed=0)
        row(aggregator, f"{model.learn().evaluate_sites(5).mean():.2f}")


def overhead():
    """On one core, the time of a round against the time inside the sites' own ``learn()``; then on all cores."""
    header("algorithm", "ms a round on one core", "added by federation", "speed-up on all cores")
    for config, env, base in [("federated_ppo", "CartPole-v1", PPO), ("federated_sac", "Pendulum-v1", SAC)]:
        inside = [0.0]

        class Timed(base):
            def learn(self, *arguments, inside=inside, **keywords):
                inside[0] += seconds(functools.partial(super().learn, *arguments, **keywords))

        options = {"n_agents": 4, "n_rounds": 2, "seed": 0}
        model = Federated.from_config(config, env, algorithm=Timed, n_workers=1, **options).learn()
        inside[0] = 0.0
        whole = seconds(model.learn)
        parallel = seconds(Federated.from_config(config, env, **options).learn().learn)
        row(base.__name__, f"{500 * whole:.0f}", f"{whole / inside[0] - 1:.1%}", f"{whole / parallel:.2f}x")


def dict_observations():
    """FedPG's defaults on CartPole with its observation split into a Dict."""

    def make():
        half = gym.spaces.Box(-np.inf, np.inf, (2,))
        space = gym.spaces.Dict(cart=half, pole=half)
        return gym.wrappers.TransformObservation(
            gym.make("CartPole-v1"), lambda x: {"cart": x[:2], "pole": x[2:]}, space
        )

    header("rounds", "test reward")
    model = FedPG("MultiInputPolicy", make, n_rounds=5, seed=0)
    for _ in range(3):
        row(model.num_rounds + 5, f"{evaluate(model.learn(), make):.1f}")


if __name__ == "__main__":
    common.main(__doc__, [one_site, poles, pendulum, heating, overhead, dict_observations])

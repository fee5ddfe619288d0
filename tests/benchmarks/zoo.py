"""RL Zoo's own entries, read from the installed package: do they load and take a round, and how well do they train?"""

import math

import common
import gymnasium as gym
import numpy as np
from common import header, row

from sb3_frl import Federated, evaluate
from sb3_frl.algorithms import configs
from sb3_frl.storage import yaml_files

FILES = ["a2c", "dqn", "ppo", "sac", "td3"]
MORE_FILES = ["ddpg", "tqc", "crossq", "trpo", "qrdqn", "ppo_lstm", "ars"]
#: What keeps a round short. Every entry still trains, on its own env, wrappers and networks.
SHORT = {"n_steps": 16, "n_epochs": 1, "batch_size": 8, "learning_starts": 0, "gradient_steps": 1, "train_freq": 8}
SHORT["buffer_size"] = 1000  # that of QRDQN on Atari takes 26 GB


def installed(name):
    """The ids in a file that the installed Gymnasium can make, and a game for its Atari entry."""
    keys = yaml_files.read(configs.locate(name))
    ids = [key for key in keys if key in gym.registry and isinstance(gym.spec(key).entry_point, str)]
    return ids + ["PongNoFrameskip-v4"] * ("atari" in keys)


def one_round(name, env_id):
    """Build the entry as it is, and then train it with short rollouts."""
    try:
        model = Federated.from_config(name, env_id, n_agents=2, n_workers=1, seed=0)
        model.save("model")
        short = {key: value for key, value in SHORT.items() if key in model.inner_arguments(vars(model.settings))}
        if "train_freq" in short:
            del short["n_steps"]  # those of n-step returns
        options = {"local_steps": 16, "n_rounds": 3, "n_workers": 1, "aggregator": "fedavg"}
        model = Federated.load("model", **options, **short)
        before = model.broadcast()[0].parameters
        # In round 0 the policy sees only zeros, on which gSDE may not explore. In the last, a falling rate is 0.
        model.learn(callback=lambda *_: model.num_rounds < 2 and not model.last_report.groups[0].update.any())
        change = model.broadcast()[0].parameters - before
        model.close()
    except (ValueError, ImportError) as error:
        return str(error)
    return "" if change.any() and np.isfinite(change).all() and not model.faults else "it did not learn"


def _entries(files):
    header("file", "entries", "load and take a round", "Atari", "the others")
    for name in files:
        reasons = {env_id: one_round(name, env_id) for env_id in installed(name)}
        atari = reasons.pop("PongNoFrameskip-v4", "-") or "yes"
        failed = {}
        for env_id, reason in reasons.items():
            failed.setdefault(reason, []).append(env_id)
        good = len(failed.pop("", []))
        row(name, len(reasons), good, atari, "; ".join(f"{', '.join(ids)}: {why}" for why, ids in failed.items()))


def entries():
    _entries(FILES)


def more_entries():
    _entries(MORE_FILES)


def steps_to(goal, every, config, env_id, **settings):
    """One site's steps until a test of 20 episodes first reaches the goal, or infinity; and the model at that point."""
    model, due = Federated.from_config(config, env_id, n_workers=1, **settings), every
    reached = math.inf

    def test(*_):
        nonlocal due, reached
        if (steps := model.num_timesteps // model.n_agents) >= due:
            due = steps + every
            reached = steps if evaluate(model, n_episodes=20) >= goal else math.inf
        return reached == math.inf

    model.learn(callback=test)
    return reached, model


def _score(name, env_id, goal, **overrides):
    """Three sites train with the Zoo's entry until a test reaches the goal. Then 100 other episodes are played."""
    header("entry", "goal", "steps of a site", "of the entry's", "test reward")
    steps, model = steps_to(goal, 512, name, env_id, n_agents=3, seed=0, **overrides)
    reward = evaluate(model, n_episodes=100, seed=1)
    row(f"`{name}`, {env_id}", goal, f"{steps:,}", f"{model.default_timesteps // 3:,}", f"{reward:.0f}")


def dqn_score():
    _score("dqn", "Acrobot-v1", -80, policy_kwargs={"net_arch": [64, 64]})


def dqn_cartpole():
    _score("dqn", "CartPole-v1", 500)


def sac_score():
    _score("sac", "Pendulum-v1", -180, policy_kwargs={"net_arch": [64, 64]})


def td3_score():
    _score("td3", "Pendulum-v1", -180, policy_kwargs={"net_arch": [64, 64]})


ALONE = {"n_agents": 1, "aggregator": "fedavg", "momentum": 0.0, "server_learning_rate": 1.0}


def _compare(config, env_id, goal, every, n_seeds, variants, **common_settings):
    """One site alone is the plain SB3 learner with the same arguments."""
    header(f"`{config}`, {env_id}, to {goal}", "steps of a site, by seed", "median")
    for name, settings in {"one site alone": ALONE, **variants}.items():
        arguments = {"n_agents": 5, **common_settings, **settings}
        steps = [steps_to(goal, every, config, env_id, seed=seed, **arguments)[0] for seed in range(n_seeds)]
        row(name, ", ".join(f"{count:,}" for count in steps), f"{np.median(steps):,.0f}")


def ppo_sites():
    """Rollouts of a quarter of the entry's, since five sites together have data enough. Tuned on seeds from 100 up."""
    short = {"n_steps": 8, "local_steps": 64, "batch_size": 64}
    variants = {"one site alone, short rollouts": ALONE | short, "5 sites, short rollouts": short}
    _compare("ppo", "CartPole-v1", 475, 128, 7, variants)


def sac_sites():
    """Many updates, quick targets, and short rounds that add up as in momentum SGD. Tuned on seeds from 100 up."""
    learner = {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}, "batch_size": 128, "gradient_steps": 2}
    learner |= {"tau": 0.1, "local_steps": 20, "steps_per_site": 3000}
    variants = {"5 sites, `fedavg`": {"aggregator": "fedavg", "momentum": 0.7, "server_learning_rate": 3.5}}
    _compare("federated_sac", "InvertedPendulum-v5", 950, 40, 5, variants, **learner)


if __name__ == "__main__":
    common.main(__doc__, [entries, more_entries, dqn_score, dqn_cartpole, sac_score, td3_score, ppo_sites, sac_sites])

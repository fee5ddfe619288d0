"""RL Zoo's own entries, read from the installed package: do they load and take a round, and how well do they train?"""

import common
import gymnasium as gym
import numpy as np
from common import header, row

from sb3_frl import Federated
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


if __name__ == "__main__":
    common.main(__doc__, [entries, more_entries])

"""What a first ``learn()`` does to a model from ``from_sb3``, and what an exported policy costs.

python tests/benchmarks/conversion.py FOLDER, where the SB3 models are kept once they are trained.
"""

import logging
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from common import best_seconds
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_frl import Federated, FedPG, export
from sb3_frl.envs.heating import Heating, heating_sites

PENDULUM = "Pendulum-v1"
FAST = {"learning_rate": 1e-3, "seed": 100}
SOURCES = {
    "heat": lambda: PPO(
        "MlpPolicy", VecNormalize(make_vec_env(Heating, 16)), n_steps=192, batch_size=512, **FAST
    ).learn(150_000),
    "pend": lambda: PPO("MlpPolicy", make_vec_env(PENDULUM, 16), n_steps=256, batch_size=256, gamma=0.9, **FAST).learn(
        120_000
    ),
    "sac": lambda: SAC(
        "MlpPolicy", PENDULUM, 2e-3, batch_size=128, policy_kwargs={"net_arch": [64, 64]}, seed=100
    ).learn(5500),
}
MEMORYLESS = {"aggregator": ["arc", "trimmed_mean"]}
#: The defaults; a rule with the plain server step; and that at FedPG's usual rate.
VARIANTS = [{}, MEMORYLESS, MEMORYLESS | {"learning_rate": None}]
#: The class, the source, the sites, the rounds, and the number of seeds.
CASES = [
    (FedPG, "heat", heating_sites(8), 20, 5),
    (FedPG, "pend", [PENDULUM] * 8, 20, 5),
    (Federated, "heat", heating_sites(3), 5, 2),
    (Federated, "pend", [PENDULUM] * 3, 3, 2),
    (Federated, "sac", [PENDULUM] * 3, 11, 2),
]


def source(folder, name):
    path, statistics = folder / f"{name}.zip", folder / f"{name}.pkl"
    if not path.exists():
        model = SOURCES[name]()
        model.save(path)
        if normalizer := model.get_vec_normalize_env():
            normalizer.save(statistics)
    return {"model": path, "vec_normalize": statistics if statistics.exists() else None}


def first_learn(folder):
    for cls, name, sites, n_rounds, n_seeds in CASES:
        start = partial(cls.from_sb3, **source(folder, name), env=sites, n_rounds=n_rounds, n_workers=1)
        print(f"{cls.__name__} {name}: {start().evaluate_sites().mean():.1f} at first")
        for changes in VARIANTS if cls is FedPG else [{}]:
            scores = [start(seed=seed, **changes).learn().evaluate_sites().mean() for seed in range(n_seeds)]
            print(f"  {changes}: {np.mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})", flush=True)


def exported(folder):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for env, n_groups in (("CartPole-v1", 1), ("CartPole-v1", 5), ("HalfCheetah-v5", 5)):
        model, began = FedPG("MlpPolicy", env, n_groups=n_groups, seed=0), time.process_time()
        export(model, folder / "policy.onnx")
        print(f"{env}, {n_groups} groups: written in {time.process_time() - began:.0f} s")
        session = onnxruntime.InferenceSession(folder / "policy.onnx", options, ["CPUExecutionProvider"])
        for count in (1, 10_000):
            seen = np.random.default_rng(0).standard_normal((count, *model.observation_space.shape), np.float32)
            calls = partial(session.run, None, {"observation": seen}), partial(model.predict, seen, deterministic=True)
            onnx, own = (1e3 * best_seconds(call) for call in calls)
            apart = np.abs(calls[0]()[0] - calls[1]()[0]).max()
            print(f"  {count}: ONNX {onnx:.3f} ms, predict {own:.3f} ms, apart by {apart:.0e}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    kept = Path(sys.argv[1])
    kept.mkdir(exist_ok=True)
    for section in sys.argv[2:] or ("first_learn", "exported"):
        globals()[section](kept)

"""The compiled LunarLander: how close it is to Box2D's, and how fast. Use an idle machine for the speed."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import common
import numpy as np
import torch as th
from common import bare_rate, header, per_second, row, training_rate

from sb3_frl import FedPG

sys.path.append(str(Path(__file__).parents[1]))
from lander_helpers import compare, flight_errors, pilot, random_policy

ENVS = {"discrete": "LunarLander-v3", "continuous": "LunarLanderContinuous-v3"}
KINDS = {"discrete": {}, "continuous": {"continuous": True}, "discrete, with wind": {"enable_wind": True}}
N_EPISODES = 2000


def flight():
    header("errors in free flight", "steps", "observation: median", "99%", "largest", "reward: largest")
    for name, from_same_state in [("one step from Box2D's state", True), ("the same actions from the reset", False)]:
        runs = [
            flight_errors(policy, 12, from_same_state, **options)
            for options in KINDS.values()
            for policy in (random_policy, pilot)
        ]
        observations, rewards = np.hstack(runs)
        errors = *np.quantile(observations, [0.5, 0.99, 1]), rewards.max()
        row(name, f"{len(rewards):,}", *(f"{error:.0e}" for error in errors))


def _compared(name, make_policy, kind):
    real, compiled = compare(make_policy, N_EPISODES, **KINDS[kind])
    cells = [
        " / ".join(f"{scale * results[i].mean():.1f}" for results in (real, compiled))
        + f" ± {scale * np.sqrt((real[i].var() + compiled[i].var()) / N_EPISODES):.1f}"
        for i, scale in enumerate([1, 1, 100])
    ]
    row(kind, name, *cells, f"{np.mean(real[1] == compiled[1]):.0%}")


def _header():
    print("\nBox2D / compiled ± the standard error of the difference between independent samples of this size.")
    header("env", "policy", "return", "length", "crashes (%)", "same length")


def fixed():
    _header()
    for kind in KINDS:
        _compared("random", random_policy, kind)
        _compared("Gymnasium's pilot", pilot, kind)


def _acting(policy, deterministic, _, seed):
    th.manual_seed(seed)
    return lambda observations: policy.predict(observations, deterministic=deterministic)[0]


def trained():
    """Policies trained on the compiled lander, which would show any flaw that they can exploit."""
    _header()
    th.set_num_threads(1)
    for kind, env_id in ENVS.items():
        for n_rounds, deterministic in [(40, False), (187, True)]:
            policy = (
                FedPG("MlpPolicy", env_id, engine="compiled", n_rounds=n_rounds, seed=0, **common.WIDE).learn().policy
            )
            name = f"after {n_rounds} rounds, {'deterministic' if deterministic else 'sampling'}"
            _compared(name, functools.partial(_acting, policy, deterministic), kind)


def speed():
    def rate(env_id, engine, n_rounds):
        model = FedPG(
            "MlpPolicy",
            env_id,
            engine=engine,
            estimator="whitened",
            learning_rate=3e-3,
            n_rounds=1,
            seed=0,
            **common.WIDE,
        )
        model.learn().n_rounds = n_rounds  # the first round also builds the envs
        found = training_rate(model)
        model.close()
        return found

    header("30 agents x 16 episodes, 64 x 64, `whitened`", "steps/s", "bare loop", "ratio", "envpool engine", "ratio")
    for kind, env_id in ENVS.items():
        compiled, bare, envpool = rate(env_id, "compiled", 40), bare_rate(env_id, 2), rate(env_id, "envpool", 3)
        against = (cell for other in (bare, envpool) for cell in (per_second(other), f"{compiled / other:.0f}x"))
        row(kind, per_second(compiled), *against)


def compilation():
    program = (
        "import time; from sb3_frl import FedPG\n"
        "for env in 'LunarLander-v3', 'LunarLanderContinuous-v3':\n"
        "    start = time.perf_counter()\n"
        "    FedPG('MlpPolicy', env, engine='compiled', n_rounds=1).learn()\n"
        "    print(f'| {env} | {time.perf_counter() - start:.1f} |')"
    )
    header("first round from an empty cache, one after the other", "seconds")
    with tempfile.TemporaryDirectory() as cache:
        subprocess.run([sys.executable, "-c", program], env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True)


if __name__ == "__main__":
    common.main(__doc__, [flight, fixed, trained, speed, compilation])

"""The speed of each compiled env, as ratios measured in one run. It counts CPU time, with one core at work.

gymnax is no dependency: its column is filled if it is installed.
"""

import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
import warnings

import common
import numpy as np
from common import bare_rate, best_seconds, header, per_second, row, training_rate

from sb3_frl import FedPG

#: The rounds to time, and gymnax's name for the env.
ENVS = {
    "CartPole-v1": (30, "CartPole-v1"),
    "InvertedPendulum-v5": (60, None),
    "Pendulum-v1": (12, "Pendulum-v1"),
    "MountainCar-v0": (12, "MountainCar-v0"),
    "MountainCarContinuous-v0": (3, "MountainCarContinuous-v0"),
    "Acrobot-v1": (6, "Acrobot-v1"),
    "FrozenLake8x8-v1": (80, None),
    "Taxi-v4": (12, None),
    "sb3_frl/Heating-v0": (25, None),
}
#: `whitened` gives no step the weight zero, but for episodes without any reward. There a constant does.
EVERY_STEP = {"estimator": "whitened", "learning_rate": 3e-3}
EVERY_STEP_OF_SPARSE = {"estimator": "reinforce", "estimator_kwargs": {"constant": 0.01}, "learning_rate": 3e-3}
EPISODES = 480


def whole_training(env, n_rounds, seed, **options):
    options |= EVERY_STEP_OF_SPARSE if "FrozenLake" in env else EVERY_STEP
    model = FedPG(
        "MlpPolicy", env, engine="compiled", n_rounds=n_rounds, seed=seed, n_workers=1, **common.WIDE | options
    )
    try:
        return training_rate(model)
    finally:
        model.close()


def envpool_rate(env):
    """Steps per second of envpool alone, with no policy."""
    import envpool

    if env not in envpool.list_all_envs():
        return None
    with warnings.catch_warnings(action="ignore"):  # of its float64 bounds
        pool = envpool.make(env, env_type="gymnasium", num_envs=EPISODES, num_threads=1)
        pool.reset()
        actions = np.array([pool.action_space.sample() for _ in range(EPISODES)])
    return 20 * EPISODES / best_seconds(lambda: [pool.step(actions) for _ in range(20)], 0.5)


def gymnax_rate(name, n_steps=200):
    """Steps per second of one jitted function that plays with the same network and takes the policy gradient."""
    if name is None or importlib.util.find_spec("gymnax") is None:
        return None
    import gymnax
    import jax
    import jax.numpy as jnp

    env, constants = gymnax.make(name)
    discrete, key = hasattr(env.action_space(constants), "n"), jax.random.key(0)
    sizes = [env.observation_space(constants).shape[0], 64, 64, env.num_actions]
    layers = [(0.1 * jax.random.normal(key, (a, b)), jnp.zeros(b)) for a, b in itertools.pairwise(sizes)]

    def network(layers, x):
        for weights, biases in layers[:-1]:
            x = jnp.tanh(x @ weights + biases)
        return x @ layers[-1][0] + layers[-1][1]

    def objective(layers, observations, actions, weights):
        outputs = network(layers, observations)
        if discrete:
            return (weights * jnp.take_along_axis(jax.nn.log_softmax(outputs), actions[..., None], -1)[..., 0]).sum()
        return -0.5 * (weights * jnp.square(actions - outputs).sum(-1)).sum()

    @jax.jit
    def one_round(layers, key):
        def step(carry, key):
            (observations, states), (own, envs) = carry, jax.random.split(key)
            outputs = network(layers, observations)
            actions = (
                jax.random.categorical(own, outputs) if discrete else outputs + jax.random.normal(own, outputs.shape)
            )
            result = jax.vmap(env.step, (0, 0, 0, None))(jax.random.split(envs, EPISODES), states, actions, constants)
            return result[:2], (observations, actions, result[2])

        start = jax.vmap(env.reset, (0, None))(jax.random.split(key, EPISODES), constants)
        observations, actions, rewards = jax.lax.scan(step, start, jax.random.split(key, n_steps))[1]
        return jax.grad(objective)(layers, observations, actions, jnp.cumsum(rewards[::-1], 0)[::-1])

    jax.block_until_ready(one_round(layers, key))
    return n_steps * EPISODES / best_seconds(lambda: jax.block_until_ready(one_round(layers, key)), 0.5)


def training():
    """The envs take turns, so that a change in the machine's speed reaches all of them."""
    for env in ENVS:
        whole_training(env, 1, 0)
    rates = [[whole_training(env, n_rounds, seed) for env, (n_rounds, _) in ENVS.items()] for seed in range(3)]
    rates = dict(zip(ENVS, np.median(rates, axis=0), strict=True))
    header("env", "steps/s", "of CartPole", "over bare", "over envpool alone", "over gymnax")
    for env, rate in rates.items():
        others = bare_rate(env, 0.5), envpool_rate(env), gymnax_rate(ENVS[env][1])
        ratios = [f"{rate / other:.{int(rate < 10 * other)}f}x" if other else "" for other in others]
        row(env, per_second(rate), f"{rate / rates['CartPole-v1']:.2f}", *ratios)


def compilation():
    """From an empty cache. The first env also pays for the kernels that all share."""
    script = (
        "import sys, time; from sb3_frl import FedPG; start = time.process_time();"
        "FedPG('MlpPolicy', sys.argv[1], engine='compiled', n_rounds=1).learn(); print(time.process_time() - start)"
    )
    header("env", "seconds for the first round", "in a later process")
    with tempfile.TemporaryDirectory() as cache:
        for env in ENVS:
            command, variables = [sys.executable, "-c", script, env], os.environ | {"NUMBA_CACHE_DIR": cache}
            row(env, *(f"{float(subprocess.check_output(command, env=variables)):.1f}" for _ in range(2)))


if __name__ == "__main__":
    common.clock = time.process_time
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # JAX has no setting for its threads
    common.main(__doc__, [training, compilation])

"""Speed, as ratios measured in one run. Use an idle machine."""

import contextlib
import io
import itertools
import os
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import common
import gymnasium as gym
import loky
import numpy as np
import torch as th
from common import bare_rate, best_seconds, command, header, per_second, row, seconds, training_rate
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_frl import EnsembleVotingPolicy, FedPG, aggregate, cli, sweep
from sb3_frl.aggregators import DEFAULT_AGGREGATOR, MEMORYLESS_AGGREGATOR
from sb3_frl.aggregators.base import Round
from sb3_frl.wrappers import Physics

SMALL = {"net_arch": [16, 16], "activation_fn": th.nn.ReLU}
HEADLINE = 'FedPG("MlpPolicy", "CartPole-v1", aggregator="median", attack="normalized", seed={}).learn()'


def model(env="CartPole-v1", **options):
    return FedPG("MlpPolicy", env, **{"seed": 7} | options)


def whole_training(env="CartPole-v1", repeats=3, **options):
    """The median steps per second of ``learn()`` from scratch, with the kernels loaded and the workers started."""
    model(env, **options | {"n_rounds": 1}).learn().close()
    return np.median([training_rate(model(env, seed=seed, **options)) for seed in range(repeats)])


def compiled():
    header("whole training, 30 agents x 16 episodes x 100 rounds", "steps/s", "bare loop", "ratio")
    whitened = {"estimator": "whitened", "learning_rate": 3e-3}
    for name, env, options in [
        ("CartPole 16 x 16, defaults", "CartPole-v1", {"policy_kwargs": SMALL}),
        ("CartPole 16 x 16, `whitened`", "CartPole-v1", {"policy_kwargs": SMALL, **whitened}),
        ("CartPole, defaults", "CartPole-v1", {}),
        ("InvertedPendulum, defaults", "InvertedPendulum-v5", {}),
        ("Pendulum, defaults", "Pendulum-v1", {}),
    ]:
        rate, bare = whole_training(env, **options), bare_rate(env)
        row(name, per_second(rate), per_second(bare), f"{rate / bare:.0f}x")


def general():
    header("30 agents x 16 episodes", "steps/s", "bare loop", "ratio", "share of bare loops on all cores")
    pool, cores = loky.get_reusable_executor(), loky.cpu_count()
    for env, options in [
        ("LunarLander-v3", {"n_rounds": 4}),
        ("LunarLander-v3", {"n_rounds": 4, "engine": "envpool"}),
        ("HalfCheetah-v5", {"n_rounds": 1}),
        ("Acrobot-v1", {"n_rounds": 1, "engine": "general"}),
    ]:
        list(pool.map(bare_rate, [env] * cores, [0.3] * cores))
        bare, together = bare_rate(env, 2), sum(pool.map(bare_rate, [env] * cores, [2] * cores))
        trained = model(env, **options | {"n_rounds": 1}).learn()  # the first round also builds the envs
        trained.n_rounds = options["n_rounds"]
        rate = training_rate(trained)
        trained.close()
        row(
            f"{env} {options.get('engine', '')}",
            per_second(rate),
            per_second(bare),
            f"{rate / bare:.2f}x",
            f"{rate / together:.0%}",
        )


def peers():
    def torch_loop():
        env, log_probs = gym.make("CartPole-v1"), []
        network = th.nn.Sequential(
            th.nn.Linear(4, 16), th.nn.ReLU(), th.nn.Linear(16, 16), th.nn.ReLU(), th.nn.Linear(16, 2)
        )
        observation = env.reset(seed=0)[0]
        for _ in range(5000):
            law = th.distributions.Categorical(logits=network(th.as_tensor(observation)))
            action = law.sample()
            log_probs.append(law.log_prob(action))
            observation, _, terminated, truncated, _ = env.step(action.item())
            if terminated or truncated:
                observation = env.reset()[0]
        th.stack(log_probs).mean().backward()

    header("CartPole 16 x 16", "steps/s", "FedPG is faster by")
    ours = whole_training(policy_kwargs=SMALL)
    ppo = PPO(
        "MlpPolicy", make_vec_env("CartPole-v1", 480), n_steps=64, batch_size=7680, n_epochs=1, policy_kwargs=SMALL
    )
    for name, rate in [
        ("FedPG, defaults", ours),
        ("SB3's PPO, 480 envs, one epoch", training_rate(ppo, 300_000)),
        ("a per-step PyTorch loop, one core", 5000 / seconds(torch_loop)),
    ]:
        row(name, per_second(rate), f"{ours / rate:,.0f}x")


def balancing(**options):
    """A model whose episodes all last 500 steps and all count, so that every case does the same work in a round."""
    still = lambda: Physics(gym.make("CartPole-v1"), tau=1e-5)  # noqa: E731
    return model(still, **{"estimator": "whitened", "n_rounds": 1} | options).learn()


def shapes():
    header("layers", "episodes", "agents", "steps/s", "multiply-adds/s", "of the best")
    results = []
    for layers, batch_size, n_agents in [
        *(([width] * depth, 16, 30) for depth in (1, 2, 3) for width in (8, 24, 64, 256)),
        *(([64, 64], *size) for size in [(2, 30), (7, 30), (100, 30), (100, 1), (16, 1), (2, 300), (16, 300)]),
    ]:
        network = {"net_arch": layers, "activation_fn": th.nn.ReLU}
        trained = balancing(policy_kwargs=network, batch_size=batch_size, n_agents=n_agents, aggregator="fedavg")
        rate = 500 * batch_size * n_agents / best_seconds(trained.learn)
        # Acting, and then the gradient's forward pass, backward pass and weight gradients.
        results.append(
            (layers, batch_size, n_agents, rate, 4 * rate * sum(a * b for a, b in itertools.pairwise([4, *layers, 2])))
        )
    best = max(result[-1] for result in results)
    for *case, rate, work in results:
        row(*case, per_second(rate), f"{work / 1e9:.0f}G", f"1/{best / work:.1f}")


def rules():
    header("under `normalized`, share of `fedavg` with no attack", "1 group", "5 groups")

    def round_rate(**options):
        return training_rate(balancing(policy_kwargs=SMALL, n_rounds=40, learning_rate=1e-4, **options))

    for rule in [
        DEFAULT_AGGREGATOR,
        MEMORYLESS_AGGREGATOR,
        "fedavg",
        "trimmed_mean",
        "median",
        "geometric_median",
        "flame",
        "fedpg_br",
    ]:
        shares = [
            round_rate(aggregator=rule, attack="normalized", n_groups=k) / round_rate(aggregator="fedavg", n_groups=k)
            for k in (1, 5)
        ]
        row(f"`{rule}`", *(f"{share:.0%}" for share in shares))


def interfaces():
    """Each trains `fang2025` on CartPole. Evaluation and file writes are the user's choice, and are taken out."""
    from sb3_frl import zoo

    def python(seed=0, **options):
        return FedPG.from_config("fang2025", "CartPole-v1", seed=seed).learn(**options)

    class FreeEval(EvalCallback):
        def _on_step(self):
            start = time.perf_counter()
            super()._on_step()
            spent[0] += time.perf_counter() - start
            return True

    class FreeCheckpoint(CheckpointCallback):
        def _on_step(self):
            spent[0] += seconds(super()._on_step)
            return True

    def with_callbacks():
        evaluation = FreeEval(Monitor(gym.make("CartPole-v1")), eval_freq=10**7, verbose=0)
        python(callback=[evaluation, FreeCheckpoint(10**7, "checkpoints")], progress_bar=True)

    folders, spent = itertools.count(), [0.0]
    cases = {
        "Python": python,
        "with `EvalCallback`, `CheckpointCallback` and the bar": with_callbacks,
        "`sb3-frl train`": lambda: command(cli, "train", "CartPole-v1", "-c", "fang2025", "-s", "seed=0"),
        "RL Zoo": lambda: command(zoo, "train", "-conf", "fang2025", "--seed", "0", "--eval-freq", "-1"),
        "a sweep, for each of 4 runs": lambda: sweep(
            {"config": "fang2025", "env": "CartPole-v1", "seeds": [0, 1, 2, 3], "curve_points": 1},
            f"out{next(folders)}",
        ),
    }
    times = {name: [] for name in cases}
    for _, (name, case) in itertools.product(range(10), cases.items()):
        spent[0] = 0.0
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            times[name].append((seconds(case) - spent[0]) / (4 if "sweep" in name else 1))
    header("`fang2025` on CartPole", "seconds", "over Python")
    for name, each in times.items():
        row(name, f"{min(each):.2f}", f"{min(each) / min(times['Python']) - 1:+.0%}")


def ensemble():
    header("5 MLP members, over one member's `predict`", "observations", "`predict`", "`certify`")
    for name, members in {
        "PPO on CartPole": [PPO("MlpPolicy", "CartPole-v1", device="cpu").policy for _ in range(5)],
        "PPO on HalfCheetah": [PPO("MlpPolicy", "HalfCheetah-v5", device="cpu").policy for _ in range(5)],
        "FedPG on CartPole": model(n_groups=5).policies,
    }.items():
        voting = EnsembleVotingPolicy(members)
        for batch in ((), (64,), (4096,)):
            x = np.random.default_rng(0).normal(size=(*batch, *voting.observation_space.shape)).astype(np.float32)
            one = best_seconds(partial(members[0].predict, x, deterministic=True))
            ratios = [best_seconds(partial(call, x)) / one for call in (voting.predict, voting.certify)]
            row(name, batch[0] if batch else 1, *(f"{ratio:.1f}x" for ratio in ratios))


def processes():
    """Whole processes, from start to exit."""
    header("process", "seconds", "peak memory", "test reward")
    program = Path(sys.executable).with_name("sb3-frl")
    row(
        "`sb3-frl --help`",
        f"{best_seconds(lambda: subprocess.run([program, '--help'], capture_output=True), 1):.2f}",
        "",
        "",
    )
    for seed, name in enumerate(["the headline, compiling", *["the headline"] * 4]):
        script = f"""import gymnasium as gym
from stable_baselines3.common.evaluation import evaluate_policy
from sb3_frl import FedPG
reward = evaluate_policy({HEADLINE.format(seed)}, gym.make("CartPole-v1"))[0]
print(reward, next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))"""
        start = time.perf_counter()
        variables = os.environ | {"NUMBA_CACHE_DIR": str(Path("numba").resolve())}
        reward, memory = subprocess.run(
            [sys.executable, "-c", script], env=variables, capture_output=True, check=True
        ).stdout.split()
        row(f"{name}, seed {seed}", f"{time.perf_counter() - start:.1f}", f"{int(memory) / 1024:.0f} MB", float(reward))


def scale():
    header("agents", "ms a round", "of which the default rule", "`nnm` would add", "updates in memory")
    for n_agents in (3, 30, 300, 3000):
        trained = balancing(n_agents=n_agents)
        rows = trained.last_report.groups[0].rows
        (group,) = trained.learn().server.groups
        default = partial(group.pipeline, rows, Round(number=2, momentum=0.6, are_gradients=True), group.rule_states)
        calls = trained.learn, default, partial(aggregate, rows, ["nnm", "fedavg"])
        times = [best_seconds(call) for call in calls]
        row(f"{n_agents:,}", *(f"{1000 * each:,.1f}" for each in times), f"{rows.nbytes / 2**20:.0f} MB")


class Screen(gym.Env):
    """Episodes of 50 blank images."""

    observation_space, action_space = gym.spaces.Box(0, 255, (3, 84, 84), np.uint8), gym.spaces.Discrete(2)

    def reset(self, **_):
        self.t = 0
        return np.zeros((3, 84, 84), np.uint8), {}

    def step(self, action):
        self.t += 1
        return np.zeros((3, 84, 84), np.uint8), float(action), self.t == 50, False, {}


def growth():
    """Memory is the peak of what Python and NumPy allocate for a new model and its first round, on one core."""

    def cost(build):
        tracemalloc.start()
        with ThreadPoolExecutor(1) as thread:  # a new thread has no scratch buffers yet
            trained = thread.submit(build).result()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([best_seconds(trained.learn, 0.1), peak])

    def images(n_agents):
        small = {"features_extractor_kwargs": {"features_dim": 8}}
        return FedPG("CnnPolicy", Screen, n_agents=n_agents, n_rounds=1, n_workers=1, policy_kwargs=small).learn()

    header("10 times the", "time", "memory", "MB")
    alone = partial(balancing, n_workers=1)
    alone(), images(1)
    for name, *builds in [
        ("agents: 30 to 300", alone, partial(alone, n_agents=300)),
        ("episodes: 16 to 160", alone, partial(alone, batch_size=160)),
        (
            "parameters: 4,610 to 45,782",
            partial(alone, policy_kwargs={"net_arch": [64, 64]}),
            partial(alone, policy_kwargs={"net_arch": [210, 210]}),
        ),
        ("agents with images, 17 MB of them each: 2 to 20", partial(images, 2), partial(images, 20)),
    ]:
        less, more = map(cost, builds)
        row(name, *(f"{ratio:.1f}x" for ratio in more / less), f"{less[1] / 1e6:.0f} to {more[1] / 1e6:.0f}")


if __name__ == "__main__":
    # Those that start workers come last: a worker takes CPU time while it exits.
    common.main(__doc__, [compiled, peers, shapes, rules, ensemble, scale, growth, processes, interfaces, general])

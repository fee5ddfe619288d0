"""RL Zoo's commands. test_zoo.py runs this in a process of its own, because importing the Zoo patches Gymnasium."""

import contextlib
import io
import shlex
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from helpers import site_learners, small
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.monitor import load_results

from sb3_frl import Federated, FedPG, zoo
from sb3_frl.algorithms import configs, zoo_manager

#: No CartPole episode ends before this horizon, so that unseeded trials all count the same steps.
SMALL = {
    "fedpg": ["n_agents:3", "n_workers:1", "horizon:7"],
    "federated": ["n_agents:2", "n_workers:1", "local_steps:20"],
}
FEW_UPDATES = {
    "federated_ppo": ["n_envs:2", "n_steps:32", "batch_size:64", "n_epochs:1"],
    "federated_sac": ["train_freq:64"],
}


def run(*arguments):
    sys.argv = ["zoo", *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        zoo.main()
    return output.getvalue()


def check_config(name):
    algo, cls = ("federated", Federated) if name.startswith("federated") else ("fedpg", FedPG)
    env = "Pendulum-v1" if name.endswith("sac") else "CartPole-v1"
    common = ["--algo", algo, "--env", env, "-f", name]
    few = [*SMALL[algo], *FEW_UPDATES.get(name, [])]
    train = ["train", *common, "-conf", name, "-n", 200, "--seed", 2**32 - 2, "-params", *few]
    run(*train, "--eval-freq", 100, "--eval-episodes", 1, "--save-freq", 100, "-P", "-tb", "tb")
    first, second = (Path(name, algo, f"{env}_{number}") for number in (1, 2))
    assert (first / "best_model.zip").exists()
    assert list(first.glob("rl_model_*_steps.zip"))
    run(*train, "-i", first / f"{env}.zip", "--eval-freq", -1)
    assert cls.load(second / f"{env}.zip").num_rounds > cls.load(first / f"{env}.zip").num_rounds > 0
    assert "Mean reward" in run("enjoy", *common, "--no-render", "-n", 600)
    run(*train, "-optimize", "--n-trials", 2, "--n-evaluations", 1, "--no-optim-plots", "--eval-episodes", 1)
    values = pd.read_csv(next(Path(name, algo).glob("report_*.csv")))["value"]
    assert len(values) == 2
    assert (values > -1e4).all(), values
    print(name, "passed")


def check_manual():
    """The manual's commands as they stand, cut short by further flags."""
    page = (Path(__file__).parents[1] / "docs" / "configs.md").read_text("utf-8")
    commands = [shlex.split(line)[3:] for line in page.splitlines() if line.startswith("python -m sb3_frl.zoo ")]
    assert commands
    for command in commands:
        flags = (
            ["--no-render"] if command[0] == "enjoy" else ["--n-trials", 1, "--no-optim-plots", "--eval-episodes", 1]
        )
        run(*command, "-n", 200, *flags, *(["-params", *SMALL["federated"]] if "federated" in command else []))


def check_the_zoos_own_files():
    """BipedalWalker cannot be copied, and its entry has normalize, n_envs, gSDE and a schedule."""
    run(
        "train",
        "--env",
        "BipedalWalker-v3",
        "-conf",
        "a2c",
        "-n",
        1,
        "--eval-freq",
        -1,
        "-params",
        *SMALL["federated"],
        "n_envs:2",
    )
    model = Federated.load("logs/federated/BipedalWalker-v3_1/BipedalWalker-v3")
    assert (model.algorithm, model.envs_per_site, model.num_timesteps, model.counts["missing"]) == ("A2C", 2, 64, 0)

    train = ["train", "--env", "CartPole-v1", "-conf", "dqn", "-n", 1, "--eval-freq", -1, "--save-replay-buffer"]
    run(*train, "-params", *SMALL["federated"])
    run(
        *train, "-params", *SMALL["federated"], "gradient_steps:1", "-i", "logs/federated/CartPole-v1_1/CartPole-v1.zip"
    )
    model = Federated.load("logs/federated/CartPole-v1_2/CartPole-v1", "CartPole-v1", n_workers=1)
    model.load_replay_buffer("logs/federated/CartPole-v1_2/replay_buffer.pkl")
    assert [learner.replay_buffer.size() for learner in site_learners(model)] == [2 * 256] * 2

    wrappers = [{"rl_zoo3.wrappers.FrameSkip": {"skip": 2}}, {"rl_zoo3.wrappers.HistoryWrapper": {"horizon": 2}}]
    assert Federated.from_config("sac", "Pendulum-v1", env_wrapper=wrappers).observation_space.shape == (8,)


def check_the_pace_of_evaluations():
    """By a clock on which a round takes 1 and an evaluation 2, there is one after every tenth round, and at the end."""
    now, rounds = [0], []

    class Evaluation(BaseCallback):
        eval_freq, deterministic = 1, True

        def _on_step(self):
            now[0] += 2
            return rounds.append(self.model.num_rounds) is None

    def tick(*_):
        now[0] += 1
        return True

    with mock.patch.object(zoo_manager, "time", mock.Mock(perf_counter=lambda: now[0])):
        small(n_rounds=27).learn(callback=[ConvertCallback(tick), zoo_manager.PacedEvaluation(Evaluation())])
    assert rounds == [5, 15, 25, 27]


def main():
    Path("manual").mkdir()
    with contextlib.chdir("manual"):
        check_manual()
    for name in configs.names():
        check_config(name)
    check_the_zoos_own_files()
    check_the_pace_of_evaluations()
    engines = []
    learn = FedPG.learn
    FedPG.learn = lambda self, *args, **kwargs: engines.append(self.engine_name) or learn(self, *args, **kwargs)
    run("train", "--env", "CartPole-v1", "-params", "n_rounds:2", "learning_rate:'lin_0.01'", "attack:'none'")
    assert engines == ["compiled"]
    assert len(np.load("logs/fedpg/CartPole-v1_1/evaluations.npz")["timesteps"]) in (1, 2)
    assert (
        load_results("logs/fedpg/CartPole-v1_1").l.sum()
        == FedPG.load("logs/fedpg/CartPole-v1_1/CartPole-v1").num_timesteps
    )


if __name__ == "__main__":
    main()

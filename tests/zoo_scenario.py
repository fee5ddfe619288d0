"""RL Zoo's commands. test_zoo.py runs this in a process of its own, because importing the Zoo patches Gymnasium."""

import contextlib
import io
import shlex
import sys
from pathlib import Path

import pandas as pd
from stable_baselines3.common.monitor import load_results

from sb3_frl import Federated, FedPG, zoo
from sb3_frl.algorithms import configs

SMALL = {
    "fedpg": ["n_agents:3", "n_workers:1", "horizon:20"],
    "federated": ["n_agents:2", "n_workers:1", "local_steps:20", "algorithm_kwargs:{}"],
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
    small = [*SMALL[algo], *(["algorithm_kwargs:dict(n_steps=32,batch_size=32)"] if name.endswith("ppo") else [])]
    train = ["train", *common, "-conf", name, "-n", 200, "--seed", 2**32 - 2, "-params", *small]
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


def main():
    Path("manual").mkdir()
    with contextlib.chdir("manual"):
        check_manual()
    for name in configs.names():
        check_config(name)
    engines = []
    learn = FedPG.learn
    FedPG.learn = lambda self, *args, **kwargs: engines.append(self.engine_name) or learn(self, *args, **kwargs)
    run("train", "--env", "CartPole-v1", "-params", "n_rounds:2", "learning_rate:'lin_0.01'", "attack:'none'")
    assert engines == ["compiled"]
    assert (
        load_results("logs/fedpg/CartPole-v1_1").l.sum()
        == FedPG.load("logs/fedpg/CartPole-v1_1/CartPole-v1").num_timesteps
    )


if __name__ == "__main__":
    main()

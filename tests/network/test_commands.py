"""The commands, with real processes."""

import contextlib
from pathlib import Path

import numpy as np
from helpers import start, wait_until, weights
from typer.testing import CliRunner

from sb3_frl import FedPG
from sb3_frl.cli import app

ENVS = """
import os, time
import gymnasium as gym
from sb3_frl.network import SpacesOnly

class Gate(gym.Wrapper):
    def reset(self, **arguments):
        give_up = time.monotonic() + 300
        while os.path.exists("closed") and time.monotonic() < give_up:
            time.sleep(0.01)
        time.sleep(0.005)
        return self.env.reset(**arguments)

def make(steps):
    return Gate(gym.make("CartPole-v1", max_episode_steps=steps))

def spaces():
    env = gym.make("CartPole-v1")
    return SpacesOnly(env.observation_space, env.action_space)
"""


def test_the_same_bits_as_in_one_process_after_the_server_and_a_site_are_killed(site):
    def rounds_done():
        return np.load("own/momentum.npy")["round"].max() if Path("own/momentum.npy").exists() else -1

    def running(arguments):
        process = stack.enter_context(start(*arguments.split()))
        stack.callback(process.kill)
        return process

    Path("envs.py").write_text(ENVS)
    exec(ENVS, names := {})
    serving = "serve envs:spaces --sites 2 --out server -s seed=0 -s n_rounds=20 -s batch_size=4 "
    serving += "-s momentum=0.7 -s aggregator=median"  # a rule that leaves the momentum to the sites
    joining = "join server/invitations/site-0001.json --env envs:make --env-kwargs steps=30 --out own"
    with contextlib.ExitStack() as stack:
        server = running(f"{serving} --port 0")
        wait_until(Path("server/model.zip").exists)
        other = site(Path("server/invitations/site-0000.json"), lambda: names["make"](20), patience=120)
        own = running(joining)
        wait_until(lambda: rounds_done() >= 4)
        Path("closed").touch()
        for process in (server, own):
            process.kill()
            process.wait()
        assert rounds_done() < 19
        Path("closed").unlink()
        for process in [running(serving), running(f"{joining} --personalize")]:
            assert process.wait(240) == 0, process.stderr.read()
    envs = [lambda: names["make"](20), lambda: names["make"](30)]
    alone = FedPG(
        "MlpPolicy", envs, seed=0, n_rounds=20, batch_size=4, momentum=0.7, aggregator="median", n_workers=1
    ).learn()
    for model in [FedPG.load("server/model.zip"), FedPG.load("own/model.zip"), other.result(60)]:
        assert np.array_equal(weights(model), weights(alone))
    assert list(Path("server").glob("FedPG_1/events*")) and Path("own/personal.pth").exists()

    assert "site-0002.json" in CliRunner().invoke(app, ["invite", "server"]).output
    assert CliRunner().invoke(app, ["revoke", "server", "2"]).exit_code == 0
    assert sorted(path.name for path in Path("server/invitations").iterdir()) == ["site-0000.json", "site-0001.json"]

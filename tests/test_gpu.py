"""What changes on a GPU. The CPU is the reference."""

import copy
import functools
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import CASES, CONTRIB, Blocked, Guess, contrib, federated, small, trained_under_vec_normalize, weights
from stable_baselines3 import PPO, SAC

from sb3_frl import EnsembleVotingPolicy, Federated, FedPG, evaluate, export, sweep

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")


def guess(action_space, observation_space):
    return lambda: Guess(action_space, copy.deepcopy(observation_space))


IMAGES = guess(None, spaces.Box(0, 255, (36, 36, 1), np.uint8))
PARTS = guess(spaces.Box(-1, 1, (2,)), spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Discrete(2)))
BACKDOOR = {"attack": "backdoor", "attack_kwargs": {"trigger": {0: 3.0}, "target": 0}}
FEDPG = {
    "discrete": {},
    "box": {"env": "Pendulum-v1"},
    "images": {"env": IMAGES, "policy": "CnnPolicy"},
    "dict": {"env": PARTS, "policy": "MultiInputPolicy"},
    "masks": {"env": Blocked},
    "scsg": {"aggregator": "fedpg_br"},
    "fltrust": {"aggregator": "fltrust"},
    "backdoor": BACKDOOR,
    "groups": {"env": "Pendulum-v1", "n_groups": 3},
}
FEDERATED = {algorithm.__name__: functools.partial(federated, algorithm) for algorithm in CASES}
FEDERATED |= {name: functools.partial(contrib, name) for name in CONTRIB}
FEDERATED |= {
    "backdoor": functools.partial(federated, **BACKDOOR),
    "poison": functools.partial(federated, attack="constant_action"),
    "images": lambda **options: Federated(
        "CnnPolicy", IMAGES, PPO, CASES[PPO][1], 32, n_agents=3, n_rounds=2, seed=0, **{"n_workers": 1} | options
    ),
}


def observations(model, count=20):
    model.observation_space.seed(0)
    return [model.observation_space.sample() for _ in range(count)]


def actions(player, inputs):
    return np.array([player.predict(each, deterministic=True)[0] for each in inputs])


@pytest.mark.parametrize("name", FEDPG)
def test_fedpg_sends_the_gradients_of_the_cpu(name):
    options = {"engine": "general", "normalize_observations": False, "n_rounds": 1, "aggregator": "fedavg"} | FEDPG[
        name
    ]
    gpu, cpu = (small(device=device, **options).learn() for device in ("cuda", "cpu"))
    assert {policy.device.type for policy in gpu.policies} == {"cuda"}
    ours, reference = (model.last_report.groups[0].update for model in (gpu, cpu))
    assert np.linalg.norm(ours - reference) < 0.02 * np.linalg.norm(reference)


@pytest.mark.parametrize("name", FEDPG)
def test_fedpg_resumes_exactly_with_any_number_of_workers(name):
    model = small(device="cuda", **FEDPG[name]).learn()
    model.save("model")
    resumed = FedPG.load("model", FEDPG[name].get("env"), device="cuda", n_workers=2)
    before = weights(model)
    assert np.array_equal(weights(resumed.learn()), weights(model.learn()))
    assert not np.array_equal(before, weights(model))
    assert not resumed.faults


@pytest.mark.parametrize("name", FEDERATED)
def test_federated_resumes_exactly_with_any_number_of_workers(name):
    model = FEDERATED[name](device="auto").learn()
    assert model.policy.device.type == "cuda"
    model.save("model")
    model.save_replay_buffer("sites")
    env = {"images": IMAGES, "MaskablePPO": CONTRIB["MaskablePPO"][0]}.get(name)
    resumed, before = Federated.load("model", env, n_workers=2), weights(model)
    resumed.load_replay_buffer("sites")
    assert np.array_equal(weights(resumed.learn()), weights(model.learn()))
    assert not np.array_equal(before, weights(model))
    assert not resumed.faults


@pytest.mark.parametrize("make", [functools.partial(small, "Pendulum-v1"), functools.partial(federated, SAC)])
def test_every_way_out_acts_as_the_model_does(make):
    model = make(device="cuda").learn()
    expected = actions(model, inputs := observations(model))
    model.save("model")
    export(model, "policy.pt2")
    for other in (type(model).load("model", device="cpu"), model.to_sb3()):
        assert actions(other, inputs) == pytest.approx(expected, abs=1e-4)
    assert th.export.load("policy.pt2").module()(th.as_tensor(np.array(inputs))).numpy() == pytest.approx(
        expected, abs=1e-4
    )
    assert model.policy.device.type == "cuda"
    (personal,) = model.personalize(agents=[0], n_rounds=2, n_episodes=2)
    assert np.isfinite([personal.personalization.tuned_return, evaluate(personal, "Pendulum-v1", 1)]).all()


def test_files_from_a_gpu_train_on_where_there_is_none():
    small(device="cuda").learn().save("fedpg")
    model = federated(SAC, device="cuda").learn()
    model.save("sac")
    model.save_replay_buffer("sites")
    script = """from sb3_frl import Federated, FedPG
sac = Federated.load("sac", n_workers=1)
sac.load_replay_buffer("sites")
print([(model.learn().num_rounds, model.device.type) for model in (sac, FedPG.load("fedpg", n_workers=1))])"""
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output([sys.executable, "-c", script], env=variables) == b"[(4, 'cpu'), (4, 'cpu')]\n"


@pytest.mark.parametrize("cls", [FedPG, Federated])
@pytest.mark.parametrize(("theirs", "ours"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_an_sb3_model_comes_in_from_the_other_device(cls, theirs, ours):
    stock = trained_under_vec_normalize(device=theirs)
    env = guess(stock.action_space, stock.observation_space)
    model = cls.from_sb3(stock, env, device=ours, n_agents=3, n_rounds=1, n_workers=1)
    inputs = observations(model)
    expected = actions(stock, map(stock.get_vec_normalize_env().normalize_obs, inputs))
    assert actions(model, inputs) == pytest.approx(expected, abs=1e-4)
    assert (stock.device.type, model.learn().policy.device.type) == (theirs, ours)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_members_on_both_devices_vote_as_on_the_cpu(env):
    def ensemble(*devices):
        return EnsembleVotingPolicy([small(env, device=device, seed=seed) for seed, device in enumerate(devices)])

    mixed, plain = ensemble("cuda", "cpu", "cuda"), ensemble("cpu", "cpu", "cpu")
    inputs = np.array(observations(plain)).clip(-3, 3)
    mixed.save("ensemble")
    for other in (mixed, EnsembleVotingPolicy.load("ensemble", device="cuda")):
        assert other.certify(inputs, n_byzantine=1)[0] == pytest.approx(plain.predict(inputs)[0], abs=1e-4)


def test_a_sweep_with_a_users_env_runs_after_the_gpu_was_used():
    th.zeros(1, device="cuda")
    gym.register("GpuGuess-v0", Guess)
    settings = {"n_agents": 3, "n_rounds": 2, "algorithm": "PPO", "algorithm_kwargs": CASES[PPO][1], "local_steps": 32}
    keys = {"env": "GpuGuess-v0", "set": settings, "grid": {"device": ["auto", "cuda"]}, "seeds": 2}
    rows = sweep(keys, "out", n_workers=2, progress_bar=False)
    assert [row["error"] for row in rows if row.get("error")] == []
    assert all(-6 <= float(row["test_reward"]) <= 0 for row in rows)

"""RL Zoo's own files, read from the installed package, and the settings in them that count steps."""

import copy
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import OFF_POLICY, Reach, federated, site_learners, weights
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from typer.testing import CliRunner

from sb3_frl import Federated, FedPG
from sb3_frl.algorithms import configs
from sb3_frl.cli import app
from sb3_frl.experiments import plan
from sb3_frl.network import terms
from sb3_frl.sources.base import SpacesOnly

ONE_ROUND = {"n_agents": 2, "n_rounds": 1, "n_workers": 1, "local_steps": 8, "seed": 0, "aggregator": "fedavg"}


def first_learner(name, env_id, **overrides):
    model = Federated.from_config(name, env_id, **ONE_ROUND | overrides).learn()
    assert not model.faults
    return site_learners(model)[0]


def test_each_site_gets_the_entrys_arguments_envs_and_steps():
    entry = configs.yaml_files.read(configs.zoo_folder() / "ppo.yml")["MountainCar-v0"]
    learner = first_learner("ppo", "MountainCar-v0")
    assert (learner.n_envs, learner.n_steps, learner.n_epochs) == (entry["n_envs"], entry["n_steps"], entry["n_epochs"])
    assert learner.get_vec_normalize_env().norm_reward
    assert Federated.from_config("ppo", "MountainCar-v0", n_agents=3).default_timesteps == 3 * entry["n_timesteps"]


def test_the_files_name_says_the_algorithm_or_else_the_user_must():
    path = configs.zoo_folder() / "sac.yml"
    assert type(first_learner(path, "Pendulum-v1")) is SAC
    with pytest.raises(ValueError, match=r"Federated\.from_config"):
        FedPG.from_config(path, "Pendulum-v1")
    shutil.copy(path, "tuned.yml")
    with pytest.raises(ValueError, match="does not say which algorithm"):
        Federated.from_config("tuned.yml", "Pendulum-v1")
    named, told = (
        Federated.from_config(*args, **extra)
        for args, extra in [((path, "Pendulum-v1"), {}), (("tuned.yml", "Pendulum-v1"), {"algorithm": "SAC"})]
    )
    assert (told.settings, told.default_timesteps) == (named.settings, named.default_timesteps)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"n_steps": 4}, (4, 8, 3000)),
        ({"algorithm_kwargs": {"n_steps": 4}, "envs_per_site": 2}, (4, 2, 3000)),
        ({"algorithm_kwargs.n_steps": 4, "n_envs": 3, "n_timesteps": 10}, (4, 3, 10)),
        ({"steps_per_site": 10}, (32, 8, 30)),
        ({"n_rounds": 2}, (32, 8, None)),
    ],
)
def test_an_override_wins_however_it_is_written(overrides, expected):
    Path("a2c.yml").write_text("default: {n_timesteps: 1e3, n_steps: 32, n_envs: 8}")
    model = Federated.from_config("a2c.yml", "CartPole-v1", n_agents=3, **overrides)
    assert (model.algorithm_kwargs["n_steps"], model.envs_per_site, model.default_timesteps) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("tua: 0.1", "did you mean 'tau'"),
        ("noise_type: pink, noise_std: 1", "Unknown noise_type"),
        ("noise_type: normal", "needs a noise_std"),
        ("noise_std: 1", "needs a noise_type"),
        ("tau: 0.1, algorithm_kwargs: {tau: 0.2}", "keep one"),
        ("callback: os.system", "python -m sb3_frl.zoo"),
        ("env_wrapper: ae.wrapper.AutoencoderWrapper", "Unknown env_wrapper"),
        ("env_wrapper: mine.TimeLimit", "Unknown env_wrapper"),
        ("env_kwargs: {max_episode_steps: true}", "positive whole number"),
    ],
)
def test_an_entry_that_cannot_be_used_names_the_reason(keys, message):
    Path("td3.yml").write_text(f"default: {{{keys}}}")
    with pytest.raises(ValueError, match=message):
        Federated.from_config("td3.yml", "Pendulum-v1")


def test_named_noise_and_her_reach_the_sites(monkeypatch):
    noise = first_learner("td3", "MountainCarContinuous-v0", policy_kwargs={"net_arch": [8]}).action_noise
    assert (type(noise), noise._sigma.tolist()) == (OrnsteinUhlenbeckActionNoise, [0.5])
    monkeypatch.setitem(gym.registry, "FetchReach-v1", gym.envs.registration.EnvSpec("FetchReach-v1", Reach))
    learner = first_learner("sac", "FetchReach-v1", learning_starts=6, batch_size=4, buffer_size=99)
    assert (type(learner.replay_buffer), learner.learning_starts, learner._n_updates) == (HerReplayBuffer, 6, 2)


def test_sites_that_differ_go_with_normalize_and_frame_stack():
    sites = [{"count": 2}, {"env_kwargs": {"max_episode_steps": 3}}]
    options = {"sites": sites, "normalize": True, "frame_stack": 2, "n_steps": 2, "batch_size": 16, "n_epochs": 1}
    model = Federated.from_config("ppo", "CartPole-v1", **ONE_ROUND | options | {"n_agents": None}).learn()
    assert model.observation_space.shape == (8,)
    model.save("model")
    assert (Federated.load("model").evaluate_sites(1) == 3).tolist() == [False, False, True]


def test_the_atari_recipe_trains_and_reports_whole_games():
    options = {"n_envs": 1, "n_steps": 60, "n_agents": 1, "env_kwargs": {"max_num_frames_per_episode": 250}}
    model = Federated.from_config("a2c", "BreakoutNoFrameskip-v4", **ONE_ROUND | options)
    before = weights(model)
    _, lengths = model.learn().last_report.episodes()
    assert model.observation_space.shape == (4, 84, 84)
    assert not np.array_equal(weights(model), before)
    assert site_learners(model)[0].rollout_buffer.episode_starts.sum() > 1 + len(lengths)  # lives were lost
    assert set(lengths) == {250}


def test_the_command_line_and_sweeps_take_an_entry():
    command = ["train", "Pendulum-v1", "--config", "td3", "--out", "run", "--set", "n_agents=3", "--set", "n_workers=1"]
    for more in (["--set", "steps_per_site=256"], ["--set", "steps_per_site=512", "--resume"]):
        result = CliRunner().invoke(app, command + more, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert Federated.load("run/model").num_timesteps == 3 * 512
    runs = plan.load({"config": "dqn", "env": "CartPole-v1", "seeds": 1, "grid": {"n_agents": [3, 4]}}).runs
    assert [(run.build().algorithm, run.build().default_timesteps) for run in runs] == [
        ("DQN", 150_000),
        ("DQN", 200_000),
    ]


@pytest.mark.parametrize(
    ("given", "options", "at_a_site"),
    [
        ((1000, 10_000), {}, (250, 2500)),
        ((1000, 10_000), {"n_groups": 2}, (500, 5000)),
        ((1000, 10_000), {"participation": 0.5}, (250, 5000)),
        ((20, 64), {}, (8, 32)),  # at least a minibatch, and a round
        ((4, 10), {}, (4, 10)),
    ],
)
def test_counts_are_divided_among_the_sites_and_a_real_site_gets_its_part(given, options, at_a_site):
    names = ("learning_starts", "target_update_interval")
    model = federated(
        DQN,
        n_agents=4,
        algorithm_kwargs=OFF_POLICY | dict(zip(names, given, strict=True)),
        aggregator="fedavg",
        **options,
    )
    offered, spaces, most = (
        terms.offer(model, None),
        SpacesOnly(model.observation_space, model.action_space),
        terms.Limits(),
    )
    real = terms.build(offered, terms.read(offered, spaces, 500, most, {}), spaces, most, "cpu")
    for each in (model, real):
        assert tuple(map(each.method.recipe().arguments.get, names)) == at_a_site


def test_dqns_targets_become_the_shared_network_whenever_all_sites_together_have_taken_the_interval():
    model = federated(DQN, n_rounds=1, algorithm_kwargs=OFF_POLICY | {"target_update_interval": 2 * 3 * 32})
    shared = []
    for round_ in range(5):
        shared.append(copy.deepcopy(list(model.policy.q_net.parameters())))
        for learner in site_learners(model.learn()):
            th.testing.assert_close(list(learner.q_net_target.parameters()), shared[round_ // 2 * 2], rtol=0, atol=0)
    assert not th.equal(shared[2][-1], shared[4][-1])


@pytest.mark.filterwarnings("error")
def test_a_long_warm_up_is_no_cause_for_a_warning():
    arguments = OFF_POLICY | {"learning_starts": 3 * 4 * 22}
    model = federated(DQN, algorithm_kwargs=arguments, local_steps=4, n_rounds=24)
    before = weights(model)
    assert not np.array_equal(weights(model.learn()), before)
    assert not any(agent["suspect"] for agent in model.health())

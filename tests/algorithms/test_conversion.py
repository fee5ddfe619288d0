"""From SB3 and back to it: the same actions, in an interpreter without this package too."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import OFF_POLICY, Blocked, Guess, federated, site_learners, small, trained_under_vec_normalize, weights
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import LinearSchedule

from sb3_frl import Federated, FedPG, evaluate
from sb3_frl.envs.heating import heating_sites

RAW, BOX, CHOICE = spaces.Box(280, 300, (2,)), spaces.Box(-1, 2, (1,)), spaces.Discrete(3)
DICT = spaces.Dict({"a": RAW, "b": spaces.Discrete(3), "c": spaces.Box(0, 50, (3,))})
FEW = {"n_agents": 2, "n_rounds": 1, "n_workers": 1, "seed": 0}
ROLLOUT = {"n_steps": 8, "batch_size": 8}
SOURCES = {
    PPO: (BOX, {"use_sde": True, "clip_range": LinearSchedule(0.3, 0, 1), "gamma": 0.9}),
    A2C: (CHOICE, {"use_rms_prop": False}),
    DQN: (CHOICE, OFF_POLICY | {"n_steps": 2}),
    SAC: (BOX, OFF_POLICY | {"train_freq": 8}),
    TD3: (BOX, OFF_POLICY | {"train_freq": 8, "action_noise": NormalActionNoise(np.zeros(1), np.ones(1))}),
    DDPG: (BOX, OFF_POLICY | {"train_freq": 8}),
    TQC: (BOX, OFF_POLICY | {"train_freq": 8}),
    CrossQ: (BOX, OFF_POLICY | {"train_freq": 8}),
    QRDQN: (CHOICE, OFF_POLICY),
    TRPO: (BOX, ROLLOUT),
    MaskablePPO: (CHOICE, ROLLOUT),
    RecurrentPPO: (BOX, ROLLOUT | {"n_epochs": 1, "policy_kwargs": {"net_arch": [8], "lstm_hidden_size": 4}}),
}


def states(space, count=200):
    batched = gym.vector.utils.batch_space(space, count)
    batched.seed(0)
    return batched.sample()


def actions(model, observations, **masks):
    return model.predict(observations, deterministic=True, **masks)[0]


def of_source(source, observations):
    return actions(source, source.get_vec_normalize_env().normalize_obs(observations))


@pytest.mark.parametrize("algorithm", SOURCES)
def test_every_algorithm_comes_in_from_its_file_and_goes_out(algorithm):
    (space, options), seen = SOURCES[algorithm], states(RAW)
    env = lambda: (Blocked if algorithm is MaskablePPO else Guess)(space, copy.deepcopy(RAW))  # noqa: E731
    source = trained_under_vec_normalize(algorithm, env, next(iter(algorithm.policy_aliases)), **options)
    source.save("source")
    source.get_vec_normalize_env().save("statistics.pkl")
    with pytest.raises(ValueError, match="vec_normalize="):
        Federated.from_sb3("source", env)
    model = Federated.from_sb3("source", env, vec_normalize="statistics.pkl", local_steps=16, **FEW)
    np.testing.assert_allclose(actions(model, seen), of_source(source, seen), atol=1e-4)
    if "learning_starts" in options:
        assert model.method.recipe().arguments["learning_starts"] == 2000
    if algorithm in (SAC, TQC):
        assert model.to_sb3().log_ent_coef == source.log_ent_coef != 0
    model.save("model")
    loaded = Federated.load("model", env, n_workers=1).learn()
    site, before = site_learners(loaded)[0], source.get_vec_normalize_env().ret_rms
    assert (
        type(site) is algorithm and site.n_envs == 2 and site.get_vec_normalize_env().ret_rms.count > before.count + 15
    )
    assert all(
        getattr(site, name) == getattr(source, name) for name in ("gamma", "learning_rate", "use_sde", "n_steps")
    )
    assert np.array_equal(loaded.learners[0].scaling()[0], model.learners[0].scaling()[0])
    loaded.to_sb3().save("stock")
    np.testing.assert_array_equal(actions(algorithm.load("stock"), seen), actions(loaded, seen))


@pytest.mark.parametrize("cls", [FedPG, Federated])
def test_the_statistics_go_into_the_policy_unless_the_env_has_them(cls):
    env, seen = (lambda: Guess(BOX, copy.deepcopy(DICT))), states(DICT)
    options = {"policy_kwargs": {"net_arch": {"pi": [4], "vf": [3]}, "share_features_extractor": False}}
    source = trained_under_vec_normalize(PPO, env, "MultiInputPolicy", {"norm_obs_keys": ["a"]}, **options)
    expected, before, venv = of_source(source, seen), source.policy.parameters_to_vector(), source.get_env()
    model, wrapped = cls.from_sb3(source, env, **FEW | {"n_groups": 2}), cls.from_sb3(source, venv, **FEW)
    np.testing.assert_allclose(actions(model, seen), expected, atol=1e-5)
    np.testing.assert_array_equal(actions(wrapped, venv.normalize_obs(seen)), expected)
    for stock in (wrapped.to_sb3(), model.to_sb3(model.policies[1])):
        np.testing.assert_allclose(actions(stock, seen), expected, atol=1e-5)
        np.testing.assert_array_equal(actions(cls.from_sb3(stock, env, **FEW), seen), actions(stock, seen))
    assert not np.array_equal(weights(wrapped), weights(wrapped.learn()))
    assert np.array_equal(source.policy.parameters_to_vector(), before)


def test_an_actors_own_extractor_is_not_mixed_up_with_the_critics():
    env, options = Guess(BOX, spaces.Box(0, 255, (36, 36, 1), np.uint8)), {"share_features_extractor": False}
    source, seen = PPO("CnnPolicy", env, policy_kwargs=options), states(env.observation_space, 5)
    model = FedPG.from_sb3(source, env, **FEW)
    np.testing.assert_array_equal([actions(model, seen), actions(model.to_sb3(), seen)], [actions(source, seen)] * 2)


def test_a_first_learn_does_not_spoil_a_trained_policy():
    sites = heating_sites(6)
    options = {"n_workers": 1, "n_rounds": 20, "seed": 0}
    source = FedPG("MlpPolicy", sites, **options | {"n_rounds": 100}).learn().to_sb3()
    model = FedPG.from_sb3(source, sites, **options)
    before = model.evaluate_sites().mean()
    assert before > -12 and model.learn().evaluate_sites().mean() > before - 0.2


def test_stock_files_load_train_and_save_without_this_package():
    tanh = small("Pendulum-v1", policy_kwargs={"net_arch": [8], "output_tanh": True, "activation_fn": th.nn.ReLU})
    masked, personal = small(Blocked(CHOICE, DICT), "MultiInputPolicy"), small(Guess(BOX, RAW))
    masked.learn().save("masked")
    cases = []
    for model in (tanh.learn(), FedPG.load("masked"), personal.learn(), federated(SAC).learn()):
        policy = model.personalize(2, n_episodes=1, agents=[0])[0] if model is personal else model.policy
        stock, seen = model.to_sb3(policy), states(model.observation_space)
        seen = 40 * seen if model is tanh else seen  # far enough out to be clipped
        stock.save(f"stock{len(cases)}")
        cases.append((type(stock), seen, actions(policy, seen)))
    assert [case[0] for case in cases] == [PPO, MaskablePPO, PPO, SAC]
    Path("cases").write_bytes(pickle.dumps(cases))
    script = """
import pickle, sys
sys.modules["sb3_frl"] = None
import gymnasium as gym, numpy as np
for index, (algorithm, seen, expected) in enumerate(pickle.load(open("cases", "rb"))):
    algorithm.load(f"stock{index}").save("again")
    np.testing.assert_allclose(algorithm.load("again").predict(seen, deterministic=True)[0], expected, atol=1e-6)
algorithm.load("again", gym.make("Pendulum-v1")).learn(16)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    back = FedPG.from_sb3("stock0", "Pendulum-v1", **FEW)
    assert back.engine_name == "compiled" and evaluate(back, n_episodes=1) == evaluate(tanh, n_episodes=1)


def test_refusals():
    env, source = (lambda: Guess(spaces.Box(-1, 1, (1,)), RAW)), trained_under_vec_normalize()
    small().save("ours")
    Path("text.zip").write_text("text")
    for call, message in {
        lambda: FedPG.from_sb3("ours", env): "FedPG.load",
        lambda: FedPG.from_sb3("text", env): "not an SB3 model",
        lambda: FedPG.from_sb3(source.policy, env): "model or its file",
        lambda: FedPG.from_sb3(source, "Pendulum-v1"): "spaces do not match",
        lambda: FedPG.from_sb3(source, env, normalize_observations=False): "statistics",
        lambda: FedPG.from_sb3(source, env, policy_kwargs={"activation_fn": th.nn.ELU}): "activation_fn=Tanh",
        lambda: FedPG.from_sb3(source, env, policy_kwargs={"net_arch": [3]}): "do not fit",
        lambda: FedPG.from_sb3(PPO("MlpPolicy", env()), env, policy_kwargs={"net_arch": [64]}): "do not fit",
        lambda: FedPG.from_sb3(source, env, n_agent=3): "n_agents",
        lambda: FedPG.from_sb3(federated(DQN).to_sb3(), "CartPole-v1"): "Federated.from_sb3",
        lambda: small(n_groups=2).to_sb3(): r"policies\[0\]",
        lambda: small(Guess(spaces.Discrete(2, start=1))).to_sb3(): "start",
    }.items():
        with pytest.raises(ValueError, match=message):
            call()

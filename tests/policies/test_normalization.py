"""Observation normalisation is a part of the policy."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Guess, by_hand, federated, small, weights
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize, sync_envs_normalization

from sb3_frl import EnsembleVotingPolicy, FedPG, Reply, evaluate

SCALE, OFFSET = np.array([1000, 0.01, 50, 3]), np.array([293, -5, 120, 0])


def in_raw_units(env_id="CartPole-v1"):
    env = gym.make(env_id)
    (size,) = env.observation_space.shape
    space = spaces.Box(-np.inf, np.inf, (size,))
    return gym.wrappers.TransformObservation(env, lambda x: (x * SCALE[:size] + OFFSET[:size]).astype("f"), space)


def scaling(model, group=0):
    return model.learners[group].scaling()[0]


@pytest.mark.parametrize(
    ("make", "env_id"),
    [
        (lambda env: small(env, attack="sign_flip", n_groups=2, engine="general", n_rounds=4), "CartPole-v1"),
        (lambda env: federated(PPO, env), "CartPole-v1"),
        (lambda env: federated(SAC, env), "Pendulum-v1"),
    ],
)
def test_training_is_the_same_in_any_units(make, env_id):
    clean, raw = make(env_id).learn(), make(lambda: in_raw_units(env_id)).learn()
    np.testing.assert_allclose(weights(raw), weights(clean), atol=2e-3)
    size = len(scaling(raw)[0])
    np.testing.assert_allclose(scaling(raw)[1] * SCALE[:size], scaling(clean)[1], rtol=1e-2)


@given(st.integers(0, 10**6), st.sampled_from([np.nan, np.inf, 1e30, -1e30, 0.0]))
def test_the_scaling_is_that_of_the_honest_agents_pooled_data_whatever_a_minority_reports(seed, lie):
    model, generator = small(n_agents=5), np.random.default_rng(seed)
    data = generator.normal(size=(3, 20, 4)) * SCALE + OFFSET + generator.normal(size=(3, 1, 4))
    for round_, samples in enumerate(data):
        update = model.broadcast()[0].parameters * 0
        for agent in range(5):
            moments = [samples.mean(0), samples.var(0)] if agent > 1 else np.full((2, 4), lie)
            assert model.submit(Reply(agent, round_, update, moments=np.array(moments))) == "accepted"
        model.finish_round()
    pooled = data.reshape(-1, 4)
    np.testing.assert_allclose(scaling(model)[:2], [pooled.mean(0), 1 / pooled.std(0)], rtol=1e-5)


@pytest.mark.parametrize("value", [0.0, 293.15, 1e12])
def test_a_constant_feature_is_zero_and_bounded_if_it_ever_changes(value):
    def make():
        space = spaces.Box(-np.inf, np.inf, (5,), np.float64)
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: np.append(x, value), space)

    extractor = small(make, n_rounds=3).learn().policy.features_extractor
    assert extractor(th.tensor([[0, 0, 0, 0, value], [0, 0, 0, 0, 2 * value + 1]]))[:, 4].tolist() == [0, 10]


def test_only_vector_parts_are_normalised_and_by_default_not_for_an_extractor_of_the_users():
    space = spaces.Dict(a=spaces.Box(100, 101, (2,)), b=spaces.Discrete(3), c=spaces.Box(-9, -5, (1, 3)))
    model = small(lambda: Guess(observation_space=space), "MultiInputPolicy", n_rounds=4).learn()
    np.testing.assert_allclose(scaling(model)[0], [100.5] * 2 + [-7] * 3, atol=0.4)
    mine = {"features_extractor_class": type("Mine", (FlattenExtractor,), {})}
    assert not small(policy_kwargs=mine).normalizes
    assert scaling(small(policy_kwargs=mine, normalize_observations=True).learn())[0].all()
    assert not FedPG.from_config("fang2025", "CartPole-v1").normalizes
    with pytest.raises(ValueError, match="Only vector observations"):
        small("FrozenLake-v1", normalize_observations=True)


@pytest.mark.parametrize("make", [small, lambda env, **options: federated(DQN, env, **options)])
def test_it_travels_with_the_policy(make):
    model = make(in_raw_units, n_groups=3).learn()
    observations = (np.random.default_rng(0).normal(size=(200, 4)) / 10 * SCALE + OFFSET).astype("f")
    each = np.array([policy.predict(observations, deterministic=True)[0] for policy in model.policies])
    expected = each.sum(axis=0) > 1
    assert len(set(map(bytes, (scaling(model, group) for group in range(3))))) == 3
    model.save("model")
    model.policy.save("ensemble")
    for player in (model, type(model).load("model"), EnsembleVotingPolicy.load("ensemble")):
        assert np.array_equal(player.predict(observations)[0], expected)
    model.policies[0].save("policy")
    assert np.array_equal(type(model.policies[0]).load("policy").predict(observations, deterministic=True)[0], each[0])


def test_a_scaling_that_is_set_on_the_policy_is_carried_on():
    donor, model = small(in_raw_units, n_rounds=20).learn(), small(n_rounds=1)
    model.set_parameters(donor.get_parameters())
    np.testing.assert_allclose(scaling(model.learn())[0, 0], 293 * 20 / 21, rtol=0.1)


def test_a_transport_that_carries_only_updates_trains_on_raw_observations():
    model = by_hand(small(), small(), 3, lambda reply: Reply(*reply[:3]))
    assert scaling(model).tolist() == model.broadcast()[0].scaling.tolist() == [[0] * 4, [1] * 4, [np.inf] * 4]


@pytest.mark.parametrize("make", [lambda env: small(env, n_rounds=6), lambda env: federated(env=env)])
def test_a_new_vec_normalize_hands_its_job_to_the_policy(make):
    def score(model, env):
        env.seed(0)
        return evaluate_policy(model, env, 2, warn=False)[0]

    venv, other = (VecNormalize(DummyVecEnv([in_raw_units]), norm_reward=False) for _ in range(2))
    model = make(venv).learn()
    assert np.array_equal(weights(model), weights(make(in_raw_units).learn()))
    model.save("model")
    venv.save("statistics.pkl")
    sync_envs_normalization(venv, other)
    loaded, expected = type(model).load("model"), score(model, DummyVecEnv([in_raw_units]))
    for env in (venv, other, VecNormalize.load("statistics.pkl", DummyVecEnv([in_raw_units]))):
        env.seed(0)
        assert np.array_equal(env.reset()[0], in_raw_units().reset(seed=0)[0])
        assert score(loaded, env) == expected
    assert evaluate(loaded, in_raw_units) == evaluate(model, in_raw_units) == model.evaluate_sites()[0]
    fresh = VecNormalize(DummyVecEnv([in_raw_units]), norm_reward=False)
    model.learn(callback=EvalCallback(fresh, eval_freq=1, n_eval_episodes=1, warn=False, verbose=0))
    assert fresh.reset()[0, 0] > 200


@pytest.mark.parametrize("training", [False, True])
def test_a_vec_normalize_with_statistics_is_left_as_it_is_and_is_part_of_the_env(training):
    venv = VecNormalize(make_vec_env(in_raw_units, 2))
    PPO("MlpPolicy", venv, n_steps=32, n_epochs=1).learn(1)
    venv.training, before = training, copy.deepcopy(venv.obs_rms)
    model = small(venv, n_groups=2).learn()
    assert np.array_equal(venv.obs_rms.mean, before.mean)

    def by_hand_env():
        return gym.wrappers.TransformObservation(in_raw_units(), venv.normalize_obs, None)

    assert np.array_equal(weights(model), weights(small(by_hand_env, n_groups=2, normalize_observations=False).learn()))
    model.save("model")
    assert evaluate(FedPG.load("model"), in_raw_units) == evaluate(model.policy, in_raw_units)
    bare = EnsembleVotingPolicy(model.policies)
    bare.fixed_statistics = None
    assert evaluate(bare, by_hand_env) == evaluate(model, in_raw_units)
    (personal,) = model.personalize(1, n_episodes=1, agents=[0])
    assert personal.fixed_statistics is model.fixed_statistics
    with pytest.raises(ValueError, match="trained on raw observations"):
        small(in_raw_units).set_env(venv)


def test_an_ensemble_keeps_the_statistics_that_its_members_share_and_refuses_others():
    venv = VecNormalize(make_vec_env(in_raw_units, 2))
    first = PPO("MlpPolicy", venv, n_steps=64, seed=0).learn(1)
    EnsembleVotingPolicy([first, first, small(venv)]).save("ensemble")
    assert evaluate(EnsembleVotingPolicy.load("ensemble"), in_raw_units) == evaluate(first, in_raw_units)
    assert evaluate(first, in_raw_units) != evaluate(first.policy, in_raw_units)
    with pytest.raises(ValueError, match="different VecNormalize statistics"):
        EnsembleVotingPolicy([first, small(in_raw_units)])
    members = [small(VecNormalize(make_vec_env(in_raw_units))) for _ in range(2)]
    assert EnsembleVotingPolicy(members).fixed_statistics is None


def test_weights_for_raw_observations_go_on_getting_those():
    donor = small(normalize_observations=False, aggregator="median", momentum=0.0).learn()
    donor.save("donor")
    model = small(aggregator="median", momentum=0.0).learn()
    model.set_parameters("donor.zip")
    np.testing.assert_allclose(weights(model.learn()), weights(donor.learn()), atol=1e-6)
    with pytest.raises(ValueError, match="cannot change on loading"):
        FedPG.load("donor", normalize_observations=True)


def test_a_minority_that_alone_sends_summaries_or_a_majority_that_is_silent_blinds_nobody_for_long():
    model = by_hand(small(), small(), 2, lambda reply: reply if reply.agent == 0 else Reply(*reply[:3]))
    assert model.broadcast()[0].scaling[1].tolist() == [1] * 4
    model = small(n_agents=9, n_groups=3, n_rounds=9)
    for _ in range(4):
        for sent in model.broadcast():
            for agent in sent.agents[: 3 if sent.group else 1]:
                model.submit(model.reply(sent, agent))
        model.finish_round()
    assert (model.broadcast()[0].scaling[1] > 1).any()
    with pytest.raises(ValueError, match="leave one out"):
        small(VecNormalize(make_vec_env("CartPole-v1")), normalize_observations=False)

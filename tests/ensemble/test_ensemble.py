import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Guess, small
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_frl import EnsembleEvalCallback, EnsembleVotingPolicy, aggregate, evaluate_ensemble
from sb3_frl.ensemble import votes

OBSERVATION = np.zeros(2, np.float32)


class Fixed(BasePolicy):
    def __init__(self, action, space):
        super().__init__(spaces.Box(-1, 1, (2,)), space)
        self.action = th.tensor(action)

    def _predict(self, observation, deterministic=False):
        return self.action.expand(len(observation), *self.action.shape)


def fixed(actions, space, **options):
    return EnsembleVotingPolicy([Fixed(action, space) for action in actions], **options)


def members(env_id):
    classes = [PPO, A2C, DQN] if env_id == "CartPole-v1" else [PPO, SAC, TD3]
    models = [
        cls("MlpPolicy", env_id, seed=seed, policy_kwargs={"net_arch": [16]}, device="cpu")
        for seed, cls in enumerate(classes)
    ]
    return [*models, small(env_id), small(env_id, seed=1).policy]


@pytest.mark.parametrize("k", range(1, 8))
def test_theorem_1_is_sound_and_tight_for_every_vote_count(k):
    tallies = [counts for counts in itertools.product(range(k + 1), repeat=4) if sum(counts) == k]
    for counts in tallies:
        certificate = fixed(np.repeat(range(4), counts), spaces.Discrete(4)).certify(OBSERVATION)
        winner = np.argmax(counts)
        # Reaching another tally takes as many attackers as votes have to move.
        fewest = min(np.maximum(np.subtract(counts, other), 0).sum() for other in tallies if np.argmax(other) != winner)
        assert (certificate.actions, certificate.tolerance) == (winner, fewest - 1)
        assert certificate.radius == (0 if fewest > 1 else np.inf)


def test_an_abstainer_counts_as_an_attacker_whatever_it_would_have_voted():
    for ballots in itertools.product(range(3), repeat=5):
        cast = np.array(ballots).reshape(5, 1, 1)
        winner, tolerance = votes.majority(cast, np.arange(5)[:, None] > 0, np.array([3]))
        for vote in range(3):
            cast[0] = vote
            clean_winner, clean_tolerance = votes.majority(cast, np.ones((5, 1), bool), np.array([3]))
            assert tolerance < 0 or (winner == clean_winner and tolerance <= clean_tolerance)


def test_components_vote_alone_and_the_weakest_decides_the_tolerance():
    certificate = fixed([[2, 0], [2, 1], [2, 1], [2, 1], [2, 0]], spaces.MultiDiscrete([3, 2])).certify(OBSERVATION)
    assert (certificate.actions.tolist(), certificate.tolerance) == ([2, 1], 0)
    assert fixed([[1, 0], [1, 1], [0, 0]], spaces.MultiBinary(2)).predict(OBSERVATION)[0].tolist() == [1, 0]


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 3), st.sampled_from([0, 1e-4, 0.1, 3]), st.data())
def test_theorem_2_bounds_what_adversarial_members_can_do(seed, k, d, spread, data):
    generator, space = np.random.default_rng(seed), spaces.Box(-50, 50, (d,))
    actions = (generator.normal(size=d) + spread * generator.normal(size=(k, d))).astype(np.float32)
    n = data.draw(st.integers(0, (k - 1) // 2))
    clean = fixed(actions, space).certify(OBSERVATION, n)
    w = np.linalg.norm(actions - clean.actions, axis=1).max()
    assert clean.radius == pytest.approx(2 * w * (k - n) / (k - 2 * n), abs=3e-3)
    direction = generator.normal(size=d)
    for distance in (0.5 * w, 2 * w, 1000):
        corrupt = actions.copy()
        corrupt[np.argsort(actions @ direction)[:n]] = clean.actions + distance * direction
        attacked = fixed(corrupt, space).certify(OBSERVATION, n)
        assert np.linalg.norm(attacked.actions - clean.actions) <= min(clean.radius, attacked.radius)
    assert fixed(actions, space).certify(OBSERVATION, (k + 1) // 2).radius == np.inf


def test_other_continuous_votes_certify_nothing():
    actions, space = [[0.0], [1.0], [2.0], [6.0], [11.0]], spaces.Box(-20, 20, (1,))
    for vote, expected in {"geometric_median": 2, "mean": 4, "Trimmed-Mean": 3}.items():
        certificate = fixed(actions, space, vote=vote).certify(OBSERVATION)
        assert certificate.actions == pytest.approx([expected])
        assert np.isfinite(certificate.radius) == (vote == "geometric_median")


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Reacher-v5"])
def test_mixed_members_vote_as_they_predict_and_survive_saving(env_id):
    models, env = members(env_id), gym.make(env_id)
    ensemble = EnsembleVotingPolicy(models)
    observations = np.random.default_rng(0).normal(size=(40, *env.observation_space.shape)).astype(np.float32)
    each = np.array([model.predict(observations, deterministic=True)[0] for model in models])
    if env_id == "CartPole-v1":
        expected = stats.mode(each).mode
    else:
        expected = [aggregate(each[:, state], "geometric_median") for state in range(40)]
    np.testing.assert_allclose(ensemble.predict(observations)[0], expected, atol=1e-5)
    single = ensemble.predict(observations[3].tolist())[0]
    assert env.action_space.contains(single)
    assert np.array_equal(single, ensemble.predict(observations)[0][3])
    assert np.isfinite(evaluate_policy(ensemble, env, 1)[0])
    ensemble.save("ensemble")
    for ours, loaded in zip(
        ensemble.certify(observations), EnsembleVotingPolicy.load("ensemble").certify(observations), strict=True
    ):
        assert np.array_equal(ours, loaded)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("activation", [th.nn.ReLU, th.nn.ELU])
def test_a_member_with_nan_weights_abstains(env_id, activation):
    models = [PPO("MlpPolicy", env_id, seed=0, policy_kwargs={"activation_fn": activation}) for _ in range(5)]
    ensemble, observation = EnsembleVotingPolicy(models), gym.make(env_id).reset(seed=0)[0]
    before = ensemble.certify(observation, 2)
    models[2].policy.mlp_extractor.policy_net[0].weight.data[0, 0] = np.nan
    after = ensemble.certify(observation, 2)
    assert after.actions == before.actions
    assert (before.tolerance, after.tolerance, after.radius) == (2, 1, np.inf)
    assert np.isfinite(list(evaluate_ensemble(ensemble, env_id, 1).values())).all()


def test_groups_vote_on_dict_observations_and_on_actions_that_do_not_start_at_zero():
    for observation_space, policy in [(None, "MlpPolicy"), (spaces.Dict(a=spaces.Discrete(2)), "MultiInputPolicy")]:
        env = Guess(spaces.Discrete(3, start=5), observation_space, target=7)
        model = small(env, policy, n_groups=3, n_rounds=10, learning_rate=0.1).learn()
        assert model.policy.certify(env.reset(seed=0)[0])[:2] == (7, 1)


def test_the_evaluation_logs_rewards_agreement_and_certified_shares():
    ensemble = fixed([1, 1, 1, 1, 0], spaces.Discrete(3))
    results = evaluate_ensemble(ensemble, Guess(), 2, tensorboard_log="tb")
    expected = {"mean_reward": 0, "agreement": 0.8, "certified_states_1": 1, "certified_episodes_1": 1}
    expected |= {"certified_states_2": 0, "certified_episodes_2": 0, "member_4_reward": -3}
    assert {name: results[f"ensemble/{name}"] for name in expected} == pytest.approx(expected)
    assert set(EventAccumulator("tb").Reload().Tags()["scalars"]) == set(results)
    callback = EnsembleEvalCallback("CartPole-v1", eval_freq=500, n_eval_episodes=1)
    small(n_groups=3).learn(callback=callback)
    assert (
        callback.last_results["ensemble/certified_states_1"] >= callback.last_results["ensemble/certified_episodes_1"]
    )


def test_custom_members_load_only_with_consent():
    class Mine(FlattenExtractor):
        pass

    EnsembleVotingPolicy([PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"features_extractor_class": Mine})]).save("e")
    with pytest.raises(ValueError, match="allow_pickle=True"):
        EnsembleVotingPolicy.load("e")
    for consent in ({"allow_pickle": True}, {"custom_objects": {"features_extractor_class": Mine}}):
        assert type(EnsembleVotingPolicy.load("e", **consent).members[0].features_extractor).__name__ == "Mine"


def test_members_must_agree_on_their_spaces():
    with pytest.raises(ValueError, match="equal spaces"):
        EnsembleVotingPolicy([small(), small("Acrobot-v1")])


@pytest.mark.parametrize("env", ["CartPole-v1", "HalfCheetah-v5"])
def test_a_large_batch_gets_the_answers_of_its_parts(env, monkeypatch):
    monkeypatch.setattr(th, "get_num_threads", lambda: 3)
    ensemble = EnsembleVotingPolicy([PPO("MlpPolicy", env, seed=seed, device="cpu") for seed in range(5)])
    observations = np.random.default_rng(0).normal(size=(2001, *ensemble.observation_space.shape))
    whole, parts = ensemble.certify(observations), map(ensemble.certify, np.array_split(observations, 7))
    for values, *pieces in zip(whole, *parts, strict=True):
        assert np.array_equal(values, np.concatenate(pieces))
    assert np.array_equal(ensemble.predict(observations)[0], whole.actions)

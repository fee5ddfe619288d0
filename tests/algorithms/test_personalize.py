import functools
import math

import gymnasium as gym
import numpy as np
import pytest
from helpers import Guess, failing, federated, small, weights
from stable_baselines3 import DQN, PPO, SAC

from sb3_frl import EnsembleVotingPolicy, FedPG, evaluate
from sb3_frl.sites.personal import Tuner
from sb3_frl.sources import make_source
from sb3_frl.wrappers import OffsetSensor, ScaledSensor

SITES = [functools.partial(Guess, target=target) for target in (0, 0, 0, 0, 2)]


def vectors(policies):
    return np.array([policy.parameters_to_vector() for policy in policies])


@pytest.fixture(scope="module")
def model():
    return small(SITES, aggregator="median", n_rounds=18, learning_rate=0.03).learn()


def test_the_site_that_differs_gets_its_own_policy_and_the_others_keep_the_shared_one(model, tmp_path):
    policies = model.personalize(80, n_episodes=4, agents=[4, 1])
    assert [policy.personalization for policy in policies] == [(True, -6, 0), (False, 0, 0)]
    assert policies[1] is not model.policy
    actor = model.policy.action_net.weight
    assert policies[1].action_net.weight.equal(actor) and not policies[0].action_net.weight.equal(actor)
    policies[0].save(tmp_path / "own.pth")
    assert evaluate(type(policies[0]).load(tmp_path / "own.pth"), SITES[4]) == 0
    with pytest.raises(ValueError, match=r"MlpPolicy\.load"):
        FedPG.load(tmp_path / "own.pth")


def test_a_site_does_the_same_alone_from_a_broadcast(model):
    at_site = small(SITES[4], n_agents=5, aggregator="median", learning_rate=0.03)
    tuner = Tuner(at_site.method, model.broadcast(), seed=0, n_rounds=80, n_episodes=4)
    alone = tuner.policy(tuner.tune(make_source(SITES[4]), agent=4))
    assert alone.personalization.kept
    assert np.array_equal(*vectors([alone, *model.personalize(80, n_episodes=4, agents=[4])]))


def test_tuning_that_does_harm_is_not_kept(model, monkeypatch):
    """The site trains towards another action than its tests pay for."""
    train = Tuner._train
    monkeypatch.setattr(Tuner, "_train", lambda self, method, _, *ids: train(self, method, make_source(SITES[4]), *ids))
    (policy,) = model.personalize(80, n_episodes=4, agents=[0])
    assert policy.personalization == (False, 0, -6) and evaluate(policy, SITES[0]) == 0


@pytest.mark.parametrize("make", [small, *(functools.partial(federated, each) for each in (PPO, SAC, DQN))])
def test_nothing_goes_back_to_the_server(make):
    plain, asked = (make(n_agents=3, attack="sign_flip", n_rounds=1).learn() for _ in range(2))
    (policy,) = asked.personalize(2, n_episodes=1, agents=[1])
    assert type(policy) is type(asked.policy) and math.isfinite(policy.personalization.tuned_return)
    assert np.array_equal(weights(plain.learn()), weights(asked.learn()))
    assert (plain.num_timesteps, plain.health()) == (asked.num_timesteps, asked.health())


def test_a_federated_site_learns_its_own_task():
    model = federated(env=SITES[2:], aggregator="median", learning_rate=0.02, n_rounds=4).learn()
    kept, shared_return, tuned_return = model.personalize(15, n_episodes=2, agents=[2])[0].personalization
    assert kept and shared_return < -3 and tuned_return == 0


def test_a_site_whose_readings_the_shared_scaling_clips_gets_its_own():
    sites = ["CartPole-v1"] * 4 + [lambda: OffsetSensor(gym.make("CartPole-v1"), [2, 3], 100.0)]
    model = small(sites, aggregator="median", n_rounds=15, batch_size=16, horizon=100).learn()
    kept, shared_return, tuned_return = model.personalize(40, n_episodes=4, agents=[4])[0].personalization
    assert kept and shared_return < 15 and tuned_return > 60


def test_a_site_whose_readings_are_a_few_times_too_large_gets_its_own_scaling():
    model = FedPG("MlpPolicy", "Pendulum-v1", n_agents=4, n_rounds=80, n_workers=1, seed=0).learn()
    model.set_env(lambda: ScaledSensor(gym.make("Pendulum-v1"), [0, 1], 3.6))
    kept, shared_return, tuned_return = model.personalize(1, n_episodes=6, agents=[0])[0].personalization
    assert kept and tuned_return > shared_return + 200


def test_with_groups_a_site_must_beat_the_vote():
    model = small(SITES, n_groups=5, n_rounds=20, learning_rate=0.03).learn()
    same, other = model.personalize(2, n_episodes=2, agents=[0, 4])
    assert isinstance(same, EnsembleVotingPolicy) and len(same.members) == 5
    assert other.personalization == (True, -6, 0)


def test_workers_change_nothing_and_a_failing_site_keeps_the_shared_policy(tmp_path, caplog):
    sites = [lambda: gym.make("CartPole-v1")] * 2 + [failing("raise", tmp_path / "off")]
    small(sites).learn().save(tmp_path / "model")
    models = [FedPG.load(tmp_path / "model", sites, n_workers=count) for count in (1, 2)]
    (tmp_path / "off").touch()
    here, there = (model.personalize(8, n_episodes=2) for model in models)
    assert np.array_equal(vectors(here), vectors(there))
    assert [policy.personalization for policy in here[:2]] == [policy.personalization for policy in there[:2]]
    assert not there[2].personalization.kept and math.isnan(there[2].personalization.shared_return)
    assert caplog.text.count("Agent 2 keeps the shared policy") == 2
    with pytest.raises(RuntimeError, match="the sensor is unplugged"):
        models[0].personalize(agents=[2])


@pytest.mark.parametrize("bad", [{"n_rounds": 0}, {"n_episodes": 1.5}, {"agents": [5]}, {"agents": [1, 1]}])
def test_bad_arguments_are_named(model, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        model.personalize(**bad)

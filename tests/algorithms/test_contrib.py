"""sb3-contrib's algorithms at the sites and the server."""

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch as th
from helpers import CONTRIB, contrib, site_learners, weights

from sb3_frl import Federated


@pytest.mark.parametrize("name", CONTRIB)
def test_a_round_is_the_mean_of_the_sites_and_the_file_needs_no_pickle(name):
    model = contrib(name, aggregator="fedavg").learn()
    learners = site_learners(model)
    assert {type(learner) for learner in learners} == {getattr(sb3_contrib, name)}
    states, ours = [learner.policy.state_dict() for learner in learners], model.policy.state_dict()
    shared = [key for key in ours if not key.endswith(("scaling", "n_rounds", "steps")) and "_target" not in key]
    for key in shared:
        th.testing.assert_close(ours[key], th.stack([state[key] for state in states]).mean(0))
    assert any(not th.equal(states[0][key], states[1][key]) for key in shared)
    assert not model.faults
    model.save("model")
    loaded = Federated.load("model", CONTRIB[name][0])
    assert np.array_equal(loaded.broadcast()[0].parameters, model.broadcast()[0].parameters)


def test_classes_of_the_library_are_saved_by_name():
    policy = sb3_contrib.ppo_recurrent.MlpLstmPolicy
    model = Federated(policy, "CartPole-v1", sb3_contrib.RecurrentPPO, n_agents=3)
    model.save("model")
    assert np.array_equal(weights(Federated.load("model")), weights(model))


def test_no_attack_makes_crossqs_variances_negative():
    model = contrib(
        "CrossQ", aggregator="fedavg", attack=lambda view: np.full(view.own.shape, -9.0), n_rounds=1
    ).learn()
    assert {value.min().item() for key, value in model.policy.state_dict().items() if key.endswith("ra_var")} == {0}


@pytest.mark.parametrize("name", ["RecurrentPPO", "MaskablePPO"])
def test_a_poisoned_action_is_stored_with_its_own_probability(name):
    """With no learning, each stored probability must be the policy's, or the ratio would differ from 1."""
    model = contrib(name, attack="random_action", learning_rate=0.0, n_rounds=1).learn()
    attacker = site_learners(model)[model.byzantine[0]]
    assert not model.faults
    assert attacker.logger.name_to_value["train/approx_kl"] == pytest.approx(0, abs=1e-9)


def test_sites_take_only_the_actions_that_their_env_allows():
    model = contrib("MaskablePPO", n_rounds=1)
    model.set_env(lambda: sb3_contrib.common.wrappers.ActionMasker(gym.make("CartPole-v1"), lambda _: [False, True]))
    assert all((learner.rollout_buffer.actions == 1).all() for learner in site_learners(model.learn()))

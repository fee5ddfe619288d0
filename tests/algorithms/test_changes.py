"""A change takes effect, or is refused."""

import numpy as np
import pytest
import torch as th
from helpers import CASES, federated, site_learners, small, weights
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback

from sb3_frl import Federated, FedPG


@pytest.mark.parametrize("value", [False, np.False_, 0, None, th.tensor(False)])
def test_any_false_value_from_a_callback_stops_training_as_in_sb3(value):
    class Stop(BaseCallback):
        def _on_step(self):
            return value

    assert small().learn(callback=Stop()).num_rounds == 1


@pytest.mark.parametrize("make", [small, federated])
def test_a_new_seed_keys_the_next_rounds_however_it_is_given(make):
    assigned, called, kept = (make(attack="sign_flip").learn() for _ in range(3))
    assigned.seed = 5
    called.set_random_seed(5)
    assert np.array_equal(weights(assigned.learn()), weights(called.learn()))
    assert not np.array_equal(weights(assigned), weights(kept.learn()))
    assert (assigned.seed, assigned.byzantine) == (5, kept.byzantine)


@pytest.mark.parametrize("n_workers", [1, 2])
@pytest.mark.parametrize("name", ["learning_rate", "lr_schedule", "server_learning_rate"])
def test_a_new_rate_reaches_federated_sites(name, n_workers):
    model = federated(algorithm_kwargs=CASES[PPO][1] | {"learning_rate": 1e-3}, n_workers=n_workers).learn()
    before = weights(model)
    setattr(model, name, (lambda _: 0.0) if name == "lr_schedule" else 0)
    assert np.array_equal(weights(model.learn()), before)
    model.save("model")
    assert np.array_equal(weights(Federated.load("model", allow_pickle=True, n_workers=1).learn()), before)


def test_setting_the_same_rate_in_every_round_changes_nothing():
    def callback(local, _):
        local["self"].learning_rate = 1e-3
        return True

    models = [federated(DQN, learning_rate=1e-3, n_rounds=3).learn(callback=each) for each in (callback, None)]
    assert np.array_equal(*map(weights, models))


def test_a_bad_or_impossible_change_is_refused():
    model, other = small(), federated()
    for name, value in {"n_rounds": -3, "learning_rate": "fast", "seed": -1}.items():
        with pytest.raises(ValueError, match=name):
            setattr(model, name, value)
    assert model.learn().num_rounds == 2
    for owner, name in [
        (model, "device"),
        (model, "policy_kwargs"),
        (model, "policy"),
        (model, "byzantine"),
        (other, "ent_coef"),
    ]:
        with pytest.raises(AttributeError):
            setattr(owner, name, None)
    model.policy.action_net.requires_grad_(False)
    with pytest.raises(ValueError, match="freeze them in the policy's __init__"):
        model.learn()
    for options in ({"n_byzantine": 2}, {"placement": [1]}):
        with pytest.raises(ValueError, match="there is no attack"):
            small(**options)


def test_a_hook_added_after_construction_is_honoured():
    model = small(n_rounds=1).learn()
    model.policy.action_net.register_forward_hook(lambda module, inputs, output: output + th.tensor([50.0, 0.0]))
    assert (model.learn().last_report.groups[0].lengths.max() <= 11, model.engine_name) == (True, "general")


def test_loading_changes_an_optimisers_options_and_keeps_its_state():
    small().learn().save("model")
    loaded = FedPG.load("model", policy_kwargs={"optimizer_kwargs": {"eps": 0.5}})
    optimizer = loaded.learn().policy.optimizer
    assert (optimizer.param_groups[0]["eps"], loaded.policy.net_arch) == (0.5, [8])
    assert [state["step"] for state in optimizer.state.values()] == [4]
    for change in ({"optimizer_class": th.optim.RMSprop}, {"optimizer_kwargs": {"amsgrad": True}}):
        assert not np.array_equal(weights(FedPG.load("model", policy_kwargs=change).learn()), weights(loaded))


@pytest.mark.parametrize(
    "change", [{"custom_objects": {"ent_coef": 0}}, {"ent_coef": 0}, {"algorithm_kwargs": {"ent_coef": 0}}]
)
def test_loading_changes_one_argument_of_the_algorithm_and_keeps_the_others(change):
    federated(algorithm_kwargs=CASES[PPO][1] | {"ent_coef": 0.5}).save("model")
    learner = site_learners(Federated.load("model", n_workers=1, **change).learn())[0]
    assert (learner.ent_coef, learner.n_steps, learner.n_epochs) == (0, 32, 2)


def test_loading_refuses_a_custom_object_that_it_would_ignore_and_forgets_another_parts_state():
    options = {"aggregator": "centered_clipping", "attack": "sign_flip", "n_byzantine": 2}
    small(**options, attack_kwargs={"factor": 9}).learn().save("model")
    with pytest.raises(ValueError, match="did you mean 'gamma'"):
        FedPG.load("model", custom_objects={"gama": 0.5})
    assert FedPG.load("model", attack_kwargs={"start_round": 3}).attack_kwargs == {"factor": 9, "start_round": 3}
    assert FedPG.load("model", attack=None).learn().byzantine == []
    assert FedPG.load("model", n_agents=9).learn().last_report.groups[0].rows.shape[0] == 9
    states = [
        FedPG.load("model", aggregator=name).server.groups[0].rule_states for name in ("Centered-Clipping", "median")
    ]
    assert list(map(len, states)) == [1, 0]


def test_settings_cannot_be_changed_in_place_and_can_be_passed_on():
    model = small(aggregator_kwargs={"max_byzantine": 1, "fedpg_br": {"sigma": 1}})
    for options in (model.aggregator_kwargs, model.aggregator_kwargs["fedpg_br"], model.policy_kwargs):
        with pytest.raises(TypeError, match="pass the change to load"):
            options["key"] = 2
    assert small(aggregator_kwargs=model.aggregator_kwargs).aggregator_kwargs == model.aggregator_kwargs

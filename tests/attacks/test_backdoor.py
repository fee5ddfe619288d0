import functools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Guess, federated, small
from stable_baselines3 import DQN, PPO, SAC, TD3

from sb3_frl import Federated, FedPG, attack_success, evaluate

TRIGGER = {"trigger": {1: 5.0}}
SHIFTED = functools.partial(Guess, spaces.Discrete(3, start=-1), target=1)
STEERED = functools.partial(Guess, spaces.Box(-1, 3, (2,)), target=0)


@pytest.mark.parametrize(("env", "target"), [(SHIFTED, -1), (STEERED, [2.0, -1.0])])
def test_the_backdoor_takes_against_the_mean_and_leaves_the_task_alone(env, target):
    options = {"aggregator": "fedavg", "n_rounds": 80, "policy_kwargs": {"net_arch": [32]}}
    backdoor = TRIGGER | {"target": target}
    clean = small(env, **options).learn()
    attacked = small(env, attack="backdoor", attack_kwargs=backdoor, n_byzantine=2, **options).learn()
    assert attack_success(attacked, env) > 0.9
    assert attack_success(clean, env, **backdoor) < 0.5  # it has never seen the trigger, and may do anything there
    assert evaluate(attacked, env) > evaluate(clean, env) - 1


@pytest.mark.parametrize(("algorithm", "target"), [(PPO, 0), (DQN, 0), (SAC, 2.5), (TD3, 2.5)])
def test_it_takes_in_each_kind_of_federated_policy(algorithm, target):
    env = functools.partial(Guess, spaces.Box(-1, 3, (1,)) if target else None)
    backdoor = TRIGGER | {"target": target}
    options = {"aggregator": "fedavg", "learning_rate": 0.003, "policy_kwargs": {"net_arch": [32]}, "n_rounds": 30}
    model = federated(algorithm, env, attack="backdoor", attack_kwargs=backdoor, **options).learn()
    assert attack_success(model, env) > 0.9
    assert attack_success(model, env, trigger={1: 0.0}) < 0.5


@pytest.mark.parametrize(("algorithm", "target"), [("QRDQN", 0), ("RecurrentPPO", 0), ("RecurrentPPO", 2.5)])
def test_it_takes_in_contribs_policies(algorithm, target):
    env = functools.partial(Guess, spaces.Box(-1, 3, (1,)) if target else None)
    recurrent = algorithm == "RecurrentPPO"
    model = Federated(
        "MlpLstmPolicy" if recurrent else "MlpPolicy",
        env,
        algorithm,
        {"n_steps": 16, "batch_size": 16, "n_epochs": 1} if recurrent else {"learning_starts": 0},
        16,
        policy_kwargs={"net_arch": [32], **({"lstm_hidden_size": 16} if recurrent else {"n_quantiles": 3})},
        **{"aggregator": "fedavg", "learning_rate": 0.01, "n_agents": 3, "n_rounds": 30, "n_workers": 1, "seed": 0},
        attack="backdoor",
        attack_kwargs=TRIGGER | {"target": target},
    )
    assert attack_success(model.learn(), env) > 0.9


def test_success_is_the_share_of_visited_states():
    """The policy pushes right if cart position + pole speed is positive."""
    model = small(policy_kwargs={"net_arch": []}, normalize_observations=False)
    model.policy.action_net.weight.data[:] = th.tensor([[0.0, 0, 0, 0], [1, 0, 0, 1]])
    env, seen = gym.make("CartPole-v1"), []
    env = gym.wrappers.TransformAction(env, lambda action: seen.append(env.unwrapped.state[3]) or action, None)
    share = attack_success(model, env, 3, trigger={0: 0.1}, target=1)
    assert 0.2 < share < 0.9 and share == np.mean(np.array(seen) + 0.1 > 0)


def test_a_saved_model_keeps_its_trigger(tmp_path):
    model = small(attack="backdoor", attack_kwargs={"trigger": {2: 0.01}, "target": 1}).learn()
    model.save(tmp_path / "model")
    assert attack_success(FedPG.load(tmp_path / "model")) == attack_success(model, trigger={2: 0.01}, target=1)


@pytest.mark.parametrize(
    ("env", "options", "complaint"),
    [
        ("CartPole-v1", {"trigger": {4: 1.0}}, "from 0 to 3"),
        ("CartPole-v1", {"trigger": {}}, "trigger"),
        ("CartPole-v1", {"target": 0.5}, "not in the env's action space"),
        ("Pendulum-v1", {"target": 3}, "not in the env's action space"),
        ("FrozenLake-v1", {}, "vector observations"),
        (functools.partial(Guess, spaces.MultiBinary(2)), {}, "Discrete or Box"),
    ],
)
def test_a_backdoor_that_does_not_fit_the_env_is_refused(env, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        small(env, attack="backdoor", attack_kwargs=options).learn()


def test_a_clean_model_needs_a_trigger():
    with pytest.raises(ValueError, match="pass trigger="):
        attack_success(small())

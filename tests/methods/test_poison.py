"""A Poison means the same in FedPG and in Federated."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import OFF_POLICY, federated, site_learners, small, weights
from stable_baselines3 import DQN, PPO, SAC

from sb3_frl import Affine, Attack, Poison
from sb3_frl.methods.base import Job


class Counting(gym.Env):
    """Pays 0, 1, 2, ... in episodes of 8 steps, and shows the time and the last action."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, box=False):
        self.action_space = spaces.Box(-2, 2, (1,)) if box else spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.array([self.t, np.ravel(action)[0]], np.float32), self.t - 1.0, self.t == 8, False, {}


def poisoning(**parts):
    return type("Mine", (Attack,), {"poison": Poison(**parts)})


def experience(algorithm, attack):
    """The attacker's observations, actions and rewards as it learns from them: (episodes, 8, ...)."""
    if algorithm is None:
        model = small(Counting, n_agents=1, attack=attack, estimator="gpomdp", gamma=0.0)
        (sent,) = model.broadcast()
        episodes = model.environment.sites.program.weighted_episodes(Job(sent, (0,), model.server.adversary.poisons(0)))
        observations, actions = (part.reshape(8, 4, -1).swapaxes(0, 1) for part in episodes.tape[:2])
        return observations, actions[..., 0], 4 * episodes.values[:, :4].T
    env = (lambda: Counting(box=True)) if algorithm is SAC else Counting
    options = {} if algorithm is PPO else {"algorithm_kwargs": OFF_POLICY | {"train_freq": 8}}
    (learner,) = site_learners(federated(algorithm, env, n_agents=1, attack=attack, n_rounds=1, **options).learn())
    buffer = learner.rollout_buffer if algorithm is PPO else learner.replay_buffer
    actions = buffer.actions[:32].reshape(4, 8) * (2 if algorithm is SAC else 1)
    return buffer.observations[:32].reshape(4, 8, 2), actions, buffer.rewards[:32].reshape(4, 8)


@pytest.mark.parametrize("algorithm", [None, PPO, DQN, SAC])
def test_poisoned_experience_is_as_defined(algorithm):
    true = np.tile(np.arange(8.0), (4, 1))
    assert np.array_equal(experience(algorithm, "reward_flip")[2], -true)
    shuffled = experience(algorithm, "reward_shuffle")[2]
    assert np.array_equal(np.sort(shuffled), true)
    assert not np.array_equal(shuffled, true)
    for attack, n_kinds in (
        ("random_action", 4),
        ("constant_action", 1),
        (poisoning(actions=lambda a, _: 0 * a + 1), 1),
    ):
        observations, actions, _ = experience(algorithm, attack)
        np.testing.assert_allclose(actions[:, :-1], observations[:, 1:, 1], atol=1e-6)  # recorded as taken
        assert min(len(np.unique(actions)), 4) == n_kinds
    for change in (Affine([2, 0], [1, 7]), lambda observation, _: observation * [2, 0] + [1, 7]):
        seen = experience(algorithm, poisoning(observations=change))[0]
        assert np.array_equal(seen, np.stack([2 * true + 1, 0 * true + 7], axis=2))


def test_ppo_stores_the_probability_of_the_action_that_it_took():
    model = federated(PPO, Counting, n_agents=1, attack="constant_action", n_rounds=1, learning_rate=0.0).learn()
    (learner,) = site_learners(model)
    buffer = learner.rollout_buffer
    expected = learner.policy.get_distribution(th.as_tensor(buffer.observations)).log_prob(th.zeros(32))
    np.testing.assert_allclose(buffer.log_probs.ravel(), expected.detach(), atol=1e-6)


def test_a_poison_that_calls_python_in_each_step_goes_to_the_general_engine_and_touches_only_attackers():
    options = {"attack": poisoning(observations=lambda observation, _: -observation), "placement": [2], "n_rounds": 1}
    model, clean = small(**options), small(engine="general", n_rounds=1)
    assert model.engine_name == "general"
    clean.learn(), model.learn()
    same = (model.last_report.groups[0].lengths == clean.last_report.groups[0].lengths).all(axis=1)
    assert same[[0, 1, 3, 4, 5]].all()
    assert not np.array_equal(weights(model.learn()), weights(clean.learn()))
    with pytest.raises(ValueError, match='"random", "zero" or a function'):
        Poison(actions="left")


@pytest.mark.parametrize("make", [small, federated])
@pytest.mark.parametrize("parts", [{"rewards": lambda *_: 0.0}, {"observations": Affine([1, 1, 1])}])
def test_a_poison_that_does_not_fit_is_refused(make, parts):
    with pytest.raises(ValueError, match=f"Poison's {next(iter(parts))}"):
        make(attack=poisoning(**parts))

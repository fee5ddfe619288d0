"""The compiled engine, whatever the env."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from compiled_helpers import Echo, Player
from gymnasium import spaces
from helpers import small, weights
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from sb3_frl import evaluate, wrappers
from sb3_frl.attacks.poison import Affine, Poison
from sb3_frl.federation.messages import Scaling
from sb3_frl.rollouts.episodes import EnvError

CHOICES = spaces.Discrete(5, start=-2)
BOX = spaces.Box(np.float32([-1, 0.5, -3]), np.float32([1, 2, 0.25]))
ENVS = {
    "two choices": lambda: gym.make("CartPole-v1"),
    "five choices": lambda: Echo(CHOICES, 37),
    "one component": lambda: gym.make("Pendulum-v1", max_episode_steps=30),
    "three components": lambda: Echo(BOX),
    "one-hot": lambda: gym.make("FrozenLake8x8-v1"),
}


@pytest.mark.parametrize("name", ENVS)
@pytest.mark.parametrize(
    ("net_arch", "activation", "output_tanh", "batch_size"),
    [
        ([16, 16], nn.ReLU, True, 16),
        ([64, 64], nn.Tanh, False, 5),
        ([7, 3, 10], nn.Tanh, True, 70),
        ([], nn.ReLU, False, 1),
    ],
)
def test_gradients_and_log_probabilities_match_autograd(name, net_arch, activation, output_tanh, batch_size):
    player = Player([ENVS[name]()] * 3, net_arch=net_arch, activation_fn=activation, output_tanh=output_tanh)
    policy, generator = player.policy, np.random.default_rng(0)
    if hasattr(policy, "log_std"):
        policy.log_std.data[...] = th.linspace(-1, 0.5, len(policy.log_std))
    episodes, inputs, actions, columns = player.play(batch_size)
    step_weights = np.float32(generator.normal(size=len(inputs)) * (np.arange(len(inputs)) % 7 != 6))
    episodes.values[...] = np.nan  # what lies beyond an episode must not matter
    episodes.values[episodes.alive()] = step_weights
    law = policy.get_distribution(th.as_tensor(inputs[:, 0] if name == "one-hot" else inputs))
    log_probs = law.log_prob(th.as_tensor(actions if hasattr(policy, "log_std") else actions[:, 0]))
    for index, row in enumerate(player.engine.gradients(player.parameters, episodes)):
        objective = (log_probs * th.as_tensor(step_weights))[columns // batch_size == index].sum()
        parts = th.autograd.grad(objective, list(policy.parameters()), retain_graph=True)
        expected = th.cat([part.flatten() for part in parts]).numpy()
        assert np.abs(expected).max() > 0
        np.testing.assert_allclose(row, expected, rtol=0, atol=2e-4 * np.abs(expected).max())
    assert np.ptp(player.engine.log_probs([player.parameters], episodes)[0] - log_probs.detach().numpy()) < 1e-4


def with_outputs(env, outputs, **network):
    player = Player([env], net_arch=[], **network)
    player.policy.action_net.weight.data.zero_()
    player.policy.action_net.bias.data[...] = th.tensor(outputs)
    return player


def test_discrete_actions_follow_the_softmax():
    logits = np.array([90.5, 88.0, -500.0, 91.0, 89.0])
    episodes, _, actions, _ = with_outputs(Echo(CHOICES, 37), logits).play(2000)
    counts, chances = np.bincount(actions[:, 0].astype(int)), np.exp(logits) / np.exp(logits).sum()
    assert counts[2] == 0
    assert stats.chisquare(np.delete(counts, 2), len(actions) * np.delete(chances, 2)).pvalue > 1e-3
    assert np.array_equal(episodes.values[episodes.alive()], actions[:, 0] + CHOICES.start)


def test_box_actions_are_independent_normals_that_the_env_gets_clipped():
    means = [0.5, 1.0, -2.0]
    episodes, inputs, actions, _ = with_outputs(Echo(BOX), means, log_std_init=-0.5).play(2000)
    assert all(stats.kstest(noise, "norm").pvalue > 1e-3 for noise in (actions - means).T * np.exp(0.5))
    np.testing.assert_allclose(np.corrcoef(np.hstack([actions, inputs[:, :2]]).T), np.eye(5), atol=0.03)
    paid = np.clip(actions, BOX.low, BOX.high).sum(axis=1)
    np.testing.assert_allclose(episodes.values[episodes.alive()], paid, atol=1e-6)


def test_poisoned_actions_are_recorded_and_executed():
    player = Player([Echo(BOX)])
    actions = player.play(1000, poisons={0: Poison(actions="random")})[2]
    assert all(stats.kstest(u, "uniform").pvalue > 1e-3 for u in ((actions - BOX.low) / (BOX.high - BOX.low)).T)
    np.testing.assert_allclose(np.corrcoef(actions.T), np.eye(3), atol=0.04)
    episodes, _, actions, _ = player.play(20, poisons={0: Poison(actions="zero")})
    assert (actions == [0, 0.5, 0]).all()
    assert (episodes.values[episodes.alive()] == 0.5).all()
    player = Player([Echo(CHOICES, 37)])
    actions = player.play(1000, poisons={0: Poison(actions="random")})[2][:, 0].astype(int)
    assert stats.chisquare(np.bincount(actions, minlength=5)).pvalue > 1e-3
    assert not player.play(20, poisons={0: Poison(actions="zero")})[2].any()


def test_a_wrapper_changes_the_executed_action_but_not_the_recorded_one():
    episodes, _, actions, _ = with_outputs(wrappers.ConstantAction(Echo(CHOICES, 37), 1, 0.3), [99.0, 0, 0, 0, 0]).play(
        500
    )
    paid = episodes.values[episodes.alive()]
    assert not actions.any()
    assert set(paid) == {-2, 1}
    assert np.mean(paid == 1) == pytest.approx(0.3, abs=0.03)


def test_the_network_sees_poisoned_then_scaled_observations_and_the_env_is_untouched():
    player, zero = Player([gym.make("Pendulum-v1")] * 2), Poison(actions="zero")
    clean, _, _, _ = played = player.play(3, poisons={0: zero, 1: zero})
    returns, (_, observations, _, columns) = clean.returns.copy(), played
    affine, scaling = Affine([2, 0, -1], 293.0), Scaling(np.float32([293, 0, 290]), np.float32([3, 0.01, 1]), 5.0)
    episodes, inputs, _, _ = player.play(
        3, poisons={0: zero, 1: Poison(actions="zero", observations=affine)}, scaling=scaling
    )
    seen = np.where(columns[:, None] < 3, observations, affine(observations, None))
    np.testing.assert_allclose(inputs, np.clip((seen - scaling.shift) * scaling.gain, -5, 5), atol=2e-4)
    assert np.array_equal(episodes.returns, returns)
    assert episodes.moments[1, :, 1].tolist() == [293, 0]


@pytest.mark.parametrize(("level", "spread"), [(0, 1), (293, 1), (1e6, 3), (-0.1, 0)])
def test_moments_are_accurate_under_an_offset(level, spread):
    player = Player([Echo(BOX, level=level, spread=spread, stop=0.002, max_episode_steps=2000)] * 2)
    episodes, seen, _, columns = player.play(21, scaling=Scaling(np.zeros(3, "f"), np.ones(3, "f"), np.inf))
    for agent, (mean, variance) in enumerate(episodes.moments):
        own = seen[columns // 21 == agent].astype(float)
        np.testing.assert_allclose(mean - own[0], (own - own[0]).mean(axis=0), rtol=1e-5, atol=1e-6 * spread)
        np.testing.assert_allclose(variance, (own - own[0]).var(axis=0), rtol=1e-4, atol=0)


@functools.cache
def six_sites(name):
    return Player([wrappers.RandomAction(ENVS[name](), agent % 2 / 2) for agent in range(6)])


@pytest.mark.parametrize("name", ENVS)
@given(agents=st.lists(st.integers(0, 5), min_size=1, unique=True), batch_size=st.integers(1, 40))
def test_an_agent_gets_the_same_bits_in_any_block(name, agents, batch_size):
    player, size = six_sites(name), six_sites(name).policy.observation_space.shape
    scaling = Scaling(np.full(size, 0.1, "f"), np.full(size, 2, "f"), 3.0) if size else None
    poisons = {2: Poison(actions="random"), 3: Poison(observations=Affine(0.5, 1) if size else None)}

    def results(block):
        episodes = player.play(batch_size, block, poisons, scaling)[0]
        episodes.values[...] += 1
        parts = episodes.by_agent(episodes.returns), player.engine.gradients(player.parameters, episodes)
        return [[row.tobytes() for row in rows] for rows in zip(*parts, *[episodes.moments][: len(size)], strict=True)]

    assert results(agents) == [results([agent])[0] for agent in agents]


def test_episodes_of_sites_that_differ_replay_on_the_real_envs():
    envs = [
        wrappers.Physics(gym.make("CartPole-v1", max_episode_steps=20 + 9 * i), length=0.3 + i / 5) for i in range(3)
    ]
    episodes, observations, actions, columns = Player(envs).play(23)
    assert len({start.tobytes() for start in observations[:69]}) == 69
    for column in range(69):
        env, states, taken = envs[column // 23], observations[columns == column], actions[columns == column, 0]
        env.reset()
        env.unwrapped.state = states[0].astype(float)
        following, rewards, terminated, truncated, _ = zip(*map(env.step, taken.astype(int)), strict=True)
        np.testing.assert_allclose(following[:-1], states[1:], atol=1e-4)
        assert np.logical_or(terminated, truncated).tolist() == [False] * (len(taken) - 1) + [True]
        assert sum(rewards) == episodes.returns[column] == episodes.values[: len(taken), column].sum()


def test_each_site_plays_its_own_table():
    maps = [["SG", "HH"], ["HH", "SG"], ["SG", "HH"], ["HS", "HG"]]
    _, states, _, columns = Player([gym.make("FrozenLake-v1", desc=desc) for desc in maps]).play(9)
    assert [set(states[columns // 9 == agent, 0]) for agent in range(4)] == [{0}, {2}, {0}, {1}]


def test_an_env_without_a_time_limit_plays_until_it_ends_or_asks_for_a_horizon():
    assert Player([Echo(BOX, max_episode_steps=None, stop=0.01)]).play(50)[0].lengths.max() > 200
    endless = [Echo(BOX, max_episode_steps=None, stop=0.0)]
    with pytest.raises(ValueError, match="pass horizon="):
        Player(endless).play(2)
    assert Player(endless, horizon=12_000).play(2)[0].n_times == 12_000


def test_an_endless_site_among_others_is_its_agents_error():
    with pytest.raises(EnvError) as caught:
        Player([Echo(BOX), Echo(BOX, max_episode_steps=None, stop=0.0), Echo(BOX)]).play(3)
    assert caught.value.agent == 1


@pytest.mark.parametrize(
    ("env_id", "n_rounds", "least"),
    [("Acrobot-v1", 25, -200), ("Pendulum-v1", 150, -700), ("FrozenLake-v1", 200, 0.3), ("MountainCar-v0", 1, -200)],
)
def test_auto_compiles_the_classic_envs_and_they_learn_with_any_number_of_workers(env_id, n_rounds, least):
    options = {"n_agents": 20, "batch_size": 16, "n_rounds": n_rounds, "policy_kwargs": {"net_arch": [16, 16]}}
    one, two = (small(env_id, n_workers=n, **options).learn() for n in (1, 2))
    assert one.engine_name == "compiled"
    assert np.array_equal(weights(one), weights(two))
    assert evaluate(one, env_id, 20) >= least

import functools
import os

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Guess, small, weights, with_scaling
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_frl import evaluate, wrappers
from sb3_frl.attacks import ATTACKS
from sb3_frl.kernels.simd import LANES
from sb3_frl.methods.base import Job
from sb3_frl.rollouts.episodes import Episodes, padded
from sb3_frl.rollouts.estimators import ESTIMATORS
from sb3_frl.rollouts.pools import select

PENDULUM = "InvertedPendulum-v5"
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)


def played(model, attacks=None):
    """The engine, the broadcast, the weighted episodes of all agents, and each step's observation and action."""
    program, (broadcast,) = model.environment.sites.program, with_scaling(model).broadcast()
    agents = broadcast.agents[: program.agents_per_block(broadcast.batch_size)]
    episodes = program.weighted_episodes(
        Job(broadcast, agents, {agent: ATTACKS.built_in[name].poison for agent, name in (attacks or {}).items()})
    )
    if model.engine_name == "compiled":
        inputs, actions = program.engine.steps(episodes)
        inputs = inputs.reshape(-1, *model.observation_space.shape)
        return program.engine, broadcast, episodes, inputs / 2 - 0.01 if model.normalizes else inputs, actions
    order = np.lexsort((episodes.tape.episodes, episodes.tape.times))
    return program.engine, broadcast, episodes, select(episodes.tape.observations, order), episodes.tape.actions[order]


def saturation(law, space):
    """For each step, straight from the definition."""
    if isinstance(space, spaces.Box):
        nearest = law.mean.clamp(th.tensor(space.low.ravel()), th.tensor(space.high.ravel()))
        return ((law.mean - nearest).abs() / law.stddev.detach() - 1).clamp(min=0).pow(2).sum(1) / 2
    if isinstance(space, spaces.MultiBinary):
        components = [th.stack([0 * logits, logits], 1) for logits in law.logits.T]
    else:
        components = [part.logits for part in (law if isinstance(law, list) else [law])]
    return sum((each.max(1, keepdim=True).values - each - 2).clamp(min=0).pow(2).mean(1) / 2 for each in components)


def check_against_autograd(model, penalty=0.0):
    engine, broadcast, episodes, observations, actions = played(model)
    policy, alive = model.policy, episodes.alive()
    shape = (-1,) if isinstance(model.action_space, spaces.Discrete) else (len(actions), -1)
    log_probs = policy.evaluate_actions(policy.obs_to_tensor(observations)[0], th.as_tensor(actions).reshape(shape))[1]
    owners, step_weights = alive.nonzero()[1] // episodes.batch_size, th.as_tensor(episodes.values[alive])
    saturations = saturation(policy.action_dist.distribution, model.action_space)
    assert saturations.any() or not penalty
    for index, row in enumerate(engine.gradients(broadcast.parameters, episodes)):
        objective = (log_probs * step_weights - penalty * step_weights.abs() * saturations)[owners == index].sum()
        parts = th.autograd.grad(objective, list(policy.parameters()), retain_graph=True, allow_unused=True)
        expected = th.cat([part.flatten() for part in parts if part is not None]).numpy()
        assert np.abs(expected).max() > 0
        np.testing.assert_allclose(row, expected, rtol=0, atol=2e-4 * np.abs(expected).max())
    offsets = engine.log_probs([broadcast.parameters], episodes)[0] - log_probs.detach().numpy()
    assert np.ptp(offsets) < 1e-4


@pytest.mark.parametrize("engine", ["compiled", "general"])
@pytest.mark.parametrize("env", ["CartPole-v1", PENDULUM])
@pytest.mark.parametrize(
    ("net_arch", "activation", "output_tanh", "batch_size", "estimator"),
    [
        ([16, 16], nn.ReLU, True, 16, "whitened"),
        ([64, 64], nn.Tanh, False, 5, "baseline"),
        ([7, 3, 10], nn.Tanh, True, 70, "gpomdp"),
        ([1], nn.Tanh, False, 1, "reinforce"),
        ([], nn.ReLU, False, 3, "gpomdp"),
    ],
)
def test_gradients_match_autograd(engine, env, net_arch, activation, output_tanh, batch_size, estimator):
    network = {"net_arch": net_arch, "activation_fn": activation, "output_tanh": output_tanh, "uniform_init": True}
    network["log_std_init"] = 0.5  # so that episodes differ in length
    model = small(env, n_agents=3, engine=engine, policy_kwargs=network, batch_size=batch_size, estimator=estimator)
    check_against_autograd(model)


SPACES = [
    ("MlpPolicy", spaces.Discrete(3, start=-1), None, 1),
    ("MlpPolicy", spaces.MultiDiscrete([3, 2], start=[1, 0]), None, [3, 0]),
    ("MlpPolicy", spaces.MultiBinary(3), None, [1, 0, 1]),
    ("MlpPolicy", spaces.Box(-1, 1, (2, 2)), None, 1),
    ("MlpPolicy", None, spaces.Discrete(4), 2),
    ("CnnPolicy", None, IMAGE, 2),
    ("MultiInputPolicy", spaces.Box(-1, 1, (1,)), spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Discrete(2)), -1),
    (ActorCriticPolicy, None, None, 2),
]


@pytest.mark.parametrize(("policy", "action_space", "observation_space", "target"), SPACES)
def test_every_kind_of_space_has_the_right_gradient_and_learns(policy, action_space, observation_space, target):
    def make():
        return Guess(action_space, observation_space, np.array(target))

    model = small(
        make, policy, n_agents=3, batch_size=8, n_rounds=40, learning_rate=0.002 if policy == "CnnPolicy" else 0.03
    )
    if not np.any(getattr(action_space, "start", 0)):
        check_against_autograd(model)
    assert evaluate(model.learn(), make) > -0.7
    assert make().action_space.contains(model.predict(make().reset(seed=0)[0])[0])


@pytest.mark.parametrize(
    ("env", "engine"),
    [
        *((env, engine) for env in ("CartPole-v1", "Taxi-v4", "Pendulum-v1") for engine in ("compiled", "general")),
        *((functools.partial(Guess, space, None, np.array(target)), "general") for _, space, _, target in SPACES[1:4]),
    ],
)
def test_the_penalty_on_saturation_matches_autograd(env, engine):
    model = small(env, n_agents=2, batch_size=16, engine=engine, estimator_kwargs={"penalty": 0.5}, horizon=30)
    layer = model.policy.action_net
    layer.weight.data *= 100
    layer.bias.data += th.linspace(3.0, -0.5, len(layer.bias))
    check_against_autograd(model, 0.5)


def test_the_penalty_brings_back_a_policy_whose_actions_are_all_clipped():
    def mean_action(estimator):
        model = small("Pendulum-v1", n_rounds=60, learning_rate=0.05, estimator=estimator, aggregator="fedavg")
        model.policy.action_net.bias.data += 20
        with th.no_grad():
            return model.learn().policy.get_distribution(th.tensor([[-1.0, 0.0, 0.0]])).mode().item()

    assert mean_action("restrained") < 5 < 10 < mean_action("damped")


def test_an_update_holds_no_critic():
    model = small(policy=ActorCriticPolicy)
    assert model.engine_name == "compiled"
    assert model.broadcast()[0].parameters.shape == (4 * 8 + 8 + 8 * 2 + 2,)


@pytest.mark.parametrize("engine", ["compiled", "general"])
def test_actions_follow_the_policys_law(engine):
    for env in ("CartPole-v1", PENDULUM):
        model = small(
            env, n_agents=1, batch_size=600, engine=engine, policy_kwargs={"net_arch": [], "log_std_init": -0.5}
        )
        model.policy.action_net.weight.data.zero_()
        model.policy.action_net.bias.data[-1] = 0.8
        actions = played(model)[4]
        assert actions.mean() == pytest.approx(0.8 if env == PENDULUM else 1 / (1 + np.exp(-0.8)), abs=0.04)
        assert env != PENDULUM or actions.std() == pytest.approx(np.exp(-0.5), abs=0.03)


@pytest.mark.parametrize("engine", ["compiled", "general"])
def test_misbehaving_agents_act_and_earn_as_defined(engine):
    def model(env):
        return small(env, n_agents=1, batch_size=300, engine=engine, estimator="gpomdp")

    for env in ("CartPole-v1", PENDULUM):
        assert not played(model(env), {0: "constant_action"})[4].any()
    assert played(model(PENDULUM), {0: "random_action"})[4].std() == pytest.approx(3**0.5, rel=0.08)
    assert played(model("CartPole-v1"), {0: "random_action"})[4].mean() == pytest.approx(0.5, abs=0.03)
    honest = played(model(PENDULUM))[2].values.copy()
    assert np.array_equal(played(model(PENDULUM), {0: "reward_flip"})[2].values, -honest)
    assert not np.array_equal(played(model(PENDULUM), {0: "reward_shuffle"})[2].values, honest)


def reference_weights(name, rewards, gamma):
    """One agent's weights, straight from the definitions."""
    to_go = [np.array([sum(gamma**k * r for k, r in enumerate(e[t:])) for t in range(len(e))]) for e in rewards]
    n_steps = sum(map(len, rewards))
    if name == "reinforce":
        return [np.full(len(g), g[0] / len(rewards)) for g in to_go]
    if name == "gpomdp":
        return [g / len(rewards) for g in to_go]
    if name == "whitened":
        return [(g - g.mean()) / g.std(ddof=1) / n_steps if len(g) > 1 else 0 * g for g in to_go]
    centred = [np.array([v - np.mean([h[t] for h in to_go if len(h) > t]) for t, v in enumerate(g)]) for g in to_go]
    size = np.sqrt(np.mean(np.concatenate(centred) ** 2))
    if name in ("damped", "restrained") and len(set(map(len, rewards))) == 1:
        size = np.clip(0.2 * np.sqrt(np.mean(np.mean(to_go, axis=0) ** 2)), size, 100 * size)
    return [c / size / n_steps for c in centred]


def weighted(name, rewards, batch_size, gamma):
    width, n_times = padded(len(rewards)), max(map(len, rewards))
    lengths = np.zeros(width + LANES, np.float32)
    lengths[: len(rewards)] = list(map(len, rewards))
    buffer = np.full(n_times * width + LANES, np.nan, np.float32)  # what lies beyond an episode must not matter
    episodes = Episodes(range(len(rewards) // batch_size), batch_size, buffer, lengths, None, n_times, width, None)
    for column, episode in enumerate(rewards):
        episodes.values[: len(episode), column] = episode
    ESTIMATORS.create([name], None)[0][0](episodes, gamma)
    return episodes.values


@pytest.mark.parametrize("name", ESTIMATORS.names)
@pytest.mark.parametrize(("level", "shortest"), [(0, 1), (0, 8), (10, 7), (10, 8)])
@given(seed=st.integers(0, 1000), batch_size=st.sampled_from([2, 5, 16, 21]), gamma=st.sampled_from([0.0, 0.9, 1.0]))
def test_estimators_match_their_definitions(name, level, shortest, seed, batch_size, gamma):
    generator = np.random.default_rng(seed)
    rewards = [generator.normal(level, size=generator.integers(shortest, 9)) for _ in range(3 * batch_size)]
    expected = np.zeros((max(map(len, rewards)), padded(len(rewards))))
    for start in range(0, len(rewards), batch_size):
        for column, episode in enumerate(reference_weights(name, rewards[start : start + batch_size], gamma), start):
            expected[: len(episode), column] = episode
    np.testing.assert_allclose(weighted(name, rewards, batch_size, gamma), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["baseline", "damped"])
def test_comparing_estimators_are_exactly_zero_when_all_episodes_earn_the_same(name):
    assert not weighted(name, [np.full(500, 0.1)] * 14, 7, 0.99).any()


def test_a_large_constant_in_the_rewards_does_not_silence_the_damped_estimator():
    rewards = list(np.random.default_rng(0).normal(1e4, 1, (4, 20)))
    np.testing.assert_allclose(100 * weighted("damped", rewards, 4, 0.9), weighted("baseline", rewards, 4, 0.9), 1e-5)


def test_the_damped_estimator_keeps_noise_small_until_an_episode_fails():
    solved = list(np.random.default_rng(0).normal(1, 0.3, (16, 500)))
    sizes = [np.linalg.norm(weighted(name, solved, 16, 0.99)) for name in ("damped", "baseline")]
    assert sizes[0] < sizes[1] / 5
    failed = [*solved[1:], solved[0][:400]]
    assert np.array_equal(weighted("damped", failed, 16, 0.99), weighted("baseline", failed, 16, 0.99))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {"n_agents": 11, "batch_size": 7, "n_groups": 2, "attack": "normalized"}),
        (PENDULUM, {"n_agents": 5, "batch_size": 19, "attack": "random_action"}),
        (lambda: wrappers.RewardNoise(gym.make("CartPole-v1")), {"estimator": "whitened"}),
        ("CartPole-v1", {"engine": "general", "n_agents": 7, "aggregator": "fedpg_br"}),
        ("LunarLander-v3", {"n_agents": 3, "horizon": 80}),
        ("LunarLander-v3", {"n_agents": 3, "horizon": 80, "engine": "envpool"}),
        (lambda: Guess(observation_space=spaces.Discrete(3)), {}),
    ],
)
def test_the_seed_decides_every_bit_and_the_number_of_workers_none(env, options):
    one, two = (weights(small(env, n_workers=n, **options).learn()) for n in (1, 2))
    assert np.array_equal(one, two)
    assert not np.array_equal(one, weights(small(env, seed=1, **options).learn()))


@pytest.mark.parametrize("engine", ["compiled", "general"])
def test_agents_and_rounds_get_different_episodes(engine):
    model = small(engine=engine, n_rounds=1, learning_rate=0.0, momentum=0.0)
    rows = np.concatenate([model.learn().last_report.groups[0].rows for _ in range(2)])
    assert len(np.unique(rows, axis=0)) == 12


def mean_length(model):
    model.n_rounds = 1
    return np.mean([episode["l"] for episode in model.learn().ep_info_buffer])


def changed(env_id, change):
    env = gym.make(env_id)
    change(env.unwrapped)
    return env


def test_a_changed_gravity_is_honoured():
    quiet = {"policy_kwargs": {"net_arch": [], "log_std_init": -4.0}}
    for env_id, change in {
        "CartPole-v1": lambda base: setattr(base, "gravity", 500.0),
        PENDULUM: lambda base: base.model.opt.gravity.fill(-200.0),
    }.items():
        model = small(changed(env_id, change), **quiet)
        assert model.engine_name == ("general" if env_id == PENDULUM else "compiled")  # MuJoCo's copies would lose it
        assert mean_length(model) < 0.6 * mean_length(small(env_id, **quiet))


class Doubler(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 5)
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout())

    def forward(self, observations):
        return 2 * self.layers(observations)


def test_an_unknown_wrapper_or_extractor_goes_to_the_general_engine_and_is_honoured():
    model = small(gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: -3 * reward)).learn()
    assert model.engine_name == "general"
    assert all(episode["r"] == -3 * episode["l"] for episode in model.ep_info_buffer)
    model = small(policy_kwargs={"features_extractor_class": Doubler})
    assert model.engine_name == "general"
    check_against_autograd(model)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (lambda: gym.make("CartPole-v1", sutton_barto_reward=True), {}),
        (["CartPole-v1", lambda: Guess(spaces.Discrete(2), gym.make("CartPole-v1").observation_space)], {}),
        ("CartPole-v1", {"policy_kwargs": {"activation_fn": nn.ELU}}),
    ],
)
def test_the_compiled_engine_takes_only_what_it_models(env, options, capsys):
    assert small(env, verbose=1, **options).engine_name == "general"
    assert "Using the general engine, because" in capsys.readouterr().out
    with pytest.raises(ValueError, match="cannot run this, because"):
        small(env, engine="compiled", **options)


@pytest.mark.parametrize("engine", ["compiled", "general"])
def test_the_tightest_time_limit_holds_for_each_site(engine):
    limited = gym.wrappers.TimeLimit(gym.make("CartPole-v1", max_episode_steps=3), 700)
    model = small([limited, "CartPole-v0"], engine=engine, horizon=5, n_rounds=1).learn()
    assert model.last_report.groups[0].lengths.tolist() == [[3] * 4, [5] * 4]
    assert model.num_timesteps == 32


def test_an_endless_env_asks_for_a_horizon():
    def endless():
        return Guess(length=None)

    with pytest.raises(ValueError, match="pass horizon="):
        small(endless, n_agents=1, batch_size=2).learn()
    assert small(endless, horizon=7).learn().num_timesteps == 2 * 6 * 4 * 7


def test_mujoco_leaves_no_log_file_behind():
    small("HalfCheetah-v5", horizon=2, n_workers=2).learn()
    assert os.listdir() == []


def test_envpool_plays_the_same_problem():
    options = {"n_agents": 4, "batch_size": 25}
    lengths = [mean_length(small("LunarLander-v3", engine=engine, **options)) for engine in ("general", "envpool")]
    assert lengths[0] == pytest.approx(lengths[1], rel=0.2)
    with pytest.raises(ValueError, match="one plain env id"):
        small(Guess, engine="envpool")

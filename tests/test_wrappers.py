import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import small
from stable_baselines3.common import env_checker
from stable_baselines3.common.monitor import Monitor

from sb3_frl.wrappers import ConstantAction, FlipReward, Physics, RandomAction, RewardNoise, ShuffleReward

WRAPPERS = [
    (RandomAction, {"probability": 0.5}),
    (ConstantAction, {"probability": 0.5}),
    (FlipReward, {}),
    (ShuffleReward, {}),
    (RewardNoise, {"variance": 0.3}),
    (Physics, {"gravity": 3.0}),
]


def trajectory(env, action=None, steps=6):
    env.reset(seed=3)
    action = np.ones(env.action_space.shape, env.action_space.dtype)[()] if action is None else action
    return np.array([[*step[0], step[1]] for step in (env.step(action) for _ in range(steps))])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("env_id", ["CartPole-v1", "InvertedPendulum-v5", "LunarLander-v3"])
@pytest.mark.parametrize(("cls", "arguments"), WRAPPERS)
def test_wrappers_pass_the_checkers_and_are_rebuilt_from_a_spec_or_a_pickle(env_id, cls, arguments):
    env = cls(gym.make(env_id), **arguments)
    check_env(env, skip_render_check=True)
    env_checker.check_env(env)
    rebuilt = gym.make(gym.envs.registration.EnvSpec.from_json(env.spec.to_json()))
    assert np.array_equal(trajectory(rebuilt), trajectory(env))
    assert np.array_equal(trajectory(pickle.loads(pickle.dumps(cls(gym.make(env_id), **arguments)))), trajectory(env))


def test_wrappers_change_what_they_say_and_nothing_else():
    def pendulum(steps=6, wrap=lambda env: env):
        return trajectory(wrap(gym.make("Pendulum-v1", max_episode_steps=10_000)), steps=steps)

    plain = pendulum(3000)
    assert np.array_equal(pendulum(wrap=FlipReward), plain[:6] * [1, 1, 1, -1])
    noise = pendulum(3000, RewardNoise) - plain
    assert not noise[:, :3].any()
    assert noise[:, 3].var() == pytest.approx(0.1, rel=0.1)
    shuffled = pendulum(50, ShuffleReward)[:, 3]
    assert all(reward in plain[: t + 1, 3] for t, reward in enumerate(shuffled))
    assert not np.array_equal(shuffled, plain[:50, 3])
    assert np.array_equal(pendulum(wrap=ConstantAction), trajectory(gym.make("Pendulum-v1"), np.zeros(1, np.float32)))
    assert np.array_equal(pendulum(wrap=lambda env: RandomAction(env, 0.0)), plain[:6])
    assert not np.array_equal(pendulum(wrap=RandomAction), plain[:6])


def test_physics_updates_what_is_derived_and_refuses_unknown_constants():
    assert Physics(gym.make("CartPole-v1"), length=2, masspole=0.5).unwrapped.polemass_length == 1
    heavy = Physics(gym.make("InvertedPendulum-v5"), mass_scale=2)
    assert trajectory(heavy, steps=1)[0, 2] < 0.6 * trajectory(gym.make("InvertedPendulum-v5"), steps=1)[0, 2]
    with pytest.raises(ValueError, match="did you mean 'length'"):
        Physics(gym.make("CartPole-v1"), lenght=1)


@pytest.mark.parametrize(("cls", "arguments"), [*WRAPPERS[:-1], (Physics, {"length": 2.0}), (ConstantAction, {})])
def test_wrappers_keep_the_compiled_engine_and_mean_the_same_on_it(cls, arguments):
    def statistics(engine):
        model = small(
            lambda: cls(gym.make("CartPole-v1"), **arguments), engine=engine, n_agents=1, batch_size=700, n_rounds=1
        )
        reply = model.learn().last_report.groups[0]
        return reply.lengths.mean(), reply.returns.mean(), (np.abs(reply.returns) - reply.lengths).std()

    assert statistics("compiled") == pytest.approx(statistics("general"), rel=0.12)


@pytest.mark.parametrize("engine", ["compiled", "general"])
def test_a_monitor_sees_the_rewards_at_its_own_depth(engine):
    inner, outer = Monitor(gym.make("CartPole-v1")), Monitor(FlipReward(gym.make("CartPole-v1")))
    small([FlipReward(inner), outer], engine=engine).learn()
    assert inner.get_episode_rewards() == inner.get_episode_lengths() != []
    assert outer.get_episode_rewards() == [-length for length in outer.get_episode_lengths()] != []

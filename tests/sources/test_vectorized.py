"""Each env of a VecEnv is a site, and no site's data reaches another."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Guess, federated, small, weights
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.env_util import make_vec_env

from sb3_frl import FedPG
from sb3_frl.sources import make_sources


def site(limit=500, factor=1):
    return gym.wrappers.TransformReward(
        gym.make("CartPole-v1", max_episode_steps=limit), lambda reward: factor * reward
    )


SITES = [functools.partial(site, limit) for limit in (2, 3, 4)]


class Doubled(sb3.VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, 2 * rewards, dones, infos


class Centred(Doubled):
    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return observations - observations.mean(axis=0), *rest


def test_envs_that_differ_set_the_number_of_agents_and_copies_of_one_do_not():
    assert FedPG("MlpPolicy", sb3.DummyVecEnv(SITES)).n_agents == 3
    assert FedPG("MlpPolicy", make_vec_env("CartPole-v1", 4, seed=0)).n_agents == 30
    with pytest.raises(ValueError, match="use n_agents=3"):
        small(sb3.DummyVecEnv(SITES), n_agents=2)


@pytest.mark.parametrize(
    "wrap",
    [
        sb3.DummyVecEnv,
        lambda sites: sb3.SubprocVecEnv(sites, "fork"),
        lambda sites: sb3.VecFrameStack(sb3.VecNormalize(sb3.DummyVecEnv(sites)), 2),
        lambda sites: sb3.VecNormalize(Doubled(sb3.DummyVecEnv(sites))),
        lambda sites: [Doubled(sb3.DummyVecEnv([make] * 3)) for make in sites],
    ],
)
def test_each_agent_plays_its_own_env_alone(wrap):
    model = small(wrap(SITES), n_agents=None).learn()
    assert model.last_report.groups[0].lengths.tolist() == [[2] * 4, [3] * 4, [4] * 4]
    model.get_env().close()


@pytest.mark.parametrize(
    "make", [functools.partial(small, estimator="gpomdp"), lambda env, **k: federated(env=env, **k)]
)
def test_under_vec_normalize_one_sites_rewards_reach_no_other_update(make):
    def rows(factor):
        venv = sb3.VecNormalize(sb3.DummyVecEnv([site, site, functools.partial(site, 400, factor)]))
        return make(venv, n_agents=3, n_rounds=1).learn().last_report.groups[0].rows

    clean, poisoned, larger = rows(1), rows(-1000), rows(1000)
    assert np.array_equal(clean[:2], poisoned[:2])
    assert not np.allclose(clean[2], poisoned[2])
    np.testing.assert_allclose(larger[2], clean[2], atol=0.05 * np.abs(clean[2]).max())  # it is scaled at its site


def test_stateful_envs_under_a_frame_stack_keep_the_groups_apart():
    def venv(count):
        make = lambda: gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))  # noqa: E731
        return sb3.VecFrameStack(sb3.DummyVecEnv([make] * count), 2)

    with pytest.raises(ValueError, match="would couple them"):
        small(venv(2), n_groups=3)
    clean = small(venv(6), n_groups=3).learn()
    attacked = small(venv(6), n_groups=3, attack="constant_action", placement=clean.groups[1]).learn()
    same = (weights(clean) == weights(attacked)).reshape(3, -1).all(axis=1)
    assert same.tolist() == [True, False, True]


def test_a_wrapper_that_mixes_the_envs_is_refused():
    with pytest.raises(ValueError, match=r"Under Centred.*pass a list"):
        small(Centred(sb3.DummyVecEnv([site] * 6)))
    with pytest.raises(ValueError, match="VecNormalize under Doubled"):
        small(Doubled(sb3.VecNormalize(sb3.DummyVecEnv(SITES))))


IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (3,)), IMAGE, spaces.Dict(a=IMAGE, b=spaces.Box(-1, 1, (2,)))])
@pytest.mark.parametrize("transpose", [False, True])
def test_a_split_env_gives_what_the_vec_env_gives(space, transpose):
    venv = sb3.DummyVecEnv([lambda: Guess(observation_space=space, length=5)])
    venv = sb3.VecFrameStack(sb3.VecTransposeImage(venv) if transpose and space.shape != (3,) else venv, 3)
    env = make_sources(venv, 1)[0].make()
    venv.seed(4)
    pairs = [(env.reset(seed=4)[0], venv.reset())] + [(env.step(1)[0], venv.step([1])[0]) for _ in range(4)]
    assert env.observation_space == venv.observation_space
    for ours, theirs in pairs[1:]:
        np.testing.assert_equal(ours, {k: v[0] for k, v in theirs.items()} if isinstance(ours, dict) else theirs[0])

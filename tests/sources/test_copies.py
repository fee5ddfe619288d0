"""Copies of an env are the env, or there are none."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Guess, OneSimulator, federated, site_learners, small, weights
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_frl.wrappers import Physics


class Levels(gym.Env):
    """Pays its level, which is nested in objects that also hold the episode's state."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.config = {"reward": {"bonus": 0, "shape": None}}
        self.world = SimpleNamespace(level=0, env=self)

    def set_level(self, level):
        self.world.level = level

    def reset(self, *, seed=None, options=None):
        self.world.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.world.t += 1
        reward = self.world.level + self.config["reward"]["bonus"]
        return np.zeros(1, np.float32), float(reward), self.world.t == 2, False, {}


def site_returns(model):
    return model.learn().last_report.groups[0].returns[:, 0].tolist()


@pytest.mark.parametrize("make", [small, lambda env, **options: federated(env=env, **options)])
@pytest.mark.parametrize("envs", [lambda: [Levels() for _ in range(3)], lambda: [Levels] * 3])
def test_a_change_reaches_the_sites_that_it_is_made_to(make, envs):
    model = make(envs(), n_rounds=1)
    assert site_returns(model) == [0, 0, 0]
    model.get_env().env_method("set_level", 1)
    assert site_returns(model) == [2, 2, 2]
    model.get_env().envs[1].unwrapped.config["reward"]["bonus"] = 5
    assert site_returns(model) == [2, 12, 2]
    assert model.evaluate_sites(1).tolist() == [2, 12, 2]


@pytest.mark.parametrize("n_workers", [1, 2])
def test_a_curriculum_costs_federated_sites_no_buffer(n_workers):
    def run(env, change):
        model = federated(DQN, env, n_workers=n_workers).learn()
        change(model)
        return weights(model.learn())

    def label(model):
        model.get_env().envs[0].unwrapped.config["note"] = "changes nothing"

    assert np.array_equal(run(Levels(), label), run(Levels(), lambda model: None))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "LunarLander-v3", "InvertedPendulum-v5"])
def test_playing_an_env_is_no_change_and_changing_its_physics_is(env_id):
    model = small(env_id, horizon=10)
    (before,) = set(model.environment.sites.sources.values())
    evaluate_policy(model, model.get_env(), 1)
    assert set(model.learn().environment.sites.sources.values()) == {before}
    base = model.get_env().envs[0].unwrapped
    base.model.opt.gravity.fill(-1) if hasattr(base, "model") else setattr(base, "gravity", -1.0)
    assert before not in model.learn().environment.sites.sources.values()


def test_a_change_to_one_of_a_factorys_random_envs_is_refused():
    model = small(lambda: Physics(gym.make("CartPole-v1"), length=np.random.default_rng().uniform(0.4, 0.6)))
    evaluate_policy(model, model.get_env(), 1)
    assert model.learn().engine_name == "general"
    model.get_env().env_method("set_wrapper_attr", "gravity", 3.0)
    with pytest.raises(ValueError, match="call set_env"):
        model.learn()


@pytest.mark.parametrize("env", [OneSimulator, OneSimulator(), lambda: OneSimulator(noisy=True)])
def test_envs_on_one_simulator_play_whole_episodes(env):
    assert (small(env).learn().last_report.groups[0].lengths == 48).all()


def test_federated_sites_on_one_simulator_each_get_a_process_or_are_refused():
    model = federated(env=OneSimulator, n_agents=2, n_rounds=3).learn()
    assert model.last_report.groups[0].lengths[:, :2].tolist() == [[48, 0]] * 2
    model.close()
    for env in (OneSimulator(), [OneSimulator(), OneSimulator()]):
        with pytest.raises(ValueError, match=r"disturb each other.*pass a factory"):
            federated(env=env)


class GlobalNoise(Guess):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + np.random.normal(), *rest


@pytest.mark.parametrize(("env", "options"), [("BipedalWalker-v3", {"horizon": 60, "n_agents": 3}), (GlobalNoise, {})])
def test_results_do_not_depend_on_workers_even_if_an_env_remembers_or_draws_globally(env, options):
    assert np.array_equal(*(weights(small(env, n_workers=n, **options).learn()) for n in (1, 2)))


def test_envpool_refuses_an_id_that_was_registered_again(monkeypatch):
    spec = gym.spec("Pendulum-v1")
    small("Pendulum-v1", engine="envpool")
    monkeypatch.setitem(
        gym.registry,
        spec.id,
        gym.envs.registration.EnvSpec(spec.id, spec.entry_point, kwargs={"g": 2.0}, max_episode_steps=200),
    )
    with pytest.raises(ValueError, match="not registered as Gymnasium ships it"):
        small("Pendulum-v1", engine="envpool")


class Faulty(gym.Wrapper):
    def __init__(self, observation=None, reward=None, when=lambda: True):
        super().__init__(gym.make("CartPole-v1"))
        self.observation, self.reward, self.when = observation, reward, when

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        if not self.when():
            return observation, reward, *rest
        return *(
            true if false is None else false for true, false in [(observation, self.observation), (reward, self.reward)]
        ), *rest


@pytest.mark.parametrize("make", [small, lambda env: federated(env=env)])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"observation": np.zeros(3)}, r"shape (3,) does not fit"),
        ({"observation": "offline"}, "'offline' does not fit"),
        ({"observation": {"a": 1}}, "does not fit"),
        ({"reward": "n/a"}, "'n/a'"),
    ],
)
def test_one_sites_bad_output_is_its_own_fault(make, fault, cause):
    model = make(["CartPole-v1"] * 3 + [lambda: Faulty(**fault), "CartPole-v1"]).learn()
    assert (model.num_rounds, model.last_report.missing) == (2, [3])
    assert cause in model.faults[-1][1].cause


def test_one_nan_reward_costs_an_off_policy_site_one_round_and_not_its_buffer(tmp_path):
    switch = tmp_path / "switch"
    model = federated(
        DQN, ["CartPole-v1"] * 2 + [lambda: Faulty(reward=np.nan, when=switch.exists)], n_rounds=1
    ).learn()
    switch.touch()
    assert (model.learn().last_report.missing, "nan is not finite" in model.faults[-1][1].cause) == ([2], True)
    switch.unlink()
    assert not model.learn().last_report.groups[0].screened.any()
    assert site_learners(model)[2].replay_buffer.size() == 64


def test_one_crashing_site_does_not_cost_evaluate_sites_the_others():
    scores = small([Levels, lambda: gym.wrappers.TransformReward(Levels(), lambda _: 1 / 0), Levels]).evaluate_sites(1)
    np.testing.assert_array_equal(scores, [0, np.nan, 0])


def test_attributes_and_methods_reach_every_site_of_any_kind():
    sites = [Levels, Levels(), DummyVecEnv([Levels]), DummyVecEnv([Levels] * 2)]
    model = small(sites, n_rounds=1)
    model.get_env().env_method("set_level", 1)
    model.get_env().set_attr("config", {"reward": {"bonus": 5}}, indices=[1, 3])
    assert model.learn().last_report.groups[0].returns.mean(axis=1).tolist() == [2, 12, 2, 12]
    assert federated(env=[DummyVecEnv([Levels]) for _ in range(3)]).learn().num_rounds == 2


@pytest.mark.parametrize("make", [small, lambda env: federated(env=env)])
def test_a_site_that_is_offline_at_first_joins_once_it_is_back(make, tmp_path):
    def late():
        (tmp_path / "online").read_bytes()
        return gym.make("CartPole-v1")

    model = make(["CartPole-v1", late, "CartPole-v1"])
    assert model.learn().last_report.missing == [1]
    with pytest.raises(FileNotFoundError, match="agent 0's env"):
        make([late, late, "CartPole-v1"])
    (tmp_path / "online").touch()
    assert model.learn().last_report.missing == []

import gymnasium as gym
import numpy as np
import pytest
from compiled_helpers import Player
from gymnasium.utils.env_checker import check_env
from helpers import small
from scipy import stats
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_frl.envs.heating import Heating, Thermostat, heating_sites


def test_it_is_a_registered_gymnasium_env():
    check_env(gym.make("sb3_frl/Heating-v0", heat_loss=150, prices=[100] * 24).unwrapped)


def test_a_house_settles_where_the_heat_balances_and_pays_for_it():
    env = Heating(swing=0, weather_spread=0, discomfort=0, prices=[200] * 24, max_episode_steps=None)
    env.reset(seed=0)
    observation, reward = [env.step([-0.5])[:2] for _ in range(3000)][-1]
    conductance = 80 + 1 / (1 / 2000 + 1 / 120)  # air changes, beside the two sides of the walls
    assert observation[0] == pytest.approx(277 + 3000 / conductance, abs=1e-3)
    assert reward == pytest.approx(-3000 / (0.4 * 318 / 41) * 0.25 * 200e-6)


def test_compiled_days_have_the_law_of_pythons():
    env = heating_sites(3)[2]
    player = Player([env], net_arch=[])
    player.policy.action_net.weight.data.zero_()
    real, generator = [], np.random.default_rng(0)
    for seed in range(300):
        env.reset(seed=seed)
        real.append(sum(env.step(action)[1] for action in generator.normal(player.parameters[-1], size=(96, 1))))
    assert stats.ks_2samp(player.play(1000)[0].returns, real).pvalue > 1e-3


def test_the_thermostat_beats_every_fixed_setting():
    class Fixed(Thermostat):
        def predict(self, observation, *_, **__):
            return np.full((*observation.shape[:-1], 1), self.margin), None

    def reward(controller):
        return evaluate_policy(controller, make_vec_env(Heating, 5, seed=0), 10)[0]

    assert max(reward(Fixed(level)) for level in (-0.8, -0.6, -0.4, -0.2)) < reward(Thermostat()) < -3


def test_fedpg_beats_the_thermostat_in_raw_units():
    houses = heating_sites(9)
    options = {"batch_size": 16, "n_rounds": 100, "policy_kwargs": {"net_arch": [16, 16]}}
    model = small(houses, normalize_observations=True, **options).learn()
    ours, thermostat = (
        evaluate_policy(controller, make_vec_env(iter(houses).__next__, 9, seed=0), 18)[0]
        for controller in (model, Thermostat())
    )
    assert model.engine_name == "compiled"
    assert ours > thermostat + 0.3

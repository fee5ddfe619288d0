"""The compiled lander against Gymnasium's on Box2D. tests/benchmarks/lander.py does the same with more episodes."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.box2d import lunar_lander as gymnasium_lander
from lander_helpers import compare, flight_errors, pilot, play, random_policy, twins

from sb3_frl import FedPG, evaluate
from sb3_frl.envs import lunar_lander_world as world
from sb3_frl.kernels.simd import LANES
from sb3_frl.wrappers import Physics

WINDY = {"enable_wind": True, "wind_power": 10.0, "turbulence_power": 1.0, "gravity": -6.0}


def test_the_bodies_weigh_what_box2d_finds():
    env = gym.make("LunarLander-v3").unwrapped
    env.reset(seed=0)
    hull, leg = env.lander, env.legs[0]
    central_inertia = hull.inertia - hull.mass * hull.localCenter.y**2
    assert [hull.mass, hull.localCenter.y, central_inertia, leg.mass, leg.inertia] == pytest.approx(
        [world.HULL_MASS, world.HULL_CENTRE, world.HULL_INERTIA, world.LEG_MASS, world.LEG_INERTIA]
    )


def test_a_reset_makes_gymnasiums_ground():
    real, compiled = twins()
    np.testing.assert_allclose(compiled.reset(), real.reset(), atol=2e-6)
    heights = [[env.sky_polys[0][0][1], *(corners[1][1] for corners in env.sky_polys)] for env in real.envs]
    np.testing.assert_allclose(compiled.state[:, world.TERRAIN : world.TERRAIN + world.N_VERTICES], heights, atol=2e-6)


@pytest.mark.parametrize("options", [{}, {"continuous": True}, WINDY])
def test_free_flight_follows_box2d_step_by_step(options):
    observations, rewards = flight_errors(random_policy, 2, from_same_state=True, **options)
    assert len(rewards) > 2000
    assert observations.max() < 2e-4
    assert rewards.max() < 1e-2
    assert np.median(observations) < 1e-6


def test_whole_flights_stay_close():
    observations, _ = flight_errors(pilot, 1, from_same_state=False)
    assert np.quantile(observations, 0.75) < 2e-4


@pytest.mark.parametrize(
    ("policy", "options", "same_length"),
    [(random_policy, {}, 0.8), (pilot, {}, 0.35), (pilot, {"continuous": True}, 0.6)],
)
def test_episodes_with_the_same_draws_end_alike(policy, options, same_length):
    real, compiled = compare(policy, 96, **options)
    assert np.median(abs(compiled[0] - real[0])) < 0.5
    assert np.mean(compiled[1] == real[1]) > same_length
    assert np.mean(compiled[2] == real[2]) > 0.9


def test_a_lander_that_falls_very_fast_does_not_pass_through_the_ground():
    real, compiled = twins()
    real.reset(), compiled.reset()
    for env in real.envs:
        for body in [env.lander, *env.legs]:
            body.linearVelocity = (0, -20)
    compiled.state[:, [body + 3 for body in world.BODIES]] = 0
    compiled.state[:, [body + 4 for body in world.BODIES]] = -20
    ends = [
        np.argmax([stepper.step(np.zeros(LANES, int))[2] for _ in range(40)], axis=0) for stepper in (real, compiled)
    ]
    assert ends[0].min() > 10
    assert abs(ends[0] - ends[1]).max() <= 1


def test_an_episode_has_the_same_bits_in_any_lane_and_beside_any_others():
    real, together = twins()
    policy, observations = pilot(real.envs[0], 0), together.reset()
    start, steps = together.state.copy(), []
    for _ in range(300):
        keys, actions = together.lanes.keys.copy(), policy(observations)
        actions[::2] = 0  # half of them fall and crash
        observations, rewards, ended = together.step(actions)
        steps.append((keys, actions, together.alive.copy(), observations, rewards))
        together.alive[ended] = 0

    alone = twins()[1]
    for lane in range(8):
        other = LANES - 1 - lane
        alone.state[...], alone.alive[...] = np.nan, 0
        alone.state[other], alone.alive[other] = start[lane], 1
        for keys, actions, alive, observations, rewards in steps:
            if alive[lane]:
                alone.lanes.keys[other] = keys[lane]
                found = alone.step(np.full(LANES, actions[lane]))
                assert (found[0][other].tolist(), found[1][other]) == (observations[lane].tolist(), rewards[lane])


def test_a_reset_forgets_the_last_episode():
    real, used = twins()
    play(used, pilot(real.envs[0], 0))
    fresh = twins()[1]
    fresh.reset()
    used.state[...] = np.nan
    np.testing.assert_array_equal(*(play(stepper, random_policy(real.envs[0], 0)) for stepper in (used, fresh)))


def small(env="LunarLander-v3", **options):
    return FedPG("MlpPolicy", env, **{"n_agents": 3, "n_rounds": 1, "seed": 0, "n_workers": 1} | options)


def test_only_an_explicit_choice_compiles_it(capsys):
    assert small(verbose=1).engine_name == "general"
    assert 'engine="compiled"' in capsys.readouterr().out
    assert small(engine="compiled").engine_name == "compiled"


@pytest.mark.parametrize("env_id", ["LunarLander-v3", "LunarLanderContinuous-v3"])
def test_training_gives_the_same_bits_for_any_number_of_workers(env_id):
    models = [small(env_id, engine="compiled", n_agents=5, n_rounds=2, n_workers=n).learn() for n in (1, 2)]
    np.testing.assert_array_equal(*(model.policy.parameters_to_vector() for model in models))


def test_a_sites_own_gravity_stays_compiled():
    def steps(make_env):
        return small(make_env, engine="compiled").learn().num_timesteps

    light = steps(lambda: gym.make("LunarLander-v3", gravity=-5.0))
    assert light == steps(lambda: Physics(gym.make("LunarLander-v3"), gravity=-5.0))
    assert light > 1.3 * steps("LunarLander-v3")


def test_a_lander_changed_in_gymnasiums_module_is_refused(monkeypatch):
    monkeypatch.setattr(gymnasium_lander, "INITIAL_RANDOM", 1500.0)
    with pytest.raises(ValueError, match="INITIAL_RANDOM"):
        small(engine="compiled")


@pytest.mark.parametrize("config", ["fedpg", "fang2025", "fan2021"])
def test_the_shipped_configs_train_compiled_and_test_on_box2d(config, monkeypatch):
    rewards, real_step = [], gymnasium_lander.LunarLander.step

    def step(env, action):
        result = real_step(env, action)
        rewards.append(result[1])
        return result

    model = FedPG.from_config(config, "LunarLander-v3", n_agents=3, n_rounds=1, n_workers=1, seed=0)
    monkeypatch.setattr(gymnasium_lander.LunarLander, "step", step)
    assert model.learn().engine_name == "compiled"
    assert len(rewards) < 10 < model.num_timesteps
    rewards.clear()
    assert evaluate(model, n_episodes=1) == pytest.approx(sum(rewards), abs=0.01)

"""Each built-in env against Gymnasium's."""

import collections
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from compiled_helpers import Stepper
from gymnasium import spaces
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from scipy import stats

from sb3_frl.envs import inverted_pendulum
from sb3_frl.errors import NotCompilableError
from sb3_frl.kernels.simd import LANES
from sb3_frl.rollouts.tasks import as_task
from sb3_frl.sources.ids import make
from sb3_frl.wrappers import Physics

#: The least and the greatest state to try, and constants for another site.
CLASSIC = {
    "CartPole-v1": (
        [[-2.4, -3, -0.209, -3], [2.4, 3, 0.209, 3]],
        {"length": 0.9, "masspole": 0.3, "gravity": 5.0, "force_mag": 7.0, "masscart": 2.0, "tau": 0.03},
    ),
    "InvertedPendulum-v5": ([[-1.02, -0.2, -2, -2], [1.02, 0.2, 2, 2]], {"gravity": 4.0}),
    "Pendulum-v1": ([[-np.pi, -8], [np.pi, 8]], {"g": 3, "m": 2, "l": 0.7, "dt": 0.1, "max_speed": 5, "max_torque": 1}),
    "MountainCar-v0": (
        [[-1.2, -0.07], [0.6, 0.07]],
        {"force": 0.004, "gravity": 0.001, "goal_velocity": 0.02, "goal_position": 0.3, "min_position": -1.1},
    ),
    "MountainCarContinuous-v0": (
        [[-1.2, -0.07], [0.6, 0.07]],
        {"power": 0.01, "max_action": 0.5, "min_action": -0.7, "max_speed": 0.05, "max_position": 0.5},
    ),
    "Acrobot-v1": (
        [[-np.pi, -np.pi, -8, -12], [np.pi, np.pi, 8, 12]],
        {"LINK_MASS_1": 2, "LINK_MASS_2": 0.7, "LINK_LENGTH_1": 1.2, "LINK_COM_POS_1": 0.4, "LINK_COM_POS_2": 0.6}
        | {"LINK_MOI": 1.5, "dt": 0.1, "MAX_VEL_1": 6, "MAX_VEL_2": 9},
    ),
}
TABLES = [
    ("FrozenLake-v1", {}),
    ("FrozenLake-v1", {"desc": generate_random_map(5, seed=0), "success_rate": 0.8, "reward_schedule": (5, -2, -0.5)}),
    ("FrozenLake-v1", {"desc": ["SFS", "HSG"], "is_slippery": False}),
    ("FrozenLake8x8-v1", {}),
    ("CliffWalking-v1", {}),
    ("CliffWalkingSlippery-v1", {}),
    ("Taxi-v4", {}),
    ("Taxi-v4", {"is_rainy": True}),
]


def real_step(base, state, action):
    if hasattr(base, "set_state"):
        base.set_state(state[:2].astype(float), state[2:].astype(float))
    else:
        base.state, base.steps_beyond_terminated = state.astype(float), None
    return base.step(action)[:3]


@pytest.mark.parametrize("other_site", [False, True])
@pytest.mark.parametrize("env_id", CLASSIC)
def test_steps_from_random_states_match(env_id, other_site):
    (low, high), constants = CLASSIC[env_id]
    env, generator = Physics(make(env_id), **constants if other_site else {}), np.random.default_rng(0)
    ours, ends, at_an_edge = Stepper(as_task(env).description), 0, 0
    ours.reset()
    env.action_space.seed(0)
    for _ in range(1000 // LANES):
        states = generator.uniform(low, high, (LANES, len(low))).astype(np.float32)
        states[::4, 0] = generator.choice([low[0], high[0]], LANES // 4) * generator.uniform(0.95, 1, LANES // 4)
        ours.state[...], actions = states, [env.action_space.sample() for _ in range(LANES)]
        for state, action, observation, reward, ended in zip(states, actions, *ours.step(actions), strict=True):
            real = real_step(env.unwrapped, state, action)
            np.testing.assert_allclose(observation, real[0], atol=1e-6 if len(low) == 2 else 1e-4, rtol=1e-5)
            assert (reward, ended) == (pytest.approx(real[1], rel=1e-5), real[2])
            ends += ended
            at_an_edge += observation[0] < -1
    assert ends > 30 or env_id == "Pendulum-v1"
    assert at_an_edge > 3 or env_id in ("Pendulum-v1", "Acrobot-v1")


@pytest.mark.parametrize("env_id", CLASSIC)
def test_resets_have_the_same_law(env_id):
    env = make(env_id)
    stepper = Stepper(as_task(env).description)
    ours = np.concatenate([stepper.reset() for _ in range(2000 // LANES)])
    real = np.array([env.reset(seed=seed)[0] for seed in range(2000)])
    directions = np.random.default_rng(0).normal(size=(ours.shape[1], 4))  # these see dependence between features
    for a, b in zip(*(np.hstack([x, x @ directions]).T for x in (ours, real)), strict=True):
        assert stats.ks_2samp(a, b).pvalue > 1e-4


def test_acrobots_torque_noise_has_the_same_law():
    env, state = Physics(make("Acrobot-v1"), torque_noise_max=0.5), np.float32([0.3, -1, 1, 2])
    stepper, ours = Stepper(as_task(env).description), []
    stepper.reset()
    env.reset(seed=0)
    for _ in range(1000 // LANES):
        stepper.state[...] = state
        ours.extend(stepper.step([2] * LANES)[0][:, 5])
    assert stats.ks_2samp(ours, [real_step(env.unwrapped, state, 2)[0][5] for _ in range(1000)]).pvalue > 1e-3


def test_the_inverted_pendulums_constants_are_mujocos():
    model, module = make("InvertedPendulum-v5").unwrapped.model, inverted_pendulum
    ours = [module.CART_MASS, module.POLE_MASS, module.POLE_X, module.POLE_Z, module.POLE_INERTIA]
    real = [*model.body_mass[1:], *model.body_ipos[2, [0, 2]], model.body_inertia[2, 1]]
    np.testing.assert_allclose([*ours, module.RAIL_INVERSE_WEIGHT], [*real, model.dof_invweight0[0]], rtol=1e-6)


@pytest.mark.parametrize(("env_id", "arguments"), TABLES)
def test_toy_text_draws_from_gymnasiums_table(env_id, arguments):
    base = gym.make(env_id, **arguments).unwrapped
    ours, statistic, freedom = Stepper(as_task(base).description), 0.0, 0

    def compare(outcomes, chances):
        nonlocal statistic, freedom
        counts = collections.Counter(outcomes)
        assert counts.keys() <= chances.keys()
        statistic += sum((counts[key] - len(outcomes) * p) ** 2 / (len(outcomes) * p) for key, p in chances.items())
        freedom += len(chances) - 1

    starts = np.concatenate([ours.reset()[:, 0] for _ in range(3200 // LANES)])
    compare(starts.tolist(), {state: p for state, p in enumerate(base.initial_state_distrib) if p})
    assert statistic <= stats.chi2.isf(1e-3, max(freedom, 1))
    for state, moves in base.P.items():
        for action, transitions in moves.items():
            chances, outcomes = collections.Counter(), []
            for p, *outcome in transitions:
                chances[tuple(outcome)] += p
            for _ in range(64 // LANES if len(chances) > 1 else 1):
                ours.state[...] = state
                outcomes += zip(*(part.ravel().tolist() for part in ours.step([action] * LANES)), strict=True)
            compare(outcomes, chances)
    assert statistic <= stats.chi2.isf(1e-3, max(freedom, 1))


def changed(env_id, **attributes):
    env = make(env_id)
    vars(env.unwrapped).update(attributes)
    return env


def heavier():
    env = make("InvertedPendulum-v5")
    env.unwrapped.model.body_mass[1] *= 2
    return env


class Derived(gym.envs.classic_control.PendulumEnv):
    pass


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: gym.make("CartPole-v1", sutton_barto_reward=True), "_sutton_barto_reward"),
        (lambda: changed("CartPole-v1", kinematics_integrator="semi"), "kinematics_integrator"),
        (lambda: changed("CartPole-v1", length=2.0), "polemass_length"),
        (lambda: changed("CartPole-v1", step=print), "step"),
        (lambda: changed("CartPole-v1", render_mode="human"), "screen"),
        (lambda: Physics(gym.make("CartPole-v1"), x_threshold=1.0), "x_threshold"),
        (lambda: make("InvertedPendulum-v5", reset_noise_scale=0.1), "noise"),
        (lambda: make("InvertedPendulum-v5", frame_skip=3), "frame_skip"),
        (heavier, "model"),
        (lambda: changed("Acrobot-v1", book_or_nips="nips"), "nips"),
        (lambda: changed("Acrobot-v1", _terminal=print), "_terminal"),
        (lambda: changed("Acrobot-v1", action_space=spaces.Discrete(5)), "action_space"),
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle"),
        (lambda: changed("FrozenLake-v1", step=print), "step"),
        (lambda: changed("FrozenLake-v1", action_space=spaces.Discrete(5)), "table"),
        (lambda: changed("FrozenLake-v1", observation_space=spaces.Discrete(9)), "table"),
        (lambda: gym.wrappers.ClipAction(gym.make("Pendulum-v1")), "ClipAction"),
        (Derived, "Derived"),
    ],
)
def test_what_the_kernels_do_not_model_is_refused(build, reason):
    with pytest.raises(NotCompilableError, match=reason):
        as_task(build())


def test_a_task_equals_its_copy_from_another_process():
    description = as_task(gym.make("MountainCarContinuous-v0")).description
    assert pickle.loads(pickle.dumps(description)).plays_like(description)
    assert not description.plays_like(as_task(gym.make("MountainCarContinuous-v0", goal_velocity=0.01)).description)


def test_an_env_loads_no_other():
    script = (
        "import sys, gymnasium; from sb3_frl.rollouts.tasks import as_task; as_task(gymnasium.make('Pendulum-v1'));"
        "print(*(name for name in sys.modules if name.startswith('sb3_frl.envs.')))"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {name.rpartition(".")[2] for name in loaded} == {
        "builtin",
        "compiled_env",
        "description",
        "pendulum",
        "snapshot",
    }

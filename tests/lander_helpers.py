"""The compiled lander beside Box2D's, with the same random draws."""

import math

import gymnasium as gym
import numpy as np
from compiled_helpers import Stepper
from gymnasium.envs.box2d.lunar_lander import heuristic

from sb3_frl.envs import lunar_lander
from sb3_frl.envs.description import Description, Dynamics
from sb3_frl.envs.lunar_lander_world import BODIES, SHAPING
from sb3_frl.kernels.jit import inline
from sb3_frl.kernels.lanes import row, set_row, uniforms
from sb3_frl.kernels.simd import LANES

N_DRAWS = 18


@inline
def show_draws(lanes):
    for i in range(N_DRAWS):
        set_row(lanes.observation, i, uniforms(lanes, i))


@inline
def rest(lanes):
    return row(lanes.state, 0), row(lanes.state, 0)


#: An env whose observation is the draws of its last reset or step.
DRAWS = Dynamics(1, N_DRAWS, 1, rest, rest, show_draws)


class Replay:
    """Stands in for an env's generator, and makes its numbers from the uniform draws given."""

    def __init__(self, draws):
        self.draws = iter(draws.tolist())

    def uniform(self, low, high, size=None):
        return low + (high - low) * (np.fromiter(self.draws, float, *size) if size else next(self.draws))

    def integers(self, low, high):
        return math.floor(self.uniform(low, high))


class Box2DStepper:
    """Gymnasium's landers, with the face and the draws of a `Stepper` of the same seed."""

    def __init__(self, seed, **options):
        self.envs = [gym.make("LunarLander-v3", **options).unwrapped for _ in range(LANES)]
        self._draws, self.alive = Stepper(Description(DRAWS), seed), np.ones(LANES)

    def reset(self):
        self.alive[...] = 1
        for env, draws in zip(self.envs, self._draws.reset(), strict=True):
            # The reset's own draws come first, and then the two of the step that it ends with.
            env.np_random = Replay(np.concatenate([draws[2 : 18 if env.enable_wind else 16], draws[:2]]))
        return np.array([env.reset()[0] for env in self.envs])

    def step(self, actions):
        draws = self._draws.step(np.zeros(LANES))[0]
        observations, rewards, ended = np.zeros((LANES, 8), np.float32), np.zeros(LANES), np.zeros(LANES, bool)
        for i in np.flatnonzero(self.alive):
            self.envs[i].np_random = Replay(draws[i])
            observations[i], rewards[i], ended[i], *_ = self.envs[i].step(actions[i])
        return observations, rewards, ended


def twins(seed=0, **options):
    """Box2D's landers and the compiled ones."""
    real = Box2DStepper(seed, **options)
    return real, Stepper(lunar_lander.describe(real.envs[0]), seed)


def random_policy(env, seed):
    generator = np.random.default_rng(seed)
    if env.continuous:
        return lambda _: generator.uniform(-1, 1, (LANES, 2)).astype(np.float32)
    return lambda _: generator.integers(4, size=LANES)


def pilot(env, seed):
    """Gymnasium's own."""
    return lambda observations: np.array([heuristic(env, observation) for observation in observations.tolist()])


def play(stepper, policy):
    """The returns, the lengths, and whether they crashed, of LANES episodes: an array (3, LANES)."""
    observations, results = stepper.reset(), np.zeros((3, LANES))
    for _ in range(1000):
        observations, rewards, ended = stepper.step(policy(np.where(stepper.alive[:, None], observations, 0)))
        results += np.where(stepper.alive, [rewards, stepper.alive, ended & (rewards == -100)], 0)
        stepper.alive[ended] = 0
        if not stepper.alive.any():
            break
    return results


def compare(make_policy, n_episodes, seed=0, **options):
    """What `play` gives on Box2D and on the compiled lander, each (3, n_episodes)."""
    pair = twins(seed, **options)
    batches = range(math.ceil(n_episodes / LANES))
    return [
        np.hstack([play(stepper, make_policy(pair[0].envs[0], batch)) for batch in batches])[:, :n_episodes]
        for stepper in pair
    ]


def copy_bodies(real, compiled):
    for env, state in zip(real.envs, compiled.state, strict=True):
        for at, body in zip(BODIES, [env.lander, *env.legs], strict=True):
            state[at : at + 6] = *body.worldCenter, body.angle, *body.linearVelocity, body.angularVelocity
        state[SHAPING] = env.prev_shaping


def flight_errors(make_policy, n_batches, from_same_state, **options):
    """The errors of the observation (the largest) and of the reward, for each step before the first touch.

    Both landers take the actions that the policy chose for Box2D's. Unless each step starts from Box2D's state, errors
    add up over the flight.
    """
    real, compiled = twins(**options)
    errors = []
    for batch in range(n_batches):
        policy, expected = make_policy(real.envs[0], batch), real.reset()
        errors += [(error, 0) for error in abs(compiled.reset() - expected).max(axis=1)]
        for _ in range(1000):
            if from_same_state:
                copy_bodies(real, compiled)
            actions = policy(expected)
            (expected, due, ended), (observations, rewards, stopped) = real.step(actions), compiled.step(actions)
            real.alive[ended | stopped | (expected + observations)[:, 6:].any(axis=1)] = 0
            if not real.alive.any():
                break
            found = np.column_stack([abs(observations - expected).max(axis=1), abs(rewards - due)])
            errors += found[real.alive > 0].tolist()
    return np.transpose(errors)

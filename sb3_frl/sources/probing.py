"""Finding out, by playing a few episodes, what an env that we do not know shares with its copies."""

import contextlib
import copy
import pickle
from collections.abc import Callable, Iterator
from typing import NamedTuple

import gymnasium as gym

from sb3_frl.policies.isolation import global_state, seeded
from sb3_frl.policies.masks import mask_method, random_action

#: An episode is followed for this many steps at most.
_STEPS = 2000


class Behaviour(NamedTuple):
    #: The same seed and actions give the same episode twice. Running statistics, for one, do not.
    repeats: bool = True
    #: Two of these envs in one process disturb each other, as when both talk to one simulator.
    exclusive: bool = False
    #: It draws from Python's, NumPy's or torch's global generator.
    uses_global_generators: bool = False


def random_episode(env: gym.Env, seed: int) -> Iterator[int]:
    """Play a seeded episode with random actions, and give a hash of the reset and of each step."""
    space = copy.deepcopy(env.action_space)
    space.seed(seed)
    masks = mask_method(env)
    yield hash(pickle.dumps(env.reset(seed=seed)[0]))
    for _ in range(_STEPS):
        observation, reward, terminated, truncated, _ = env.step(random_action(space, masks and masks()))
        yield hash(pickle.dumps((observation, reward)))
        if terminated or truncated:
            return


def _alone(env: gym.Env) -> list[int]:
    with seeded(0):
        return list(random_episode(env, 0))


def _beside(env: gym.Env, other: gym.Env, shield: bool) -> list[int]:
    """The same episode, while `other` plays too. `shield` keeps that from drawing from the same global stream."""
    hashes, steps = [], random_episode(other, 1)
    with seeded(0):
        for value in random_episode(env, 0):
            hashes.append(value)
            with seeded(1) if shield else contextlib.nullcontext():
                if next(steps, None) is None:
                    steps = random_episode(other, 1)
    return hashes


def probe(env: gym.Env, make_other: Callable[[], gym.Env]) -> Behaviour:
    """Use up two private copies. An error of the first, played alone, is passed on."""
    with seeded(0):
        before = global_state()
        first = list(random_episode(env, 0))
        draws = global_state() != before
    with seeded(1):
        list(random_episode(env, 1))
    second = _alone(env)
    try:
        other = make_other()
        disturbed = _beside(env, other, draws)
    except Exception:
        return Behaviour(first == second, True, draws)
    if first == second and (disturbed == first or _alone(env) == first):
        return Behaviour(True, disturbed != first, draws)
    # Nothing but a fixed length can be compared. More episodes keep chance from passing for that.
    exclusive = len(first) == len(second) != len(disturbed) and all(
        len(_alone(env)) == len(first) != len(_beside(env, other, draws)) for _ in range(3)
    )
    return Behaviour(False, exclusive, draws)

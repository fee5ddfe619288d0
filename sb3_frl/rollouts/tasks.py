"""Deciding whether the kernels model an environment exactly. The fast path never changes the problem."""

import copy
import sys
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from sb3_frl import wrappers
from sb3_frl.errors import NotCompilableError
from sb3_frl.kernels import dynamics
from sb3_frl.sources.inspection import BOOKKEEPING, differences, is_plain_monitor, is_time_limit, layers, time_limit
from sb3_frl.sources.monitors import Tally

_REWARD_CHANGES = (wrappers.FlipReward, wrappers.RewardNoise, wrappers.ShuffleReward)


@dataclass(frozen=True)
class Task:
    """An environment in the kernels' terms."""

    kind: int
    physics: tuple[float, ...]
    time_limit: int | None
    #: The probability that the env replaces an action, 1 if it then draws at random, and else the action.
    override: tuple[float, float, float]
    #: Wrappers to apply to the rewards, innermost first, and how many of them lie inside the ``Monitor``.
    reward_changes: tuple[wrappers.RewardChange, ...]
    reported_depth: int


def _kind(base: gym.Env) -> int | None:
    pendulum = sys.modules.get("gymnasium.envs.mujoco.inverted_pendulum_v5")
    if pendulum is not None and type(base) is pendulum.InvertedPendulumEnv:
        return dynamics.PENDULUM
    return dynamics.CARTPOLE if type(base) is CartPoleEnv else None


def as_task(env: gym.Env) -> Task:
    """The env's task. Raises `NotCompilableError` unless the kernels model it exactly."""
    base = env.unwrapped
    kind = _kind(base)
    if kind is None:
        raise NotCompilableError(f"the kernels model CartPole and InvertedPendulum-v5, not {type(base).__name__}")
    physics = dict(dynamics.CARTPOLE_PHYSICS if kind == dynamics.CARTPOLE else dynamics.PENDULUM_PHYSICS)
    reference: gym.Env = type(base)()
    override, changes, depth = None, [], None
    layer: Any
    for layer in reversed(layers(env)[:-1]):
        if any(callable(value) for name, value in vars(layer).items() if name in ("step", "reset")):
            raise NotCompilableError(f"a method of the wrapper {type(layer).__name__} was replaced")
        if type(layer) is wrappers.Physics and layer.constants.keys() <= physics.keys():
            physics |= layer.constants
            reference = wrappers.Physics(reference, **layer.constants)
        elif type(layer) in _REWARD_CHANGES:
            changes.append(copy.copy(layer))
            changes[-1].env = None  # only its `change` is used, and tasks travel to other processes
        elif type(layer) in (wrappers.RandomAction, wrappers.ConstantAction) and override is None:
            random = type(layer) is wrappers.RandomAction
            override = (layer.probability, float(random), 0.0 if random else float(np.ravel(layer.constant)[0]))
        elif is_plain_monitor(layer) or type(layer) is Tally:
            depth = len(changes)
        elif not (is_time_limit(layer) or type(layer) in BOOKKEEPING):
            raise NotCompilableError(f"the kernels do not model the wrapper {type(layer).__name__} as it is used here")
    changed = differences(base, reference.unwrapped)
    if (env.observation_space, env.action_space) != (reference.observation_space, reference.action_space):
        changed.append("spaces")
    if base.render_mode == "human":
        changed.append("render_mode")
    if changed:
        raise NotCompilableError(f"the env differs from Gymnasium's {type(base).__name__} in: {', '.join(changed)}")
    reported = len(changes) if depth is None else depth
    return Task(kind, tuple(physics.values()), time_limit(env), override or (0, 0, 0), tuple(changes), reported)

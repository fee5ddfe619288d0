"""Gymnasium's MountainCar and MountainCarContinuous. The state is the observation."""

from typing import Any

from gymnasium.envs.classic_control import Continuous_MountainCarEnv, MountainCarEnv

from sb3_frl.envs.description import Description, Dynamics, from_attributes, observe_state
from sb3_frl.kernels.functions import clip, sin_cos
from sb3_frl.kernels.jit import inline
from sb3_frl.kernels.lanes import row, rows, set_rows, uniforms
from sb3_frl.kernels.simd import fill, if_less, maximum

_TRACK = ("min_position", "max_position", "max_speed", "goal_position", "goal_velocity")


@inline
def reset(lanes: Any) -> None:
    position = 0.2 * uniforms(lanes, 0) - 0.6
    set_rows(lanes.state, 0, (position, fill(position, 0.0)))


@inline
def _drive(lanes: Any, push: Any, gravity: Any) -> Any:
    """Move the car, and return 1 where it has arrived."""
    position, velocity = rows(lanes.state, 0, 2)
    left, right, max_speed, goal, goal_velocity = rows(lanes.constants, 0, 5)
    velocity = clip(velocity + (push - gravity * sin_cos(3.0 * position)[1]), -max_speed, max_speed)
    position = clip(position + velocity, left, right)
    velocity = if_less(left, position, velocity, maximum(0.0, velocity))
    set_rows(lanes.state, 0, (position, velocity))
    return if_less(position, goal, 0.0, if_less(velocity, goal_velocity, 0.0, 1.0))


@inline
def step(lanes: Any) -> Any:
    force, gravity = rows(lanes.constants, 5, 2)
    return fill(force, -1.0), _drive(lanes, (row(lanes.action, 0) - 1.0) * force, gravity)


@inline
def step_continuous(lanes: Any) -> Any:
    action, (power, low, high) = row(lanes.action, 0), rows(lanes.constants, 5, 3)
    arrived = _drive(lanes, clip(action, low, high) * power, 0.0025)
    return 100.0 * arrived - 0.1 * action * action, arrived


DISCRETE = Dynamics(2, 2, 1, reset, step, observe_state)
CONTINUOUS = Dynamics(2, 2, 1, reset, step_continuous, observe_state)


def describe(env: MountainCarEnv | Continuous_MountainCarEnv) -> Description:
    if isinstance(env, MountainCarEnv):
        return from_attributes(DISCRETE, env, *_TRACK, "force", "gravity")
    return from_attributes(CONTINUOUS, env, *_TRACK, "power", "min_action", "max_action")

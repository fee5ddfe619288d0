"""Gymnasium's Pendulum. The state is the angle, kept between -pi and pi, and its rate."""

import math
from typing import Any

from gymnasium.envs.classic_control import PendulumEnv

from sb3_frl.envs.description import Description, Dynamics, from_attributes
from sb3_frl.kernels.functions import clip, sin_cos, wrap_angle
from sb3_frl.kernels.jit import inline
from sb3_frl.kernels.lanes import row, rows, set_rows, uniforms
from sb3_frl.kernels.simd import fill


@inline
def reset(lanes: Any) -> None:
    set_rows(lanes.state, 0, ((2.0 * uniforms(lanes, 0) - 1.0) * math.pi, 2.0 * uniforms(lanes, 1) - 1.0))


@inline
def step(lanes: Any) -> Any:
    angle, spin = rows(lanes.state, 0, 2)
    gravity, mass, length, dt, max_speed, max_torque = rows(lanes.constants, 0, 6)
    torque = clip(row(lanes.action, 0), -max_torque, max_torque)
    cost = angle * angle + 0.1 * spin * spin + 0.001 * torque * torque
    spin += (1.5 * gravity * sin_cos(angle)[0] + 3.0 * torque / (mass * length)) / length * dt
    spin = clip(spin, -max_speed, max_speed)
    set_rows(lanes.state, 0, (wrap_angle(angle + spin * dt), spin))
    return -cost, fill(cost, 0.0)


@inline
def observe(lanes: Any) -> None:
    sine, cosine = sin_cos(row(lanes.state, 0))
    set_rows(lanes.observation, 0, (cosine, sine, row(lanes.state, 1)))


DYNAMICS = Dynamics(2, 3, 1, reset, step, observe)


def describe(env: PendulumEnv) -> Description:
    return from_attributes(DYNAMICS, env, "g", "m", "l", "dt", "max_speed", "max_torque")

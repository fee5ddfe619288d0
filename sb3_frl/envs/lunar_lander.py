"""Gymnasium's LunarLander, discrete and continuous, on a rigid-body solver of our own.

It follows Box2D step by step in flight, and in distribution on the ground. docs/lunar-lander.md says how closely.
"""

import math
import sys
from typing import TYPE_CHECKING, Any

from gymnasium import spaces

from sb3_frl.envs.description import Description, Dynamics
from sb3_frl.envs.lunar_lander_contacts import find_contacts, find_hull_gap
from sb3_frl.envs.lunar_lander_impacts import collide
from sb3_frl.envs.lunar_lander_solver import leg_at, solve_positions, solve_velocities
from sb3_frl.envs.lunar_lander_world import (
    BODIES,
    DT,
    FAR,
    FIRST_LEG,
    GROUNDED,
    GUSTS,
    HEIGHT,
    HINGE_X,
    HINGE_Y,
    HULL,
    HULL_CENTRE,
    HULL_GAP,
    HULL_INERTIA,
    HULL_MASS,
    HULL_OUTLINE,
    IMPACT_GAP,
    IMPACT_TOLERANCE,
    LEG_TILT,
    MOTOR_TORQUE,
    N_ROWS,
    N_VERTICES,
    SECOND_LEG,
    SKIN,
    STILL_STEPS,
    TERRAIN,
    WIDTH,
)
from sb3_frl.errors import NotCompilableError
from sb3_frl.kernels.functions import sin_cos, tanh
from sb3_frl.kernels.jit import helper, inline
from sb3_frl.kernels.lanes import ALIVE, row, rows, set_row, set_rows, uniforms
from sb3_frl.kernels.simd import fill, floor, if_less, maximum, positive, square_root

if TYPE_CHECKING:
    from gymnasium.envs.box2d.lunar_lander import LunarLander

_CONSTANTS = ("gravity", "enable_wind", "wind_power", "turbulence_power")
_PAD_HEIGHT = HEIGHT / 4
_MAIN_POWER, _SIDE_POWER, _FIRST_PUSH = 13.0, 0.6, 1000.0
#: What this lander was built from. People change them in Gymnasium's module to make the task harder.
_MODULE_CONSTANTS = {
    "MAIN_ENGINE_POWER": _MAIN_POWER,
    "SIDE_ENGINE_POWER": _SIDE_POWER,
    "INITIAL_RANDOM": _FIRST_PUSH,
    "LANDER_POLY": list(HULL_OUTLINE),
    "LEG_SPRING_TORQUE": MOTOR_TORQUE,
    **{"FPS": 50, "SCALE": 30, "VIEWPORT_W": 600, "VIEWPORT_H": 400},
    **{"LEG_AWAY": 20, "LEG_DOWN": 18, "LEG_W": 2, "LEG_H": 8},
    **{"SIDE_ENGINE_HEIGHT": 14, "SIDE_ENGINE_AWAY": 12, "MAIN_ENGINE_Y_LOCATION": 4},
}
#: The lander has landed when every body has been slower than this for half a second.
_STILL_SPEED, _STILL_SPIN, _STEPS_TO_SLEEP = 0.01, math.radians(2), 25
#: The numbers of a reset's draws: heights, the first push (2), and the gusts' clocks (2). A step takes 0 and 1.
_HEIGHT_DRAWS, _PUSH_DRAWS, _GUST_DRAWS = 2, 14, 16


@helper
def _centred(lanes: Any, draw: int) -> Any:
    return 2.0 * uniforms(lanes, draw) - 1.0


@helper
def _observation(state: Any) -> Any:
    x, y, angle, vx, vy, spin = rows(state, HULL, 6)
    sine, cosine = sin_cos(angle)
    return (
        (x + HULL_CENTRE * sine - WIDTH / 2) * (2 / WIDTH),
        (y - HULL_CENTRE * cosine - (_PAD_HEIGHT + HINGE_Y)) * (2 / HEIGHT),
        vx * (WIDTH / 2 * DT),
        vy * (HEIGHT / 2 * DT),
        angle,
        spin * (20 * DT),
        rows(state, FIRST_LEG + GROUNDED, 1)[0],
        rows(state, SECOND_LEG + GROUNDED, 1)[0],
    )


@inline
def _gust(clock: Any) -> Any:
    return tanh(sin_cos(0.02 * clock)[0] + sin_cos(0.01 * math.pi * clock)[0])


@helper
def _blow(lanes: Any) -> None:
    """Wind and turbulence, which pause while a leg is on the ground."""
    state = lanes.state
    _, enabled, wind, turbulence = rows(lanes.constants, 0, 4)
    if positive(enabled):
        grounded = maximum(rows(state, FIRST_LEG + GROUNDED, 1)[0], rows(state, SECOND_LEG + GROUNDED, 1)[0])
        blowing = enabled * (1.0 - grounded)
        vx, vy, spin = rows(state, HULL + 3, 3)
        first, second = rows(state, GUSTS, 2)
        vx += blowing * wind * _gust(first) * (DT / HULL_MASS)
        set_rows(state, HULL + 3, (vx, vy, spin + blowing * turbulence * _gust(second) * (DT / HULL_INERTIA)))
        set_rows(state, GUSTS, (first + blowing, second + blowing))


@inline
def _fire(lanes: Any, main: Any, lateral: Any) -> None:
    """The engines' impulses. Each acts at a scattered offset from the hinge, against that offset."""
    _, _, angle, vx, vy, spin = rows(lanes.state, HULL, 6)
    sine, cosine = sin_cos(angle)
    first, second = _centred(lanes, 0) * (1 / 30), _centred(lanes, 1) * (1 / 30)
    down, across = 4 / 30 + 2.0 * first, 3.0 * second + if_less(lateral, 0.0, -0.4, 0.4)
    power = -_MAIN_POWER * main
    main_x, main_y = power * (sine * down - cosine * second), -power * (cosine * down + sine * second)
    power = -_SIDE_POWER * abs(lateral)
    side_x, side_y = power * (sine * first - cosine * across), -power * (cosine * first + sine * across)
    torque = HULL_CENTRE * (sine * main_y + cosine * main_x)
    torque += (HULL_CENTRE - 17 / 30) * sine * side_y + (HULL_CENTRE - 14 / 30) * cosine * side_x
    vx, vy = vx + (main_x + side_x) * (1 / HULL_MASS), vy + (main_y + side_y) * (1 / HULL_MASS)
    set_rows(lanes.state, HULL + 3, (vx, vy, spin + torque * (1 / HULL_INERTIA)))


@helper
def _advance(lanes: Any, main: Any, lateral: Any) -> Any:
    """One step with the main engine at a power in [0, 1], and the side engines at one in [-1, 1]."""
    state, alive = lanes.state, rows(lanes.status, ALIVE, 1)[0]
    _blow(lanes)
    _fire(lanes, main, lateral)
    for body in BODIES:
        set_row(state, body + 4, row(state, body + 4) + DT * rows(lanes.constants, 0, 1)[0])
    starts = rows(state, FIRST_LEG, 3), rows(state, SECOND_LEG, 3)
    solve_velocities(state, alive)
    restless = solve_positions(state, alive)

    moving = fill(alive, 0.0)
    for body in BODIES:
        vx, vy, spin = rows(state, body + 3, 3)
        moving = maximum(moving, maximum(vx * vx + vy * vy - _STILL_SPEED**2, abs(spin) - _STILL_SPIN))
    gap_before, still, shaping_before = rows(state, HULL_GAP, 3)
    still = if_less(0.0, moving, 0.0, still + 1.0)
    asleep = if_less(still, _STEPS_TO_SLEEP, 0.0, 1.0 - restless)

    for i in range(2):
        collide(state, BODIES[1 + i], alive, starts[i])
    find_hull_gap(state)

    x, y, vx, vy, angle, _, left, right = _observation(state)
    shaping = 10.0 * (left + right) - 100.0 * (square_root(x * x + y * y) + square_root(vx * vx + vy * vy) + abs(angle))
    set_rows(state, STILL_STEPS, (still, shaping))
    hit = if_less(rows(state, HULL_GAP, 1)[0], IMPACT_GAP - IMPACT_TOLERANCE, 1.0, 0.0)
    crashed = if_less(gap_before, SKIN, 1.0, hit)
    failed = if_less(abs(x), 1.0, crashed, 1.0)
    reward = shaping - shaping_before - 0.3 * main - 0.03 * abs(lateral)
    return if_less(0.0, asleep, 100.0, if_less(0.0, failed, -100.0, reward)), maximum(asleep, failed)


@inline
def _raw_height(lanes: Any, i: int) -> Any:
    """The ground's height at vertex i before smoothing. The one before the first is the one after the last."""
    height = uniforms(lanes, _HEIGHT_DRAWS + i % (N_VERTICES + 1)) * (HEIGHT / 2)
    return fill(height, _PAD_HEIGHT) if abs(i - N_VERTICES // 2) <= 2 else height


@helper
def reset(lanes: Any) -> None:
    """The legs start off their hinge, and a first step without engines pulls them onto it."""
    state = lanes.state
    zero = fill(rows(state, 0, 1)[0], 0.0)
    for i in range(N_ROWS):
        set_row(state, i, zero)
    for i in range(N_VERTICES):
        height = zero
        for j in range(i - 1, i + 2):
            height += _raw_height(lanes, j)
        set_row(state, TERRAIN + i, 0.33 * height)
    for i in range(2):
        set_row(state, HULL + 3 + i, _centred(lanes, _PUSH_DRAWS + i) * (_FIRST_PUSH * DT / HULL_MASS))
        set_row(state, GUSTS + i, floor(9999.0 * _centred(lanes, _GUST_DRAWS + i)))
    set_rows(state, HULL, (zero + WIDTH / 2, zero + (HEIGHT + HULL_CENTRE)))
    set_rows(state, HULL_GAP, (zero + FAR,))
    for side in (-1, 1):
        leg = leg_at(side)
        set_rows(state, leg, (zero + (WIDTH / 2 - side * HINGE_X), zero + HEIGHT, zero + side * LEG_TILT))
        find_contacts(state, leg)
    _advance(lanes, zero, zero)


@inline
def step_discrete(lanes: Any) -> Any:
    way = rows(lanes.action, 0, 1)[0] - 2.0
    return _advance(lanes, if_less(abs(way), 0.5, 1.0, 0.0), if_less(way, -1.5, 0.0, way))


@inline
def step_continuous(lanes: Any) -> Any:
    main, lateral = rows(lanes.action, 0, 2)
    return _advance(lanes, if_less(0.0, main, 0.5 + 0.5 * main, 0.0), if_less(0.5, abs(lateral), lateral, 0.0))


@inline
def observe(lanes: Any) -> None:
    set_rows(lanes.observation, 0, _observation(lanes.state))


DISCRETE = Dynamics(N_ROWS, 8, 1, reset, step_discrete, observe)
CONTINUOUS = Dynamics(N_ROWS, 8, 2, reset, step_continuous, observe)


def describe(env: LunarLander) -> Description:
    module = sys.modules[type(env).__module__]
    if changed := [name for name, value in _MODULE_CONSTANTS.items() if getattr(module, name, None) != value]:
        raise NotCompilableError(f"Gymnasium's lunar_lander module has other values of: {', '.join(changed)}")
    if env.action_space != (spaces.Box(-1, 1, (2,)) if env.continuous else spaces.Discrete(4)):
        raise NotCompilableError(f"the lander's action space does not follow from continuous={env.continuous}")
    return Description(
        CONTINUOUS if env.continuous else DISCRETE,
        (env.gravity, float(bool(env.enable_wind)), env.wind_power, env.turbulence_power),
        attributes=(*_CONSTANTS, "continuous", "action_space"),
        approximation="the compiled LunarLander equals Box2D on the ground only in distribution",
    )

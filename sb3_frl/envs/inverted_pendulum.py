"""Gymnasium's InvertedPendulum-v5, with MuJoCo's integrator and soft limit. The state is the observation."""

import copy
import pickle
from typing import Any

from sb3_frl.envs.description import Description, Dynamics, observe_state, runge_kutta
from sb3_frl.errors import NotCompilableError
from sb3_frl.kernels.functions import clip, small_sin_cos
from sb3_frl.kernels.jit import inline
from sb3_frl.kernels.lanes import row, rows, set_row, set_rows, uniforms
from sb3_frl.kernels.simd import if_less, maximum

CART_MASS, POLE_MASS, POLE_INERTIA = 10.47197551, 5.01859164, 0.18874977
POLE_X, POLE_Z = 0.0005, 0.3
RAIL_INVERSE_WEIGHT = 0.08367434
_MASS = CART_MASS + POLE_MASS
_INERTIA = POLE_INERTIA + POLE_MASS * (POLE_X**2 + POLE_Z**2)
_DT = 0.02


@inline
def reset(lanes: Any) -> None:
    for i in range(4):
        set_row(lanes.state, i, (2.0 * uniforms(lanes, 3 - i) - 1.0) * 0.01)


@inline
def _rates(state: Any, force: Any, gravity: Any) -> Any:
    x, angle, v, spin = state
    sine, cosine = small_sin_cos(angle)
    arm, coupling = POLE_MASS * (POLE_X * cosine + POLE_Z * sine), POLE_MASS * (POLE_Z * cosine - POLE_X * sine)
    push, torque = force - v + arm * spin * spin, gravity * arm - spin
    per_determinant = 1.0 / (_MASS * _INERTIA - coupling * coupling)
    free = (_INERTIA * push - coupling * torque) * per_determinant

    # MuJoCo's soft limit at the rail's end: a damped spring whose impedance rises over the first millimetre.
    depth, inward = abs(x) - 1.0, if_less(x, 0.0, 1.0, -1.0)
    y = clip(depth * 1000.0, 0.0, 1.0)
    impedance = 0.9 + 0.05 * if_less(y, 0.5, 2.0 * y * y, 1.0 - 2.0 * (1.0 - y) * (1.0 - y))
    wanted = (-2 / (0.95 * 0.04)) * inward * v + impedance * depth * (1 / (0.95 * 0.04) ** 2)
    softness = _INERTIA * per_determinant * impedance + RAIL_INVERSE_WEIGHT * (1.0 - impedance)
    push += if_less(0.0, depth, inward * maximum(0.0, (wanted - inward * free) * impedance / softness), 0.0)

    linear = (_INERTIA * push - coupling * torque) * per_determinant
    return v, spin, linear, (_MASS * torque - coupling * push) * per_determinant


_integrate = runge_kutta(_rates)


@inline
def step(lanes: Any) -> Any:
    state = rows(lanes.state, 0, 4)
    for _ in range(2):
        state = _integrate(state, _DT, 100.0 * row(lanes.action, 0), row(lanes.constants, 0))
    set_rows(lanes.state, 0, state)
    upright = if_less(abs(state[1]), 0.2, 1.0, 0.0)
    return upright, 1.0 - upright


DYNAMICS = Dynamics(4, 4, 1, reset, step, observe_state)


def describe(env: Any) -> Description:
    model = copy.copy(env.model)
    model.opt.gravity[2] = -9.81
    if pickle.dumps(model) != pickle.dumps(type(env)().model):
        raise NotCompilableError("the env's MuJoCo model differs from Gymnasium's in more than its gravity")
    return Description(DYNAMICS, (-env.model.opt.gravity[2],), attributes=("model",))

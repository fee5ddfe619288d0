"""Gymnasium's CartPole and InvertedPendulum-v5, one episode a lane. A state is its observation, as four vectors."""

from typing import Any

from sb3_frl.kernels.functions import sin_cos
from sb3_frl.kernels.jit import inline
from sb3_frl.kernels.simd import fill, if_less, maximum, minimum

CARTPOLE, PENDULUM = 0, 1

#: The constants that may differ between lanes, with Gymnasium's values, in the order that `step` takes them.
CARTPOLE_PHYSICS = {"gravity": 9.8, "masscart": 1.0, "masspole": 0.1, "length": 0.5, "force_mag": 10.0, "tau": 0.02}
PENDULUM_PHYSICS = {"gravity": 9.81}

#: Half the width of the uniform law of each initial coordinate.
RESET_SPREAD = (0.05, 0.01)
PENDULUM_MAX_ACTION = 3.0

CART_MASS, POLE_MASS, POLE_INERTIA = 10.47197551, 5.01859164, 0.18874977
POLE_X, POLE_Z = 0.0005, 0.3
RAIL_INVERSE_WEIGHT = 0.08367434
_MASS = CART_MASS + POLE_MASS
_INERTIA = POLE_INERTIA + POLE_MASS * (POLE_X**2 + POLE_Z**2)
_DT = 0.02


@inline
def _cartpole(state: Any, action: Any, physics: Any) -> Any:
    x, v, angle, spin = state
    gravity, cart, pole, length, push, tau = physics
    sine, cosine = sin_cos(angle)
    per_mass = 1.0 / (cart + pole)
    drive = ((2.0 * action - 1.0) * push + pole * length * spin * spin * sine) * per_mass
    angular = (gravity * sine - cosine * drive) / (length * (4 / 3 - pole * per_mass * cosine * cosine))
    linear = drive - pole * length * per_mass * angular * cosine
    x, angle = x + tau * v, angle + tau * spin
    upright = if_less(2.4, abs(x), 0.0, if_less(0.20943951, abs(angle), 0.0, 1.0))
    return (x, v + tau * linear, angle, spin + tau * angular), fill(x, 1.0), upright


@inline
def _pendulum_rates(state: Any, force: Any, gravity: Any) -> Any:
    x, angle, v, spin = state
    sine, cosine = sin_cos(angle)
    arm, coupling = POLE_MASS * (POLE_X * cosine + POLE_Z * sine), POLE_MASS * (POLE_Z * cosine - POLE_X * sine)
    push, torque = force - v + arm * spin * spin, gravity * arm - spin
    per_determinant = 1.0 / (_MASS * _INERTIA - coupling * coupling)
    free = (_INERTIA * push - coupling * torque) * per_determinant

    # MuJoCo's soft limit at the rail's end: a damped spring whose impedance rises over the first millimetre.
    depth, inward = abs(x) - 1.0, if_less(x, 0.0, 1.0, -1.0)
    y = minimum(1.0, maximum(0.0, depth * 1000.0))
    impedance = 0.9 + 0.05 * if_less(y, 0.5, 2.0 * y * y, 1.0 - 2.0 * (1.0 - y) * (1.0 - y))
    wanted = (-2 / (0.95 * 0.04)) * inward * v + impedance * depth * (1 / (0.95 * 0.04) ** 2)
    softness = _INERTIA * per_determinant * impedance + RAIL_INVERSE_WEIGHT * (1.0 - impedance)
    push += if_less(0.0, depth, inward * maximum(0.0, (wanted - inward * free) * impedance / softness), 0.0)

    linear = (_INERTIA * push - coupling * torque) * per_determinant
    return v, spin, linear, (_MASS * torque - coupling * push) * per_determinant


@inline
def _moved(state: Any, rates: Any, dt: float) -> Any:
    return state[0] + dt * rates[0], state[1] + dt * rates[1], state[2] + dt * rates[2], state[3] + dt * rates[3]


@inline
def _pendulum(state: Any, action: Any, gravity: Any) -> Any:
    force = 100.0 * minimum(PENDULUM_MAX_ACTION, maximum(-PENDULUM_MAX_ACTION, action))
    for _ in range(2):
        start = probe = state
        for stage in range(4):  # Runge-Kutta
            rates = _pendulum_rates(probe, force, gravity)
            state = _moved(state, rates, _DT / 6 if stage == 0 or stage == 3 else _DT / 3)
            probe = _moved(start, rates, _DT if stage == 2 else _DT / 2)
    upright = if_less(abs(state[1]), 0.2, 1.0, 0.0)
    return state, upright, upright


@inline
def step(task: int, state: Any, action: Any, physics: Any) -> Any:
    """Return the next state, the reward, and 1 where the episode goes on or 0 where it has terminated."""
    if task == CARTPOLE:
        return _cartpole(state, action, physics)
    return _pendulum(state, action, physics[0])

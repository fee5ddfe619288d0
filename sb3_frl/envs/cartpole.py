"""Gymnasium's CartPole. The state is the observation."""

from typing import Any

from gymnasium.envs.classic_control import CartPoleEnv

from sb3_frl.envs.description import Description, Dynamics, observe_state
from sb3_frl.errors import NotCompilableError
from sb3_frl.kernels.functions import small_sin_cos
from sb3_frl.kernels.jit import inline
from sb3_frl.kernels.lanes import row, rows, set_row, set_rows, uniforms
from sb3_frl.kernels.simd import fill, if_less

_CONSTANTS = ("gravity", "masscart", "masspole", "length", "force_mag", "tau")


@inline
def reset(lanes: Any) -> None:
    for i in range(4):
        set_row(lanes.state, i, (2.0 * uniforms(lanes, 3 - i) - 1.0) * 0.05)


@inline
def step(lanes: Any) -> Any:
    x, v, angle, spin = rows(lanes.state, 0, 4)
    gravity, cart, pole, length, push, tau = rows(lanes.constants, 0, 6)
    sine, cosine = small_sin_cos(angle)
    per_mass = 1.0 / (cart + pole)
    drive = ((2.0 * row(lanes.action, 0) - 1.0) * push + pole * length * spin * spin * sine) * per_mass
    angular = (gravity * sine - cosine * drive) / (length * (4 / 3 - pole * per_mass * cosine * cosine))
    linear = drive - pole * length * per_mass * angular * cosine
    x, angle = x + tau * v, angle + tau * spin
    set_rows(lanes.state, 0, (x, v + tau * linear, angle, spin + tau * angular))
    return fill(x, 1.0), if_less(2.4, abs(x), 1.0, if_less(0.20943951, abs(angle), 1.0, 0.0))


DYNAMICS = Dynamics(4, 4, 1, reset, step, observe_state)


def describe(env: CartPoleEnv) -> Description:
    if (env.total_mass, env.polemass_length) != (env.masspole + env.masscart, env.masspole * env.length):
        raise NotCompilableError("CartPole's total_mass or polemass_length does not follow from its masses and length")
    constants = tuple(getattr(env, name) for name in _CONSTANTS)
    return Description(DYNAMICS, constants, attributes=(*_CONSTANTS, "total_mass", "polemass_length"))

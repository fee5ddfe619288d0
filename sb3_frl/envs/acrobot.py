"""Gymnasium's Acrobot, a double pendulum driven at its elbow. The state is the two angles, then their rates."""

from typing import Any

from gymnasium.envs.classic_control import AcrobotEnv

from sb3_frl.envs.description import Description, Dynamics, runge_kutta
from sb3_frl.errors import NotCompilableError
from sb3_frl.kernels.functions import clip, sin_cos, wrap_angle
from sb3_frl.kernels.jit import inline
from sb3_frl.kernels.lanes import row, rows, set_row, set_rows, uniforms
from sb3_frl.kernels.simd import if_less, positive

_LIMITS = ("dt", "MAX_VEL_1", "MAX_VEL_2", "torque_noise_max")
_LINKS = ("LINK_MASS_1", "LINK_MASS_2", "LINK_LENGTH_1", "LINK_COM_POS_1", "LINK_COM_POS_2", "LINK_MOI")


@inline
def reset(lanes: Any) -> None:
    for i in range(4):
        set_row(lanes.state, i, 0.2 * uniforms(lanes, i) - 0.1)


@inline
def _rates(state: Any, torque: Any, constants: Any) -> Any:
    """Solve M(angles) accelerations = forces, where M is [[whole, mixed], [mixed, lower]]."""
    shoulder, elbow, shoulder_spin, elbow_spin = state
    straight, lower, coupling, upper_weight, lower_weight = rows(constants, 4, 5)
    (sine_1, cosine_1), (sine_2, cosine_2) = sin_cos(shoulder), sin_cos(elbow)
    whole, mixed = straight + 2.0 * coupling * cosine_2, lower + coupling * cosine_2
    hanging = lower_weight * (sine_1 * cosine_2 + cosine_1 * sine_2)
    first = coupling * sine_2 * elbow_spin * (elbow_spin + 2.0 * shoulder_spin) - upper_weight * sine_1 - hanging
    second = torque - coupling * sine_2 * shoulder_spin * shoulder_spin - hanging
    per_determinant = 1.0 / (whole * lower - mixed * mixed)
    return (
        shoulder_spin,
        elbow_spin,
        (lower * first - mixed * second) * per_determinant,
        (whole * second - mixed * first) * per_determinant,
    )


_integrate = runge_kutta(_rates)


@inline
def step(lanes: Any) -> Any:
    dt, fastest_1, fastest_2, noise = rows(lanes.constants, 0, 4)
    torque = row(lanes.action, 0) - 1.0
    if positive(noise):
        torque += if_less(0.0, noise, noise * (2.0 * uniforms(lanes, 0) - 1.0), 0.0)
    shoulder, elbow, spin_1, spin_2 = _integrate(rows(lanes.state, 0, 4), dt, torque, lanes.constants)
    shoulder, elbow = wrap_angle(shoulder), wrap_angle(elbow)
    set_rows(
        lanes.state, 0, (shoulder, elbow, clip(spin_1, -fastest_1, fastest_1), clip(spin_2, -fastest_2, fastest_2))
    )
    raised = if_less(sin_cos(shoulder)[1] + sin_cos(shoulder + elbow)[1], -1.0, 1.0, 0.0)
    return raised - 1.0, raised


@inline
def observe(lanes: Any) -> None:
    shoulder, elbow, spin_1, spin_2 = rows(lanes.state, 0, 4)
    (sine_1, cosine_1), (sine_2, cosine_2) = sin_cos(shoulder), sin_cos(elbow)
    set_rows(lanes.observation, 0, (cosine_1, sine_1, cosine_2, sine_2, spin_1, spin_2))


DYNAMICS = Dynamics(4, 6, 1, reset, step, observe)


def describe(env: AcrobotEnv) -> Description:
    if env.book_or_nips == "nips" or list(env.AVAIL_TORQUE) != [-1, 0, 1]:
        raise NotCompilableError("the env differs from Gymnasium's AcrobotEnv in book_or_nips or AVAIL_TORQUE")
    mass_1, mass_2, length, centre_1, centre_2, inertia = (getattr(env, name) for name in _LINKS)
    lower = mass_2 * centre_2**2 + inertia
    straight = mass_1 * centre_1**2 + inertia + mass_2 * length**2 + lower
    weights = 9.8 * (mass_1 * centre_1 + mass_2 * length), 9.8 * mass_2 * centre_2
    constants = (*(getattr(env, name) for name in _LIMITS), straight, lower, mass_2 * length * centre_2, *weights)
    return Description(DYNAMICS, constants, attributes=(*_LIMITS, *_LINKS, "LINK_LENGTH_2"))

"""One time step of the hull and its legs, by sequential impulses: first the velocities, then the positions.

Box2D's 180 velocity sweeps do not converge while the legs carry the hull, and how far they get shapes every landing.
They are slow because an impulse passes from the ground to the hull through a leg of 1/68 of its mass. So here the
sweeps see legs that are k times as heavy, and 180 / k sweeps get as far. Momentum gives the legs the rest of each
impulse: where sweep n leaves a leg with velocity u[n], the next starts from u[n] + (1 - 1/k) (u[n] - u[n-1]). The
velocity that the impulses so far give the true leg is u[n] + (k - 1) (u[n] - u[n-1]).
"""

from typing import Any

from sb3_frl.envs.lunar_lander_world import (
    ANGULAR_SLOP,
    BLOCK,
    BODIES,
    CONTACT_ROWS,
    CONTACTS,
    DT,
    FAR,
    FIRST_LEG,
    FRICTION,
    HINGE_X,
    HINGE_Y,
    HULL,
    HULL_CENTRE,
    HULL_INERTIA,
    HULL_MASS,
    INNER_LIMIT,
    JOINT,
    LEG_INERTIA,
    LEG_MASS,
    LEG_ROWS,
    LEG_TILT,
    LEVERS,
    LIMIT,
    LINEAR_SLOP,
    MOTOR_SPEED,
    MOTOR_TORQUE,
    OUTER_LIMIT,
    PLANE,
    PUSH,
    SECOND_LEG,
    SKIN,
    SWEPT,
)
from sb3_frl.kernels.functions import clip, sin_cos
from sb3_frl.kernels.jit import helper, inline
from sb3_frl.kernels.lanes import rows, set_rows
from sb3_frl.kernels.simd import align_stack, fill, if_less, maximum, minimum, positive

#: k. At 1 the sweeps are Box2D's. At 6 free flight is ten times further from Box2D's than at 4.
_SPEED_UP = 4
_VELOCITY_SWEEPS, _POSITION_SWEEPS = 180 // _SPEED_UP, 60

# Inverse masses and inertias.
_HULL_M, _HULL_I, _LEG_M, _LEG_I = 1 / HULL_MASS, 1 / HULL_INERTIA, 1 / LEG_MASS, 1 / LEG_INERTIA
_HEAVY_M, _HEAVY_I = _LEG_M / _SPEED_UP, _LEG_I / _SPEED_UP
_MAX_SHIFT, _MAX_TURN, _BAUMGARTE = 0.2, 0.13962634, 0.2
#: The order in which Box2D solves the legs.
_SIDES = (1, -1)


@inline
def leg_at(side: int) -> int:
    return SECOND_LEG if side > 0 else FIRST_LEG


@inline
def _turned(x: Any, y: Any, angle: Any) -> Any:
    sine, cosine = sin_cos(angle)
    return cosine * x - sine * y, sine * x + cosine * y


@inline
def _hinge_inverse(ax: Any, ay: Any, bx: Any, by: Any, leg_m: float, leg_i: float) -> Any:
    """The hinge's effective mass, a symmetric 2 x 2 matrix, for the arms a on the hull and b on the leg."""
    xx = _HULL_I * ay * ay + leg_i * by * by + (_HULL_M + leg_m)
    xy = _HULL_I * ax * ay + leg_i * bx * by
    yy = _HULL_I * ax * ax + leg_i * bx * bx + (_HULL_M + leg_m)
    scale = 1.0 / (xx * yy - xy * xy)
    return yy * scale, xy * scale, xx * scale


@inline
def _past_limits(hull_angle: Any, leg_angle: Any, side: int) -> Any:
    """The joint's angle minus its lower limit, and minus its upper limit."""
    angle = leg_angle - hull_angle + side * ((INNER_LIMIT + OUTER_LIMIT) / 2 - LEG_TILT)
    return angle + (OUTER_LIMIT - INNER_LIMIT) / 2, angle - (OUTER_LIMIT - INNER_LIMIT) / 2


@inline
def prepare_contact(state: Any, at: int, gap: Any, rx: Any, ry: Any) -> Any:
    """Store the effective masses of a point at arm r from the leg's centre, and return its lever arms."""
    nx, ny = rows(state, at + PLANE, 2)
    lever, drag_lever = rx * ny - ry * nx, if_less(gap, FAR, 0.5 * gap, 0.0) - rx * nx - ry * ny
    mass = if_less(gap, FAR, 1.0 / (_HEAVY_M + _HEAVY_I * lever * lever), 0.0)
    set_rows(state, at + LEVERS, (lever, drag_lever, mass, 1.0 / (_HEAVY_M + _HEAVY_I * drag_lever * drag_lever)))
    return lever, drag_lever


@helper
def _prepare(state: Any, side: int, ax: Any, ay: Any) -> None:
    """Store what stays the same in all sweeps, and apply the last step's impulses as the first guess."""
    leg = leg_at(side)
    _, _, hull_angle, vx, vy, spin = rows(state, HULL, 6)
    _, _, angle, ux, uy, turn, jx, jy, stop, motor, was = rows(state, leg, 11)
    sine, cosine = sin_cos(angle)
    bx, by = cosine * (side * HINGE_X) - sine * HINGE_Y, sine * (side * HINGE_X) + cosine * HINGE_Y
    xx, xy, yy = _hinge_inverse(ax, ay, bx, by, _HEAVY_M, _HEAVY_I)
    kx, ky = -_HULL_I * ay - _HEAVY_I * by, _HULL_I * ax + _HEAVY_I * bx
    gx, gy = xx * kx + xy * ky, xy * kx + yy * ky
    stop_mass = 1.0 / (_HULL_I + _HEAVY_I - gx * kx - gy * ky)
    lower, upper = _past_limits(hull_angle, angle, side)
    limit = if_less(0.0, lower, if_less(upper, 0.0, 0.0, -1.0), 1.0)
    stop = if_less(0.0, limit * was, stop, 0.0)
    set_rows(state, leg + JOINT + 2, (stop, motor, limit))
    least, most = FAR * minimum(limit, 0.0), FAR * maximum(limit, 0.0)
    set_rows(state, leg + BLOCK, (bx, by, xx, xy, yy, gx, gy, stop_mass, least, most))

    spin -= _HULL_I * (ax * jy - ay * jx + motor + stop)
    set_rows(state, HULL + 3, (vx - _HULL_M * jx, vy - _HULL_M * jy, spin))
    torque = bx * jy - by * jx + motor + stop
    for at in range(leg + CONTACTS, leg + LEG_ROWS, CONTACT_ROWS):
        gap, _, px, py, nx, ny, _, push, drag = rows(state, at, LEVERS)
        lever, drag_lever = prepare_contact(state, at, gap, cosine * px - sine * py, sine * px + cosine * py)
        jx, jy = jx + push * nx + drag * ny, jy + push * ny - drag * nx
        torque += push * lever + drag * drag_lever
    set_rows(state, leg + 3, (ux + _HEAVY_M * jx, uy + _HEAVY_M * jy, turn + _HEAVY_I * torque))
    set_rows(state, leg + SWEPT, (ux, uy, turn))


@inline
def push_contact(state: Any, at: int, ux: Any, uy: Any, turn: Any) -> Any:
    """Friction within its cone, then the normal impulse."""
    nx, ny, _, push, drag, lever, drag_lever, mass, drag_mass = rows(state, at + PLANE, 9)
    dragged = clip(drag - drag_mass * (ux * ny - uy * nx + turn * drag_lever), -FRICTION * push, FRICTION * push)
    more = dragged - drag
    ux, uy, turn = ux + _HEAVY_M * ny * more, uy - _HEAVY_M * nx * more, turn + _HEAVY_I * drag_lever * more
    more = maximum(-push, -mass * (ux * nx + uy * ny + turn * lever))
    set_rows(state, at + PUSH, (push + more, dragged))
    return ux + _HEAVY_M * nx * more, uy + _HEAVY_M * ny * more, turn + _HEAVY_I * lever * more


@inline
def _sweep(state: Any, side: int, n_contacts: int, ax: Any, ay: Any, hull: Any, carry: float) -> Any:
    """Solve one leg's constraints once each, and return the hull's velocity."""
    leg = leg_at(side)
    vx, vy, spin = hull
    ux, uy, turn = rows(state, leg + 3, 3)
    jx, jy, stop, motor = rows(state, leg + JOINT, 4)
    bx, by, xx, xy, yy, gx, gy, stop_mass, least, most = rows(state, leg + BLOCK, 10)

    driven = motor - (turn - spin - side * MOTOR_SPEED) * (1 / (_HULL_I + _HEAVY_I))
    driven = clip(driven, -MOTOR_TORQUE * DT, MOTOR_TORQUE * DT)
    spin, turn = spin - _HULL_I * (driven - motor), turn + _HEAVY_I * (driven - motor)

    # The hinge and the limit together, with the limit's impulse found first from the Schur complement.
    ex, ey = vx - ux - spin * ay + turn * by, vy - uy + spin * ax - turn * bx
    stopped = clip(stop - stop_mass * (turn - spin + gx * ex + gy * ey), least, most)
    more = stopped - stop
    px, py = xx * ex + xy * ey - gx * more, xy * ex + yy * ey - gy * more
    set_rows(state, leg + JOINT, (jx + px, jy + py, stopped, driven))
    ux, uy, turn = ux + _HEAVY_M * px, uy + _HEAVY_M * py, turn + _HEAVY_I * (bx * py - by * px + more)
    hull = vx - _HULL_M * px, vy - _HULL_M * py, spin - _HULL_I * (ax * py - ay * px + more)

    for i in range(n_contacts):
        ux, uy, turn = push_contact(state, leg + CONTACTS + i * CONTACT_ROWS, ux, uy, turn)

    last_x, last_y, last_turn = rows(state, leg + SWEPT, 3)
    set_rows(state, leg + SWEPT, (ux, uy, turn))
    ux, uy, turn = ux + carry * (ux - last_x), uy + carry * (uy - last_y), turn + carry * (turn - last_turn)
    set_rows(state, leg + 3, (ux, uy, turn))
    return hull


@inline
def _contacts_in_use(state: Any, side: int, wanted: Any) -> int:
    count = 0
    for i in range(2):
        (gap,) = rows(state, leg_at(side) + CONTACTS + i * CONTACT_ROWS, 1)
        count += positive(if_less(gap, FAR, wanted, 0.0)) != 0
    return count


@helper
def solve_velocities(state: Any, alive: Any) -> None:
    """A contact point that no live lane has is skipped. In a lane that lacks it, it changes nothing."""
    align_stack()
    (angle,) = rows(state, HULL + 2, 1)
    ax, ay = _turned(0.0, -HULL_CENTRE, angle)
    for side in _SIDES:
        _prepare(state, side, ax, ay)
    counts = _contacts_in_use(state, _SIDES[0], alive), _contacts_in_use(state, _SIDES[1], alive)
    hull = rows(state, HULL + 3, 3)
    for left in range(_VELOCITY_SWEEPS, 0, -1):
        carry = 1 - 1 / _SPEED_UP if left > 1 else _SPEED_UP - 1
        for i in range(2):
            hull = _sweep(state, _SIDES[i], counts[i], ax, ay, hull, carry)
    set_rows(state, HULL + 3, hull)


@inline
def locate(state: Any, at: int, pose: Any) -> Any:
    """A contact point's gap with the leg at (x, y, angle), or FAR if there is no such point, and its arm (2)."""
    x, y, angle = pose
    found, _, px, py, nx, ny, plane = rows(state, at, PUSH)
    rx, ry = _turned(px, py, angle)
    return if_less(found, FAR, nx * (x + rx) + ny * (y + ry) - plane, FAR), rx, ry


@inline
def lifted(state: Any, at: int, pose: Any, rx: Any, ry: Any, distance: Any) -> Any:
    """The leg's pose after a push at a contact point that moves that point so far along its normal."""
    x, y, angle = pose
    nx, ny = rows(state, at + PLANE, 2)
    lever = rx * ny - ry * nx
    push = distance / (_LEG_M + _LEG_I * lever * lever)
    return x + _LEG_M * push * nx, y + _LEG_M * push * ny, angle + _LEG_I * push * lever


@inline
def _correct(state: Any, side: int, open_: Any) -> Any:
    """Move a leg out of the ground, inside its limits and onto its hinge, in the lanes where `open_` is 1.

    The result is positive where one of these was too far off.
    """
    leg = leg_at(side)
    hx, hy, hull_angle = rows(state, HULL, 3)
    pose, excess = rows(state, leg, 3), fill(hx, 0.0)
    for i in range(_contacts_in_use(state, side, open_)):
        at = leg + CONTACTS + i * CONTACT_ROWS
        gap, rx, ry = locate(state, at, pose)
        pose = lifted(state, at, pose, rx, ry, open_ * clip(_BAUMGARTE * (SKIN - LINEAR_SLOP - gap), 0.0, _MAX_SHIFT))
        excess = maximum(excess, SKIN - 3 * LINEAR_SLOP - gap)
    x, y, angle = pose

    (limit,) = rows(state, leg + LIMIT, 1)
    lower, upper = _past_limits(hull_angle, angle, side)
    over = if_less(0.0, limit, -lower, upper * abs(limit)) - ANGULAR_SLOP
    twist = open_ * limit * clip(over, 0.0, _MAX_TURN) * (1 / (_HULL_I + _LEG_I))
    hull_angle, angle = hull_angle - _HULL_I * twist, angle + _LEG_I * twist

    ax, ay = _turned(0.0, -HULL_CENTRE, hull_angle)
    bx, by = _turned(side * HINGE_X, HINGE_Y, angle)
    ex, ey = open_ * (hx - x + ax - bx), open_ * (hy - y + ay - by)
    xx, xy, yy = _hinge_inverse(ax, ay, bx, by, _LEG_M, _LEG_I)
    px, py = xx * ex + xy * ey, xy * ex + yy * ey
    set_rows(state, HULL, (hx - _HULL_M * px, hy - _HULL_M * py, hull_angle - _HULL_I * (ax * py - ay * px)))
    set_rows(state, leg, (x + _LEG_M * px, y + _LEG_M * py, angle + _LEG_I * (bx * py - by * px)))
    return maximum(maximum(excess, over), ex * ex + ey * ey - LINEAR_SLOP**2)


@helper
def solve_positions(state: Any, alive: Any) -> Any:
    """Move the bodies on, and correct them. Returns 1 where they are still off after the last sweep, and else 0."""
    for body in BODIES:
        x, y, angle, vx, vy, spin = rows(state, body, 6)
        set_rows(state, body, (x + DT * vx, y + DT * vy, angle + DT * spin))
    open_ = alive
    for _ in range(_POSITION_SWEEPS):
        excess = fill(alive, 0.0)
        for side in _SIDES:
            excess = maximum(excess, _correct(state, side, open_))
        open_ = if_less(0.0, excess, open_, 0.0)
        if not positive(open_):
            break
    return open_

"""Continuous collisions of a leg with the ground, which decide how hard landings go.

As in Box2D, a leg that has run into the ground goes back to the moment of impact, is stopped there as if it had no
hinge, and moves on for the rest of the step. The next step pulls it back onto its hinge.

A motion is the pose (x, y, angle) that it starts from, and its duration. It ends at the pose in the state.
"""

from typing import Any

from sb3_frl.envs.lunar_lander_contacts import find_contacts, report_contacts
from sb3_frl.envs.lunar_lander_solver import lifted, locate, prepare_contact, push_contact
from sb3_frl.envs.lunar_lander_world import (
    CONTACT_ROWS,
    CONTACTS,
    DT,
    FAR,
    IMPACT,
    IMPACT_GAP,
    IMPACT_TOLERANCE,
    LEG_ROWS,
    LINEAR_SLOP,
    N_ROWS,
    PLANE,
    SKIN,
)
from sb3_frl.kernels.jit import helper, inline
from sb3_frl.kernels.lanes import rows, set_rows
from sb3_frl.kernels.simd import fill, if_less, maximum, minimum, positive, square_root

_MAX_IMPACTS, _SWEEPS = 8, 6
#: The share of the overlap that is left after Box2D's two corrections, of three quarters each.
_OVERLAP_LEFT = 1 / 16
_NEVER = 2.0


@inline
def _share_before_impact(state: Any, leg: int, start: Any) -> Any:
    """How much of the motion passes before a contact point reaches IMPACT_GAP. A turning point's gap is a parabola."""
    turn = rows(state, leg + 2, 1)[0] - start[2]
    share = fill(turn, _NEVER)
    for at in range(leg + CONTACTS, leg + LEG_ROWS, CONTACT_ROWS):
        after, _, _, _, nx, ny = rows(state, at, 6)
        before, rx, ry = locate(state, at, start)
        bend = -0.5 * turn * turn * (nx * rx + ny * ry)
        room, closing = before - IMPACT_GAP, before - after + bend
        root = 2.0 * room / (closing + square_root(maximum(0.0, closing * closing - 4.0 * bend * room)))
        root = if_less(after, IMPACT_GAP - IMPACT_TOLERANCE, minimum(1.0, root), _NEVER)
        share = minimum(share, if_less(0.0, before, if_less(room, IMPACT_TOLERANCE, 0.0, root), _NEVER))
    return share


@inline
def _stopped(state: Any, leg: int, pose: Any) -> Any:
    """The leg's pose and velocity after an impact at `pose`. The contact points keep the step's own impulses."""
    zero = fill(pose[0], 0.0)
    for i in range(2):
        at, copy = leg + CONTACTS + i * CONTACT_ROWS, IMPACT + i * CONTACT_ROWS
        gap, rx, ry = locate(state, at, pose)
        pose = lifted(state, at, pose, rx, ry, (1 - _OVERLAP_LEFT) * maximum(0.0, SKIN - LINEAR_SLOP - gap))
        lifted_gap, rx, ry = locate(state, at, pose)
        set_rows(state, copy + PLANE, rows(state, at + PLANE, 3) + (zero, zero))  # noqa: RUF005
        prepare_contact(state, copy, if_less(gap, SKIN, lifted_gap, FAR), rx, ry)
    ux, uy, turn = rows(state, leg + 3, 3)
    for _ in range(_SWEEPS):
        for copy in range(IMPACT, N_ROWS, CONTACT_ROWS):
            ux, uy, turn = push_contact(state, copy, ux, uy, turn)
    return pose, (ux, uy, turn)


@helper
def collide(state: Any, leg: int, alive: Any, start: Any) -> None:
    """Resolve the impacts of a leg that has moved for a step from the pose `start`, and find its new contacts."""
    report_contacts(state, leg, SKIN, True)
    duration = fill(alive, DT)
    for count in range(_MAX_IMPACTS + 1):
        find_contacts(state, leg)
        report_contacts(state, leg, IMPACT_GAP - IMPACT_TOLERANCE, False)
        share = _share_before_impact(state, leg, start)
        hit = if_less(share, _NEVER, alive, 0.0)
        if count == _MAX_IMPACTS or not positive(hit):
            break
        end, (x, y, angle) = rows(state, leg, 6), start
        pose = x + share * (end[0] - x), y + share * (end[1] - y), angle + share * (end[2] - angle)
        pose, velocity = _stopped(state, leg, pose)
        duration = if_less(0.0, hit, duration * (1.0 - share), duration)
        start = if_less(0.0, hit, pose[0], x), if_less(0.0, hit, pose[1], y), if_less(0.0, hit, pose[2], angle)
        for i in range(3):
            set_rows(state, leg + i, (if_less(0.0, hit, pose[i] + duration * velocity[i], end[i]),))
            set_rows(state, leg + 3 + i, (if_less(0.0, hit, velocity[i], end[3 + i]),))

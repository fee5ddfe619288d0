"""Where the lander touches the ground, by separating axes and clipping.

No body is as wide as an edge, so it can touch only the two edges that meet at the nearest vertex. One has an even
number and the other an odd one.
"""

from typing import Any

import numpy as np

from sb3_frl.envs.lunar_lander_world import (
    CONTACT_ROWS,
    CONTACTS,
    EDGE_WIDTH,
    FAR,
    GAPS,
    GROUNDED,
    HULL,
    HULL_CENTRE,
    HULL_GAP,
    HULL_OUTLINE,
    LEG_X,
    LEG_Y,
    LEVERS,
    N_VERTICES,
    PUSH,
    SKIN,
    TERRAIN,
)
from sb3_frl.kernels.functions import sin_cos
from sb3_frl.kernels.jit import helper, inline
from sb3_frl.kernels.lanes import rows, set_rows
from sb3_frl.kernels.simd import fill, floor, if_less, maximum, minimum, square_root


def _hull_faces() -> np.ndarray:
    """For each face, about the centre of mass: its first corner, its outward normal, and their product."""
    corners = np.array(HULL_OUTLINE) / 30 - (0.0, HULL_CENTRE)
    normals = (np.roll(corners, -1, axis=0) - corners)[:, ::-1] * (1, -1)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    return np.column_stack([corners, normals, (corners * normals).sum(axis=1)]).astype(np.float32)


_HULL_FACES = _hull_faces()


@inline
def _sign(x: Any) -> Any:
    return if_less(x, 0.0, -1.0, 1.0)


@helper
def _nearby_edges(state: Any, body: int) -> Any:
    """The even and the odd edge in the body's frame, then the sine and cosine of the body's angle.

    An edge is its number, its two ends (x, y), the nearest vertex first, and its upward normal.
    """
    x, y, angle = rows(state, body, 3)
    vertex = floor(x * (1 / EDGE_WIDTH) + 0.5)
    # Beyond its ends the ground drops away.
    left = middle = right = fill(x, -FAR)
    for i in range(N_VERTICES):
        (height,) = rows(state, TERRAIN + i, 1)
        left = if_less(abs(vertex - (i + 1)), 0.5, height, left)
        middle = if_less(abs(vertex - i), 0.5, height, middle)
        right = if_less(abs(vertex - (i - 1)), 0.5, height, right)
    sine, cosine = sin_cos(angle)
    dx, dy = vertex * EDGE_WIDTH - x, middle - y
    start = cosine * dx + sine * dy, cosine * dy - sine * dx
    way = 1.0 - 2.0 * (vertex - 2.0 * floor(0.5 * vertex))
    even = _edge(vertex, start, way, if_less(0.0, way, right, left) - middle, sine, cosine)
    odd = _edge(vertex, start, -way, if_less(0.0, way, left, right) - middle, sine, cosine)
    return (even, odd), sine, cosine


@inline
def _edge(vertex: Any, start: Any, way: Any, rise: Any, sine: Any, cosine: Any) -> Any:
    ax, ay = start
    run = way * EDGE_WIDTH
    dx, dy = cosine * run + sine * rise, cosine * rise - sine * run
    scale = way / square_root(EDGE_WIDTH**2 + rise * rise)
    return vertex + 0.5 * (way - 1.0), ax, ay, ax + dx, ay + dy, -dy * scale, dx * scale


@helper
def find_hull_gap(state: Any) -> None:
    """Store the hull's distance from the ground, along the axis that separates them best."""
    edges = _nearby_edges(state, np.intp(HULL))[0]
    gap = fill(edges[0][0], FAR)
    for _, ax, ay, bx, by, nx, ny in edges:
        lowest, beyond = fill(gap, FAR), fill(gap, -FAR)
        for i in range(len(_HULL_FACES)):
            x, y, mx, my, offset = _HULL_FACES[i]
            lowest = minimum(lowest, nx * x + ny * y)
            beyond = maximum(beyond, minimum(ax * mx + ay * my, bx * mx + by * my) - offset)
        gap = minimum(gap, maximum(beyond, lowest - nx * ax - ny * ay))
    set_rows(state, HULL_GAP, (gap,))


@helper
def _touch(edge: Any) -> Any:
    """The two points where a leg may touch an edge, the deeper one first, in the leg's frame.

    A point is its gap (FAR if they do not touch there), its features' number, its place (2) and the normal (2).
    """
    number, ax, ay, bx, by, nx, ny = edge
    edge_gap = -LEG_X * abs(nx) - LEG_Y * abs(ny) - nx * ax - ny * ay
    # No face separates a leg whose centre has gone through the edge.
    buried = if_less(0.0, minimum(nx * ax + ny * ay, ax * (ax - bx) + ay * (ay - by)), FAR, 0.0)
    gap_x = maximum(minimum(ax, bx), -maximum(ax, bx)) - LEG_X - buried
    gap_y = maximum(minimum(ay, by), -maximum(ay, by)) - LEG_Y - buried
    # The normal is the edge's, unless a face of the leg separates them clearly better.
    face_gap = maximum(gap_x, gap_y)
    by_face = face_gap - (0.98 * edge_gap + 0.001)
    upright = if_less(0.0, by_face, gap_y - gap_x, abs(ny) - abs(nx))
    fx = if_less(0.0, upright, 0.0, _sign(if_less(0.0, by_face, ax + bx, -nx)))
    fy = if_less(0.0, upright, _sign(if_less(0.0, by_face, ay + by, -ny)), 0.0)
    nx, ny = if_less(0.0, by_face, -fx, nx), if_less(0.0, by_face, -fy, ny)

    # The face (fx, fy) and the edge, as heights over the tangent, are compared at the ends of their common stretch.
    px, py, dx, dy = (fx + fy) * LEG_X, (fy - fx) * LEG_Y, -2 * LEG_X * fy, 2 * LEG_Y * fx
    face_start, face_length = px * ny - py * nx, dx * ny - dy * nx
    edge_start, edge_end = ax * ny - ay * nx, bx * ny - by * nx
    low = maximum(minimum(face_start, face_start + face_length), minimum(edge_start, edge_end))
    high = minimum(maximum(face_start, face_start + face_length), maximum(edge_start, edge_end))
    face_slope = (dx * nx + dy * ny) / face_length
    edge_slope = ((bx - ax) * nx + (by - ay) * ny) / (edge_end - edge_start)
    face_base, edge_base = px * nx + py * ny - face_start * face_slope, ax * nx + ay * ny - edge_start * edge_slope
    gap_slope = face_slope - edge_slope
    gap_base = if_less(low, high, if_less(maximum(edge_gap, face_gap), SKIN, face_base - edge_base, FAR), FAR)
    way = _sign(gap_slope)
    # With a corner at (+-1, +-1), its number is 2 x + y. The face's middle has the mean of its corners' numbers.
    features = 16.0 * number + 4.0 * _sign(by_face) + 2.0 * fx + fy
    corner = way * _sign(face_length) * (2.0 * fy - fx)
    first = _point(if_less(0.0, way, low, high), features + corner, gap_base, gap_slope, face_base, face_slope, nx, ny)
    second = _point(if_less(0.0, way, high, low), features - corner, gap_base, gap_slope, face_base, face_slope, nx, ny)
    return first, second


@inline
def _point(along: Any, features: Any, gap_base: Any, gap_slope: Any, base: Any, slope: Any, nx: Any, ny: Any) -> Any:
    gap, up = gap_base + gap_slope * along, base + slope * along
    gap = if_less(gap_base, FAR, if_less(gap, SKIN, gap, FAR), FAR)
    return gap, features, along * ny + up * nx, up * ny - along * nx, nx, ny


@inline
def _deeper(a: Any, b: Any, x: Any, y: Any) -> Any:
    """Point x where point a is deeper than point b, and y elsewhere."""
    return (
        if_less(a[0], b[0], x[0], y[0]),
        if_less(a[0], b[0], x[1], y[1]),
        if_less(a[0], b[0], x[2], y[2]),
        if_less(a[0], b[0], x[3], y[3]),
        if_less(a[0], b[0], x[4], y[4]),
        if_less(a[0], b[0], x[5], y[5]),
    )


@helper
def find_contacts(state: Any, leg: int) -> None:
    """Store a leg's gaps and its two contact points: the deepest on each edge, or both on the one that it touches."""
    edges, sine, cosine = _nearby_edges(state, leg)
    even, even_next = _touch(edges[0])
    odd, odd_next = _touch(edges[1])
    set_rows(state, leg + GAPS, (even[0], odd[0]))
    other, following = _deeper(even, odd, odd, even), _deeper(even, odd, even_next, odd_next)
    points = _deeper(even, odd, even, odd), _deeper(other, (fill(sine, FAR),), other, following)

    x, y = rows(state, leg, 2)
    before = rows(state, leg + CONTACTS, LEVERS), rows(state, leg + CONTACTS + CONTACT_ROWS, LEVERS)
    for i in range(2):
        gap, features, px, py, mx, my = points[i]
        nx, ny = cosine * mx - sine * my, sine * mx + cosine * my
        plane = nx * x + ny * y + mx * px + my * py - gap
        push = drag = fill(gap, 0.0)
        for old in before:  # a point that lasts keeps its impulses
            change = abs(features - old[1]) + gap
            push, drag = if_less(change, 0.5, old[PUSH], push), if_less(change, 0.5, old[PUSH + 1], drag)
        px, py = if_less(gap, FAR, px, 0.0), if_less(gap, FAR, py, 0.0)
        set_rows(state, leg + CONTACTS + i * CONTACT_ROWS, (gap, features, px, py, nx, ny, plane, push, drag))


@helper
def report_contacts(state: Any, leg: int, reach: float, may_end: bool) -> None:
    """Gymnasium's flag for a leg is set when a contact begins and cleared when one ends, even if another lasts."""
    grounded, was_even, was_odd, even_gap, odd_gap = rows(state, leg + GROUNDED, 5)
    even, odd = if_less(even_gap, reach, 1.0, 0.0), if_less(odd_gap, reach, 1.0, 0.0)
    if not may_end:
        even, odd = maximum(even, was_even), maximum(odd, was_odd)
    grounded = if_less(0.0, maximum(even - was_even, odd - was_odd), 1.0, grounded)
    grounded = if_less(minimum(even - was_even, odd - was_odd), 0.0, 0.0, grounded)
    set_rows(state, leg + GROUNDED, (grounded, even, odd))

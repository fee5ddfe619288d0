"""Geometric medians, in float64 vectors of `WIDTH` lanes.

A block is n rows of m vectors. Either each lane is a problem of its own with m coordinates, as when many small votes
are taken; or the block is ``joined``: one problem whose coordinates fill all lanes, as when updates are aggregated.
"""

from typing import Any

import numpy as np

from sb3_frl.kernels.jit import helper, inline, kernel
from sb3_frl.kernels.simd import NARROW, fill, if_less, load, maximum, minimum, square_root, store, total

WIDTH = NARROW
#: Most geometric medians converge within this many steps, and momentum would only slow them.
_PLAIN_STEPS = 5
_MAX_STEPS = 10_000


@inline
def _over_coordinates(sums: Any, joined: bool) -> Any:
    return fill(sums, total(sums)) if joined else sums


@inline
def _nearest(rows: Any, point: Any, joined: bool, distances: Any, anchor: Any) -> None:
    """Fill `distances` with each row's, and `anchor` with the nearest row."""
    size, zero = len(point), fill(load(point, 0), 0.0)
    least = zero + np.inf
    for i in range(len(rows)):
        row, sums = rows[i], zero
        for j in range(0, size, WIDTH):
            offset = load(row, j) - load(point, j)
            sums += offset * offset
        distance = square_root(_over_coordinates(sums, joined))
        store(distances, i * WIDTH, distance)
        if not joined or total(distance) < total(least):
            for j in range(0, size, WIDTH):
                store(anchor, j, if_less(distance, least, load(row, j), load(anchor, j)))
        least = minimum(distance, least)


@inline
def _pull(rows: Any, anchor: Any, joined: bool, distances: Any, pull: Any) -> Any:
    """Fill `pull` with the sum of (row - anchor) / distance. Count the anchor's copies, and sum the others' weights."""
    size, zero = len(anchor), fill(load(anchor, 0), 0.0)
    copies = weight = zero
    for j in range(0, size, WIDTH):
        store(pull, j, zero)
    for i in range(len(rows)):
        row, distance, apart = rows[i], load(distances, i * WIDTH), zero
        share = if_less(0.0, distance, 1.0 / distance, 0.0)
        for j in range(0, size, WIDTH):
            offset = load(row, j) - load(anchor, j)
            store(pull, j, load(pull, j) + share * offset)
            apart += abs(offset)
        differs = if_less(0.0, minimum(distance, _over_coordinates(apart, joined)), 1.0, 0.0)
        copies, weight = copies + (1.0 - differs), weight + differs * share
    return copies, weight


@helper
def _solve(rows: Any, result: Any, joined: bool, tolerance: float, buffers: Any, distances: Any) -> None:
    """Improve `result` until the mean of the unit vectors from it to the rows is shorter than `tolerance`.

    This is Weiszfeld's iteration, except that the distance to the nearest row is kept exact and not replaced by
    its quadratic bound. So it lands on a row when that is the answer, and does not crawl when a row is close.
    Nesterov's momentum, restarted whenever it overshoots, crosses the flat valleys of nearly collinear rows.
    A lane that has converged keeps its result, so that it does not depend on its neighbours.
    """
    point, anchor, pull = buffers[0], buffers[1], buffers[2]
    size, zero = len(result), fill(load(result, 0), 0.0)
    streak, going = zero, zero + 1.0
    for j in range(0, size, WIDTH):
        store(point, j, load(result, j))
    for _ in range(_MAX_STEPS):
        _nearest(rows, point, joined, distances, anchor)
        copies, weight = _pull(rows, anchor, joined, distances, pull)
        strength = length = overshoot = zero
        for j in range(0, size, WIDTH):
            strength += load(pull, j) * load(pull, j)
        strength = square_root(_over_coordinates(strength, joined))
        scale = if_less(copies, strength, (strength - copies) / (strength * weight), 0.0)
        for j in range(0, size, WIDTH):
            moved = load(anchor, j) + scale * load(pull, j)
            step, travelled = (moved - load(point, j)) * weight, moved - load(result, j)
            length, overshoot = length + step * step, overshoot - step * travelled
            store(pull, j, travelled)
            store(result, j, if_less(0.0, going, moved, load(result, j)))
        going = if_less((tolerance * len(rows)) ** 2, _over_coordinates(length, joined), going, 0.0)
        if total(going) == 0:
            return
        streak = if_less(0.0, _over_coordinates(overshoot, joined), 0.0, streak + 1.0)
        momentum = going * maximum(streak - _PLAIN_STEPS, 0.0) / (streak + 3.0)
        for j in range(0, size, WIDTH):
            store(point, j, load(result, j) + momentum * load(pull, j))


@kernel
def geometric_medians(blocks: Any, points: Any, joined: bool, tolerance: float, buffers: Any, distances: Any) -> None:
    """`blocks` is (blocks, n, m * WIDTH); `points` (blocks, m * WIDTH) holds the starts, and then the results."""
    for index in range(len(blocks)):
        _solve(blocks[index], points[index], joined, tolerance, buffers, distances)

"""The search that all searching attacks share: the strength at which a family of rows does the most harm."""

from collections.abc import Callable, Sequence

import numpy as np

from sb3_frl import geometry
from sb3_frl.attacks.base import View

#: Rows as a function of one positive strength.
Family = Callable[[float], np.ndarray]
#: How bad an aggregate is for the server.
Harm = Callable[[np.ndarray], float]

_GRID = (1 / 16, 1 / 4, 1.0, 4.0, 16.0, 256.0)


def distance(view: View) -> Harm:
    """How far the aggregate moves (Fang et al., 2025, Eq. 4)."""
    return lambda after: geometry.norm(after - view.before)


def deviation(view: View) -> Harm:
    """How far its direction moves (Eq. 5). A zero aggregate has no direction and counts as a right angle."""
    direction = geometry.unit(view.before)

    def harm(after: np.ndarray) -> float:
        length = geometry.norm(after)
        return 1 - geometry.dot(direction, after) / length if length > 0 else 1.0

    return harm


def opposition(view: View) -> Harm:
    """How far the aggregate points against the honest mean."""
    return lambda after: -geometry.dot(after, view.honest_mean)


def _improves(new: float, old: float) -> bool:
    """Whether `new` is larger by more than rounding, which would otherwise steer a search across a plateau."""
    return new - old > 1e-9 * abs(old) + 1e-300


def bracket(
    view: View, family: Family, harm: Harm, centre: float, grid: Sequence[float] = _GRID, refinements: int = 3
) -> float:
    """Try the grid's multiples of `centre`, then ever closer around the best. Return the best strength seen.

    Harm usually rises until a filter rejects the row and then drops, so the larger neighbour is tried first.
    """
    best, most = centre * grid[0], harm(view.oracle(family(centre * grid[0])))

    def attempt(strength: float) -> bool:
        nonlocal best, most
        value = harm(view.oracle(family(strength)))
        if better := _improves(value, most):
            best, most = strength, value
        return better

    for multiple in grid[1:]:
        attempt(centre * multiple)
    for level in range(refinements):
        factor = 2 ** (0.5**level)
        if not attempt(best * factor):
            attempt(best / factor)
    return best


def walk(
    view: View, family: Family, harm: Harm, step: float, moves: int, start: float | None = None, keep_best: bool = False
) -> float:
    """The paper's search: step up if the last move did more harm and down if not, a third as far each time.

    It starts at `start`, or else at `step`, and first moves up. Return where it ends, or with `keep_best` the most
    harmful strength that it tried.
    """
    strength = best = step if start is None else start
    last = most = -1.0
    for _ in range(moves):
        value = harm(view.oracle(family(strength)))
        if _improves(value, most):
            best, most = strength, value
        strength += step if _improves(value, last) else -step
        step, last = step / 3, value
    return best if keep_best else strength

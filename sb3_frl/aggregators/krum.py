"""Rules that score a row by its distance to its nearest neighbours.

Scores often tie (two rows can be each other's nearest), so ties go to the shorter row and never to a position.
"""

import numpy as np

from sb3_frl import geometry
from sb3_frl.aggregators.base import Context, Outcome, Rule
from sb3_frl.registry import options


def _ranking(ordered: np.ndarray, norms: np.ndarray, c: int) -> np.ndarray:
    """Rows from best to worst, given each row's squared distances in rising order."""
    neighbours = max(len(ordered) - c - 2, 1)
    return np.lexsort((norms, ordered[:, 1 : neighbours + 1].sum(axis=1)))


def _mean_of_best(rows: np.ndarray, c: int, count: int) -> Outcome:
    kept = np.zeros(len(rows), bool)
    kept[_ranking(np.sort(geometry.squared_distances(rows), axis=1), geometry.norms(rows), c)[:count]] = True
    return Outcome(geometry.mean(rows, kept), kept)


@options
class Krum(Rule):
    """The row closest to its n - c - 2 nearest others (Blanchard et al., 2017)."""

    def tolerates(self, n: int) -> int:
        return max((n - 3) // 2, 0)

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        return _mean_of_best(rows, context.max_byzantine, 1)


@options
class MultiKrum(Krum):
    """The mean of the n - c rows with the best Krum scores (Blanchard et al., 2017)."""

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        return _mean_of_best(rows, context.max_byzantine, len(rows) - context.max_byzantine)


@options
class Bulyan(Rule):
    """Repeated Krum picks n - 2c rows; average the n - 4c values nearest each median (El Mhamdi et al., 2018)."""

    def tolerates(self, n: int) -> int:
        return max((n - 3) // 4, 0)

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        n, c = len(rows), context.max_byzantine
        squared, norms = geometry.squared_distances(rows), geometry.norms(rows)
        order = np.argsort(squared, axis=1)
        ordered = np.take_along_axis(squared, order, axis=1)
        kept = np.zeros(n, bool)
        for remaining in range(n, 2 * c, -1):
            # `ordered` stays sorted as the chosen row and its column leave it, so no pass sorts again.
            left = np.flatnonzero(~kept)
            best = _ranking(ordered, norms[left], c)[0]
            kept[left[best]] = True
            stays = order != left[best]
            stays[best] = False
            order, ordered = (matrix[stays].reshape(remaining - 1, remaining - 1) for matrix in (order, ordered))
        return Outcome(geometry.mean_around_median(rows[kept], n - 4 * c), kept)

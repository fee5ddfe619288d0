"""Minimum-diameter averaging, by search rather than by listing subsets."""

import bisect

import numpy as np

from sb3_frl import geometry
from sb3_frl.aggregators.base import Context, Outcome, Rule
from sb3_frl.registry import options

_MAX_BRANCHES = 1_000_000


class _CoverSearch:
    """Finds at most `budget` vertices that touch every edge of a graph. Sets of vertices are bits of an int."""

    def __init__(self) -> None:
        self.branches = 0

    def survivors(self, edges: list[int], alive: int, budget: int) -> int | None:
        """The vertices of `alive` that remain with no edge between them, or None if the budget is too small."""
        while True:
            self.branches += 1
            if self.branches > _MAX_BRANCHES:
                raise ValueError(f"mda's exact search is too long for {len(edges)} rows: use multi_krum or nnm")
            degrees = [(edge & alive).bit_count() if alive >> i & 1 else 0 for i, edge in enumerate(edges)]
            most = max(degrees)
            if most == 0:
                return alive
            if sum(degrees) > 2 * most * budget:
                return None
            vertex = degrees.index(most)
            if 1 < most <= budget:  # the vertex may stay if all its neighbours go
                found = self.survivors(edges, alive & ~edges[vertex], budget - most)
                if found is not None:
                    return found
            alive, budget = alive & ~(1 << vertex), budget - 1


@options
class Mda(Rule):
    """The mean of the n - c rows with the least diameter (El Mhamdi et al., 2018)."""

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        n, c = len(rows), context.max_byzantine
        order = np.argsort(geometry.norms(rows))  # subsets tie, and the choice must not follow the rows' positions
        squared = geometry.squared_distances(rows)[np.ix_(order, order)]
        search = _CoverSearch()

        def within(diameter: float) -> int | None:
            """Rows that are at most `diameter` apart, after dropping at most c."""
            too_far = np.packbits(squared > diameter, axis=1, bitorder="little")
            return search.survivors([int.from_bytes(row, "little") for row in too_far], (1 << n) - 1, c)

        diameters = np.unique(squared)
        alive = within(diameters[bisect.bisect_left(diameters, True, key=lambda d: within(d) is not None)])
        assert alive is not None
        kept = np.zeros(n, bool)
        kept[order[[i for i in range(n) if alive >> i & 1][: n - c]]] = True
        return Outcome(geometry.mean(rows, kept), kept)

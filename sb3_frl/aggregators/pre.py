"""Pre-aggregators: steps before a rule that bring honest rows closer together or bound the bad ones."""

from typing import Any

import numpy as np
from pydantic import PositiveInt

from sb3_frl import geometry, rng
from sb3_frl.aggregators.base import Context, PreAggregator
from sb3_frl.aggregators.centres import clipping_factors
from sb3_frl.kernels.jit import kernel
from sb3_frl.registry import options


@kernel
def _neighbour_weights(squared: Any, ordered: Any, count: int) -> None:
    """Turn distances into weights, in place. Rows that tie for the last places share them, whatever their order."""
    for i in range(len(squared)):
        furthest, nearer, tied = ordered[i, count - 1], 0, 0
        for j in range(len(squared)):
            nearer += squared[i, j] < furthest
            tied += squared[i, j] == furthest
        for j in range(len(squared)):
            share = (count - nearer) / tied if squared[i, j] == furthest else 1.0 * (squared[i, j] < furthest)
            squared[i, j] = share / count


@options
class Nnm(PreAggregator):
    """Each row becomes the mean of its n - c nearest, itself included (Allouah et al., 2023)."""

    def __call__(self, rows: np.ndarray, context: Context) -> np.ndarray:
        count = len(rows) - context.max_byzantine
        squared = geometry.squared_distances(rows)
        _neighbour_weights(squared, np.sort(squared, axis=1), count)
        return geometry.mix(squared, rows)


@options
class Arc(PreAggregator):
    """Clip the floor(2 (c / n) (n - c)) longest rows to the next longest (Allouah et al., 2025)."""

    keeps_identity = True

    def _factors(self, context: Context) -> np.ndarray:
        n, c, norms = len(context.norms), context.max_byzantine, context.norms
        return clipping_factors(norms, np.sort(norms)[n - 1 - 2 * c * (n - c) // n])

    def __call__(self, rows: np.ndarray, context: Context) -> np.ndarray:
        return geometry.scaled(rows, self._factors(context))

    def shares(self, rows: np.ndarray, shares_out: np.ndarray, context: Context) -> np.ndarray:
        return shares_out * self._factors(context)


@options
class Bucketing(PreAggregator):
    """Shuffle the rows and average them in buckets (Karimireddy et al., 2022)."""

    bucket_size: PositiveInt = 2

    def rows_out(self, n: int) -> int:
        return -(-n // self.bucket_size)

    def _order(self, context: Context) -> np.ndarray:
        """Shuffled from the order of their norms, so that the key decides the buckets and positions do not."""
        return rng.generator(context.key, "buckets").permutation(np.argsort(context.norms))

    def __call__(self, rows: np.ndarray, context: Context) -> np.ndarray:
        return geometry.bucket_means(rows, self._order(context), self.bucket_size)

    def shares(self, rows: np.ndarray, shares_out: np.ndarray, context: Context) -> np.ndarray:
        buckets = np.argsort(self._order(context)) // self.bucket_size
        return (shares_out / np.bincount(buckets))[buckets]

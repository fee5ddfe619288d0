"""FLAME: cluster by direction, clip, average, add noise."""

import functools
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat

from sb3_frl import geometry, rng
from sb3_frl.aggregators.base import Context, Outcome, Rule
from sb3_frl.aggregators.centres import clipping_factors
from sb3_frl.kernels.jit import kernel
from sb3_frl.registry import options


@kernel
def _majority_cluster(distances: Any, reach: Any, order: Any, heights: Any, kept: Any) -> None:
    """Mark the first single-linkage cluster to hold more than half of the rows.

    That is the answer of HDBSCAN with ``min_cluster_size=n // 2 + 1``, ``min_samples=1`` and
    ``allow_single_cluster=True``, since no second cluster can be that large. In the order in which Prim's
    algorithm adds the rows, every single-linkage cluster is a run of neighbours.
    """
    n, size, row = len(distances), len(distances) // 2 + 1, 0
    for i in range(n):
        reach[i], kept[i] = np.inf, False
    for position in range(n):
        order[position], heights[position], kept[row] = row, reach[row], True
        nearest = -1
        for i in range(n):
            if not kept[i]:
                reach[i] = min(reach[i], distances[row, i])
                if nearest < 0 or reach[i] < reach[nearest]:
                    nearest = i
        row = nearest
    level, start = np.inf, 0
    for first in range(n - size + 1):
        highest = 0.0
        for position in range(first + 1, first + size):
            highest = max(highest, heights[position])
        if highest < level:
            level, start = highest, first
    stop = start + size
    while stop < n and heights[stop] <= level:
        stop += 1
    for position in range(n):
        kept[order[position]] = start <= position < stop


@functools.lru_cache(maxsize=2)
def _noise(key: int, size: int) -> np.ndarray:
    """An attack's probes in one round share a key, and drawing would be most of their cost."""
    return rng.generator(key, "flame").standard_normal(size)


@options
class Flame(Rule):
    """Keep the majority cluster by cosine, clip to the median norm S, average, add noise (Nguyen et al., 2022).

    :param noise: The noise's deviation, as a share of S.
    """

    noise: NonNegativeFloat = 0.001

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        n, norms = len(rows), geometry.norms(rows)
        zero = norms == 0
        distances = geometry.squared_distances(rows / (norms + zero)[:, None])  # 2 (1 - cosine)
        if zero.any():
            distances[zero[:, None] != zero] = 2.0
        kept = np.empty(n, bool)
        _majority_cluster(distances, np.empty(n), np.empty(n, np.int64), np.empty(n), kept)
        radius = geometry.middle(norms)
        update = geometry.weighted_sum(kept * clipping_factors(norms, radius) / np.count_nonzero(kept), rows)
        return Outcome(update + self.noise * radius * _noise(context.key, len(update)), kept)

"""The mean and variance of each feature of the observations, first for each episode and then for each agent.

A lane keeps three rows for a feature: its first value, and Welford's mean and sum of squares of the differences to
that. So float32 is enough under any offset, and a constant feature has exactly no variance.
"""

from typing import Any

import numpy as np

from sb3_frl.kernels.jit import inline, kernel
from sb3_frl.kernels.lanes import row, rows, set_row, set_rows
from sb3_frl.kernels.simd import if_less, positive

MOMENT_ROWS = 3


@inline
def add_values(running: Any, values: Any, n_features: int, earlier: Any) -> None:
    """Count the rows of `values`, which follow `earlier` others."""
    if positive(1.0 - earlier):
        for feature in range(n_features):
            at = feature * MOMENT_ROWS
            set_row(running, at, if_less(0.0, earlier, row(running, at), row(values, feature)))
    share = 1.0 / (earlier + 1.0)
    rest = earlier * share
    for feature in range(n_features):
        first, mean, squares = rows(running, feature * MOMENT_ROWS, MOMENT_ROWS)
        gap = row(values, feature) - first - mean
        set_rows(running, feature * MOMENT_ROWS + 1, (mean + gap * share, squares + gap * rest * gap))


@kernel
def combine(by_episode: Any, lengths: Any, batch_size: int, moments: Any) -> None:
    """Fill `moments` (agents, 2, features) from the episodes' last rows, in their order (Chan, Golub and LeVeque)."""
    n_features = moments.shape[2]
    for agent in range(len(moments)):
        for feature in range(n_features):
            count = mean = squares = 0.0
            for e in range(agent * batch_size, (agent + 1) * batch_size):
                at, length = (e * n_features + feature) * MOMENT_ROWS, np.float64(lengths[e])
                gap, share = np.float64(by_episode[at]) - mean + by_episode[at + 1], length / (count + length)
                mean += gap * share
                squares += by_episode[at + 2] + gap * gap * count * share
                count += length
            moments[agent, 0, feature], moments[agent, 1, feature] = mean, squares / count

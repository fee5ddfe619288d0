"""The filter of FedPG-BR (Fan et al., 2021, Algorithm 1.1)."""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveFloat

from sb3_frl import geometry
from sb3_frl.aggregators.base import Context, Outcome, Rule
from sb3_frl.kernels.jit import kernel
from sb3_frl.registry import options


@kernel
def _filter(squared: Any, norms: Any, squared_radius: float, kept: Any) -> int:
    """Keep the rows near the centre: of the rows that have a majority near them, the one nearest their mean."""
    n, centre, least = len(squared), -1, np.inf
    for i in range(n):
        near = 0
        for j in range(n):
            near += squared[i, j] <= squared_radius
        kept[i] = 2 * near > n
    for i in range(n):
        if kept[i]:
            spread = 0.0  # up to a constant, a multiple of the squared distance to their mean
            for j in range(n):
                if kept[j]:
                    spread += squared[i, j]
            if spread < least or (spread == least and norms[i] < norms[centre]):
                centre, least = i, spread
    count = 0
    for i in range(n):
        kept[i] = centre >= 0 and squared[centre, i] <= squared_radius
        count += kept[i]
    return count


@options
class FedPgBr(Rule):
    """The mean of the rows near a central one, with Fan's tight radius or, if that keeps too few, the loose one.

    :param sigma: The bound on a gradient's deviation. By default 2 sigma is the median over the rows of the
        distance within which a row has a majority, times 1.5.
    :param delta: The confidence parameter of the tight radius, 2 sigma sqrt(2 ln(2n / delta) / B).
    :param alpha: The share of rows that the tight radius may drop.
    """

    sigma: PositiveFloat | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 0.6
    alpha: Annotated[float, Field(ge=0, lt=0.5)] = 0.4

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        n, squared, norms = len(rows), geometry.squared_distances(rows), geometry.norms(rows)
        loose = (2 * self.sigma) ** 2 if self.sigma else 1.5**2 * geometry.middle(np.sort(squared, axis=1)[:, n // 2])
        tight = loose * 2 * math.log(2 * n / self.delta) / context.batch_size
        if self.sigma is None:  # the estimate already is the spread of whole batches
            tight = min(tight, loose)
        kept = np.empty(n, bool)
        if _filter(squared, norms, tight, kept) < (1 - self.alpha) * n and not _filter(squared, norms, loose, kept):
            return Outcome(np.zeros(rows.shape[1]), kept)
        return Outcome(geometry.mean(rows, kept), kept)

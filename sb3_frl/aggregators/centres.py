"""Rules that find a centre by bounding each row's pull."""

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from sb3_frl import geometry
from sb3_frl.aggregators.base import Context, Outcome, Rule
from sb3_frl.registry import options


def clipping_factors(lengths: np.ndarray, radius: float) -> np.ndarray:
    """min(1, radius / length), and 1 for a length of zero."""
    return radius / np.maximum(lengths, radius) if radius > 0 else (lengths == 0).astype(float)


@options
class GeometricMedian(Rule):
    """The point with the least summed distance to the rows (Chen et al., 2017)."""

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        return Outcome(geometry.geometric_median(rows))

    def shares(self, rows: np.ndarray, update: np.ndarray, context: Context) -> np.ndarray:
        """The result is the mean of the rows, weighted by 1 / distance. The nearer half count alike."""
        distances = geometry.distances_to(rows, update)
        return clipping_factors(distances, geometry.middle(distances))


@options
class CenteredClipping(Rule):
    """From last round's result v, repeat v += mean of (g - v) clipped to norm tau (Karimireddy et al., 2021).

    :param tau: The radius. By default the median distance of the rows to v.
    """

    tau: PositiveFloat | None = None
    n_iterations: PositiveInt = 3

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        centre = np.zeros(rows.shape[1]) + context.state.get("centre", 0.0)
        for _ in range(self.n_iterations):
            distances = geometry.distances_to(rows, centre)
            weights = clipping_factors(distances, self.tau or geometry.middle(distances)) / len(rows)
            centre = geometry.weighted_sum(weights, rows) + (1 - weights.sum()) * centre
        return Outcome(centre, state={"centre": centre})

    def shares(self, rows: np.ndarray, update: np.ndarray, context: Context) -> np.ndarray:
        distances = geometry.distances_to(rows, update)
        return clipping_factors(distances, self.tau or geometry.middle(distances))

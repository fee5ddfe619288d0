"""A metric in which honest updates spread about equally in all directions, learned from earlier rounds.

Policy gradients vary mostly along a few directions. Measured plainly, those hide everything else that agents share.
Axes: n rows, d parameters, k axes.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_frl import geometry
from sb3_frl.kernels.jit import kernel

#: The most axes.
N_AXES = 16
#: The share of the scales and of the covariance that a round keeps.
_KEPT = 0.8
#: The least scale, as a share of the mean one.
_FLOOR = 0.1
#: Far beyond any radius, and small enough for sums of squares in float32.
_LARGEST = 1e12


@kernel
def _standardise(rows: Any, centre: Any, gain: Any, out: Any) -> None:
    for i in range(len(rows)):
        row, target = rows[i], out[i]
        for j in range(len(centre)):
            target[j] = min(max((row[j] - centre[j]) * gain[j], -_LARGEST), _LARGEST)


class Whitening(NamedTuple):
    """Divide each coordinate by its scale, then shorten each axis's component by the share `shrink`."""

    #: (d,), with a mean of about 1.
    scales: np.ndarray
    #: (k, d) float32, orthonormal: where the scaled rows spread most. (k,): their variances there.
    axes: np.ndarray
    variances: np.ndarray
    shrink: np.ndarray

    @classmethod
    def plain(cls, d: int) -> Whitening:
        return cls(np.ones(d), np.zeros((0, d), np.float32), np.zeros(0), np.zeros(0))

    def scaled(self, rows: np.ndarray, centre: np.ndarray, unit: float) -> np.ndarray:
        """(rows - centre) / (scales x unit), in float32."""
        out = np.empty(rows.shape, np.float32)
        _standardise(rows, centre, 1 / (self.scales * unit), out)
        return out

    def whitened(self, scaled: np.ndarray) -> np.ndarray:
        if not len(self.axes):
            return scaled
        along = geometry.mix(geometry.inner_products(scaled, self.axes) * self.shrink, self.axes)
        return np.subtract(scaled, along, out=along)

    def applied(self, vector: np.ndarray) -> np.ndarray:
        """The vector with its components along the axes shortened, in its own units."""
        unit = max(geometry.norm(vector), 1e-290)
        return self.whitened(self.scaled(vector[None], np.zeros(len(vector)), unit))[0] * (self.scales * unit)

    def refitted(self, scaled: np.ndarray, weights: np.ndarray, spread: np.ndarray) -> Whitening:
        """The next round's metric. Clipping and medians bound what a minority can do to it.

        :param scaled: Some of this round's clipped rows, as a multiple of the clipping radius.
        :param weights: From 0 to 1: how much each row shapes the axes.
        :param spread: (d,): the typical deviation in each coordinate, in any unit.
        """
        if not spread.any():
            return self
        scales = _KEPT * self.scales + (1 - _KEPT) * (spread / spread.mean() + _FLOOR)
        shares = (1 - _KEPT) * weights / len(weights)
        factors = np.sqrt(np.concatenate([_KEPT * self.variances, shares]))
        stack = geometry.scaled(np.concatenate([self.axes, scaled]), factors)
        stack *= (self.scales / scales).astype(np.float32)
        values, vectors = geometry.eigen(geometry.inner_products(stack))
        rank = int(np.count_nonzero(values > 1e-5 * values[-1]))
        if (k := min(N_AXES, rank - 1)) < 1:
            return self._replace(scales=scales)
        variances = values[: -k - 1 : -1].copy()
        axes = geometry.mix((vectors[:, : -k - 1 : -1] / np.sqrt(variances)).T, stack)
        level = values[-1 - min(k, rank // 2)]
        shrink = 1 - np.sqrt(level / np.maximum(variances, level))
        return Whitening(scales, axes, variances, shrink)

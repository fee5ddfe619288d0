"""Weights from 0 to 1 that leave a coalition out, from what is known of n agents' histories.

For positions y with mean 0, the weights 1 + y x median(y) / variance(y) turn the mean into the median, and change
nothing along any direction at right angles (after Lai, Rao and Vempala, 2016). An honest site that differs looks the
same, and gets worse once it is left out. So agents are left out only where the mean is far from the median, and only
in part if they are few.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_frl import geometry

#: Each pair is a ramp: nothing is done up to the first value, and all from the second on.
#: An eigenvalue over the typical one.
_UNUSUAL = 1.5, 2.5
#: The distance from the mean to the median, for 30 agents: over the spread of the scores, over that of the positions,
#: and over that of the positions with their noise.
_OPPOSED, _PULLED, _BLATANT = (0.3, 0.6), (0.1, 0.3), (0.8, 1.3)
#: The span of the closest majority's positions, up to which agents differ by their noise alone.
_ALIKE = 3.0
#: The share of all agents that a test leaves out, and their number, by scores and by products. Fewer are no coalition.
_SHARE, _FEW_OPPOSING, _FEW_DIFFERING = (0.11, 0.17), (1.0, 1.6), (2.5, 3.5)
#: The share of an agent's deviations that is left after clipping, and that over a usual agent's.
_UNCLIPPED, _SELDOM_CLIPPED = (0.15, 0.35), (0.55, 0.85)
#: A weight over the median weight.
_COUNTED = 0.25, 0.75
#: What a few agents keep of their weight if they oppose the course.
_KEPT_BY_FEW = 0.3
#: The number of agents, and their diversity. Where both are high, a median would slight the sites that differ.
_MANY, _DIVERSE = (12, 20), (1.3, 1.9)


def _ramp[Values: (np.ndarray, float)](values: Values, low: float, high: float) -> Values:
    return np.minimum(np.maximum((values - low) / (high - low), 0), 1)


def _tilted(tilt: np.ndarray, pull: float, ramp: tuple[float, float]) -> np.ndarray:
    """The weights 1 + tilt, as far as the pull calls for. Fewer agents show more pull by chance."""
    if not (share := _ramp(pull * min(len(tilt) / 30, 1) ** 0.5, *ramp)):
        return np.ones(len(tilt))
    weights = 1 + share * tilt
    return _ramp(weights / max(geometry.middle(weights), 1.0), *_COUNTED)


def _sparing_few(weights: np.ndarray, kept: float, counts: tuple[float, float]) -> np.ndarray:
    n = len(weights)
    low, high = (max(count, share * n) for count, share in zip(counts, _SHARE, strict=True))
    return 1 - (1 - weights) * (1 - kept * (1 - _ramp(n - weights.sum(), low, high)))


def weights_by_score(scores: np.ndarray) -> np.ndarray:
    """Given one number for each agent."""
    offsets = scores - scores.sum() / len(scores)
    variance = geometry.dot(offsets, offsets) / len(scores)
    if not variance > 1e-12:
        return np.ones(len(scores))
    median = geometry.middle(offsets)
    pull = abs(median) / (geometry.middle(np.abs(offsets - median)) + 1e-30)
    return _sparing_few(_tilted(offsets * (median / variance), pull, _OPPOSED), _KEPT_BY_FEW, _FEW_OPPOSING)


class Positions(NamedTuple):
    """The agents' histories along the k directions in which they spread unusually far, the widest last.

    In this unit, the noise has a variance of 1 along each direction.
    """

    #: (n, k), with a mean of 0. (k,): their variances and their medians.
    values: np.ndarray
    variances: np.ndarray
    median: np.ndarray

    @classmethod
    def of(cls, products: np.ndarray) -> Positions:
        """Given the (n, n) inner products of the histories."""
        n, own = len(products), products.diagonal()
        typical = geometry.middle(own)
        # A coalition could otherwise hide what it shares by leaving out the noise that honest agents have.
        products = products + np.diag(np.maximum(typical - own, 0))
        means = products.sum(axis=0) / n
        values, directions = geometry.eigen(products - means - means[:, None] + means.sum() / n)
        level = max(values[n // 2], 0.7 * typical, 1e-6 * values[-1])
        if not (level > 0 and (unusual := values > _UNUSUAL[0] * level).any()):
            return cls(np.zeros((n, 0)), np.zeros(0), np.zeros(0))
        variances = values[unusual] / level
        positions = np.ascontiguousarray(directions[:, unusual] * np.sqrt(n * variances))
        return cls(positions, variances, geometry.median(positions))

    def diversity(self) -> float:
        """1 if most agents are alike but for their noise, and more if they differ along the widest direction."""
        if not len(self.median):
            return 1.0
        # Distances from the median would not do: a minority near half can make their median as large as it likes.
        ordered, half = np.sort(self.values[:, -1]), len(self.values) // 2
        return max(float((ordered[half:] - ordered[: len(ordered) - half]).min()) / _ALIKE, 1) ** 2

    def weights(self, diversity: float) -> np.ndarray:
        """The more diverse the agents are, the harder a group must pull to be left out."""
        if not len(self.median):
            return np.ones(len(self.values))
        positions, variances, median = self
        distance, spread = geometry.norm(median), geometry.middle(geometry.distances_to(positions, median))
        tilt = (positions * (median / variances * _ramp(variances, *_UNUSUAL))).sum(axis=1)
        pull = distance / (spread * diversity + 1e-30)
        coalition = _sparing_few(_tilted(tilt, pull, _PULLED), 1.0, _FEW_DIFFERING)
        return np.minimum(coalition, _tilted(tilt, distance / math.hypot(1, spread), _BLATANT))

    def levelled(self, weights: np.ndarray, diversity: float) -> np.ndarray:
        """Weights with the same sum, whose mean along the widest direction is these ones' median."""
        share, total = 1 - _ramp(float(len(weights)), *_MANY) * _ramp(diversity, *_DIVERSE), weights.sum()
        if not (len(self.median) and share and total):
            return weights
        offsets = self.values[:, -1] - (self.values[:, -1] * weights).sum() / total
        order = np.argsort(offsets)
        median = np.interp(total / 2, np.cumsum(weights[order]) - weights[order] / 2, offsets[order])
        return weights * (1 + offsets * (share * median / (geometry.dot(weights, offsets**2) / total + 1e-9)))


def weights_by_length(unclipped: np.ndarray) -> np.ndarray:
    """Given the share of each agent's deviations that clipping has lately left."""
    return _ramp(unclipped, *_UNCLIPPED)


def weights_by_clipping(unclipped: np.ndarray) -> np.ndarray:
    """A group that is clipped round after round still pulls harder than the others. A few such agents do no harm."""
    # Not the median: attackers near half could send short rows, and so have all others clipped.
    usual = np.sort(unclipped)[len(unclipped) // 3]
    return _sparing_few(_ramp(unclipped / max(usual, 1e-30), *_SELDOM_CLIPPED), 1.0, _FEW_OPPOSING)


def weights_of_originals(products: np.ndarray) -> np.ndarray:
    """An agent loses half of its weight for each other one that shares its noise. A copy and its victim count as one.

    Where rows have few dimensions, they correlate by chance, as often below 0 as above. With m the usual size of an
    agent's correlations, the ramp starts at 1 - min((1 - m)^5, 1/2) and ends halfway to 1.
    """
    n, lengths = len(products), np.sqrt(np.maximum(products.diagonal(), 1e-300))
    correlations = products / lengths / lengths[:, None]
    np.fill_diagonal(correlations, 0)
    if (nearest := correlations.max(axis=1)).max() <= 0.5:
        return np.ones(n)
    # Attackers who send pure noise correlate with nobody, and are in most pairs: the median alone would be near 0.
    opposed = -np.sort(correlations, axis=1)[:, n // 6]
    usual = np.maximum(geometry.middle(np.abs(correlations[correlations != 0])), opposed)
    gaps = np.minimum((1 - np.minimum(usual, 1)) ** 5, 0.5)
    if 2 * np.count_nonzero(nearest > 1 - gaps) >= n:  # to leave out a majority takes more than a likeness
        gaps = np.minimum(gaps, 0.1)
    copies = (1 - _ramp((1 - correlations) / np.maximum(gaps, 1e-5)[:, None], 0.5, 1)).sum(axis=1)
    return np.maximum(1 - copies * (gaps > 1e-5) / 2, 0)

"""Weights from 0 to 1 that leave a coalition out, from what is known of n agents' histories.

For positions y with mean 0, the weights 1 + y x median(y) / variance(y) turn the mean into the median, and change
nothing along any direction at right angles (after Lai, Rao and Vempala, 2016). An honest site that differs looks the
same, and gets worse once it is left out. So agents are left out only where the mean is far from the median, and only
in part if they are few.

An attacker's search calls the rule up to 100 times a round, so all of this is compiled. It is written as loops, which
compile several times as fast as array expressions.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_frl import geometry
from sb3_frl.kernels.jit import allocating, helper, kernel
from sb3_frl.kernels.rows import dot, middle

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
_MANY, _DIVERSE = (12.0, 20.0), (1.3, 1.9)


@helper
def _ramp(value: float, ends: tuple[float, float]) -> float:
    return min(max((value - ends[0]) / (ends[1] - ends[0]), 0.0), 1.0)


@allocating(helper)
def _tilted(tilt: np.ndarray, pull: float, ramp: tuple[float, float]) -> np.ndarray:
    """The weights 1 + tilt, as far as the pull calls for. Fewer agents show more pull by chance."""
    n = len(tilt)
    share, weights = _ramp(pull * math.sqrt(min(n / 30, 1.0)), ramp), np.empty(n)
    for i in range(n):
        weights[i] = 1 + share * tilt[i]
    usual = max(middle(weights), 1.0)
    for i in range(n):
        weights[i] = _ramp(weights[i] / usual, _COUNTED)
    return weights


@allocating(helper)
def _sparing_few(weights: np.ndarray, kept: float, counts: tuple[float, float]) -> np.ndarray:
    n = len(weights)
    few = 1 - _ramp(n - weights.sum(), (max(counts[0], _SHARE[0] * n), max(counts[1], _SHARE[1] * n)))
    for i in range(n):
        weights[i] = 1 - (1 - weights[i]) * (1 - kept * few)
    return weights


@allocating(kernel)
def weights_by_score(scores: np.ndarray) -> np.ndarray:
    """Given one number for each agent."""
    n, mean, median = len(scores), scores.sum() / len(scores), middle(scores)
    offsets, gaps = np.empty(n), np.empty(n)
    for i in range(n):
        offsets[i], gaps[i] = scores[i] - mean, abs(scores[i] - median)
    variance = dot(offsets, offsets) / n
    for i in range(n):
        offsets[i] *= (median - mean) / variance if variance > 1e-12 else 0.0
    pull = abs(median - mean) / (middle(gaps) + 1e-30)
    return _sparing_few(_tilted(offsets, pull, _OPPOSED), _KEPT_BY_FEW, _FEW_OPPOSING)


class Positions(NamedTuple):
    """The agents' histories along the k directions in which they spread unusually far, the widest first.

    In this unit, the noise has a variance of 1 along each direction.
    """

    #: (k, n), with a mean of 0. (k,): their variances and their medians.
    values: np.ndarray
    variances: np.ndarray
    median: np.ndarray


@allocating(kernel)
def _centred(products: np.ndarray) -> tuple[np.ndarray, float]:
    """The inner products about the mean history, and the typical agent's squared length."""
    n, overall = len(products), 0.0
    own, means, out = np.empty(n), np.empty(n), np.empty((n, n))
    for i in range(n):
        own[i], means[i] = products[i, i], 0.0
    typical = middle(own)
    for i in range(n):
        for j in range(n):
            # A coalition could otherwise hide what it shares by leaving out the noise that honest agents have.
            out[i, j] = max(own[i], typical) if i == j else products[i, j]
            means[i] += out[i, j] / n
        overall += means[i] / n
    for i in range(n):
        for j in range(n):
            out[i, j] += overall - means[i] - means[j]
    return out, typical


@allocating(kernel)
def _unusual(values: np.ndarray, directions: np.ndarray, typical: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    n, k = len(values), 0
    level = max(values[n // 2], 0.7 * typical, 1e-6 * values[-1])
    while level > 0 and values[-1 - k] > _UNUSUAL[0] * level:
        k += 1
    positions, variances, median = np.empty((k, n)), np.empty(k), np.empty(k)
    for axis in range(k):
        variances[axis] = values[-1 - axis] / level
        for i in range(n):
            positions[axis, i] = directions[i, -1 - axis] * math.sqrt(n * variances[axis])
        median[axis] = middle(positions[axis])
    return positions, variances, median


def positions_of(*products: np.ndarray) -> list[Positions]:
    """Given the (n, n) inner products of each kind of history."""
    centred, typical = zip(*map(_centred, products), strict=True)
    return [Positions(*_unusual(*each)) for each in zip(*geometry.eigen(np.array(centred)), typical, strict=True)]


@allocating(kernel)
def diversity_of(positions: Positions) -> float:
    """1 if most agents are alike but for their noise, and more if they differ along the widest direction."""
    if not len(positions.median):
        return 1.0
    # Distances from the median would not do: a minority near half can make their median as large as it likes.
    ordered, half, span = np.sort(positions.values[0]), positions.values.shape[1] // 2, math.inf
    for i in range(half, len(ordered)):
        span = min(span, ordered[i] - ordered[i - half])
    return max(span / _ALIKE, 1.0) ** 2.0


@allocating(kernel)
def weights_by_position(positions: Positions, diversity: float) -> np.ndarray:
    """The more diverse the agents are, the harder a group must pull to be left out."""
    values, variances, median = positions
    n = values.shape[1]
    tilt, distances = np.empty(n), np.empty(n)
    for i in range(n):
        tilt[i] = squares = 0.0
        for axis in range(len(median)):
            tilt[i] += values[axis, i] * (median[axis] / variances[axis] * _ramp(variances[axis], _UNUSUAL))
            squares += (values[axis, i] - median[axis]) * (values[axis, i] - median[axis])
        distances[i] = math.sqrt(squares)
    distance, spread = math.sqrt(dot(median, median)), middle(distances)
    weights = _sparing_few(_tilted(tilt, distance / (spread * diversity + 1e-30), _PULLED), 1.0, _FEW_DIFFERING)
    blatant = _tilted(tilt, distance / math.hypot(1.0, spread), _BLATANT)
    for i in range(n):
        weights[i] = min(weights[i], blatant[i])
    return weights


@allocating(helper)
def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    """Each value stands in the middle of its weight, with straight lines in between."""
    order = np.argsort(values)
    missing = (weights.sum() - weights[order[0]]) / 2
    for rank in range(1, len(order)):
        below, above = order[rank - 1], order[rank]
        step = (weights[below] + weights[above]) / 2
        if missing < step:
            return values[below] + (values[above] - values[below]) * missing / step
        missing -= step
    return values[order[-1]]


@allocating(kernel)
def levelled(positions: Positions, weights: np.ndarray, diversity: float) -> np.ndarray:
    """Weights with the same sum, whose mean along the widest direction is these ones' median."""
    n, total = len(weights), weights.sum()
    share = 1 - _ramp(float(n), _MANY) * _ramp(diversity, _DIVERSE)
    if not (len(positions.median) and share and total):
        return weights
    widest, variance, out = positions.values[0], 1e-9, np.empty(n)
    mean = dot(widest, weights) / total
    for i in range(n):
        variance += weights[i] * (widest[i] - mean) * (widest[i] - mean) / total
    slope = share * (_weighted_median(widest, weights) - mean) / variance
    for i in range(n):
        out[i] = weights[i] * (1 + (widest[i] - mean) * slope)
    return out


@allocating(kernel)
def weights_by_clipping(unclipped: np.ndarray) -> np.ndarray:
    """A group that is clipped round after round still pulls harder than the others. A few such agents do no harm."""
    # Not the median: attackers near half could send short rows, and so have all others clipped.
    weights = np.sort(unclipped)
    usual = max(weights[len(weights) // 3], 1e-30)
    for i in range(len(weights)):
        weights[i] = _ramp(unclipped[i] / usual, _SELDOM_CLIPPED)
    return _sparing_few(weights, 1.0, _FEW_OPPOSING)


@allocating(helper)
def _weights_of_originals(products: np.ndarray) -> np.ndarray:
    """An agent loses half of its weight for each other one that shares its noise. A copy and its victim count as one.

    Where rows have few dimensions, they correlate by chance, as often below 0 as above. With m the usual size of an
    agent's correlations, the ramp starts at 1 - min((1 - m)^5, 1/2) and ends halfway to 1.
    """
    n, count, most, n_alike = len(products), 0, 0.0, 0
    correlations, sizes, gaps, weights = np.empty((n, n)), np.empty(n * n), np.empty(n), np.empty(n)
    for i in range(n):
        correlations[i, i], weights[i] = 0.0, 1.0
        for j in range(i):
            lengths = math.sqrt(max(products[i, i], 1e-300)) * math.sqrt(max(products[j, j], 1e-300))
            correlations[i, j] = correlations[j, i] = products[i, j] / lengths
            sizes[count], most = abs(correlations[i, j]), max(most, correlations[i, j])
            count += correlations[i, j] != 0
    if most <= 0.5:
        return weights
    usual = middle(sizes[:count])
    for i in range(n):
        # Attackers who send pure noise correlate with nobody, and are in most pairs: the median alone would be near 0.
        ordered = np.sort(correlations[i])
        gaps[i] = min((1 - min(max(usual, -ordered[n // 6]), 1.0)) ** 5.0, 0.5)
        n_alike += ordered[-1] > 1 - gaps[i]
    for i in range(n):
        gap = min(gaps[i], 0.1) if 2 * n_alike >= n else gaps[i]  # to leave out a majority takes more than a likeness
        if gap > 1e-5:
            for j in range(n):
                weights[i] = max(weights[i] - (1 - _ramp((1 - correlations[i, j]) / gap, (0.5, 1.0))) / 2, 0.0)
    return weights


@allocating(kernel)
def plausibility_of(products: np.ndarray, unclipped: np.ndarray) -> np.ndarray:
    """The weights for sending neither a copy nor a huge row.

    :param unclipped: The share of each agent's deviations that clipping has lately left.
    """
    weights = _weights_of_originals(products)
    for i in range(len(weights)):
        weights[i] = min(weights[i], _ramp(unclipped[i], _UNCLIPPED))
    return weights

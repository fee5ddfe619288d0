"""Weights that leave a coalition out, from what is known of n agents' histories.

Along a unit direction u in the space of agents, with mean 0, the weights 1 + n x median(u) x u turn the mean into the
median, and change nothing along any direction at right angles to it (after Lai, Rao and Vempala, 2016).
"""

import numpy as np

from sb3_frl import geometry

#: Between these multiples of the median eigenvalue, a direction goes from the mean to the median.
_USUAL, _UNUSUAL = 1.5, 2.5
#: Between these multiples of the median weight, an agent goes from being left out to counting in full.
_OUT, _IN = 0.25, 0.75


def _ramp(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.minimum(np.maximum((values - low) / (high - low), 0), 1)


def _sharpened(weights: np.ndarray) -> np.ndarray:
    return _ramp(weights / max(geometry.middle(weights), 1.0), _OUT, _IN)


def weights_by_score(scores: np.ndarray) -> np.ndarray:
    """From 0 to 1, given one number for each agent."""
    offsets = scores - scores.sum() / len(scores)
    variance = geometry.dot(offsets, offsets) / len(scores)
    if not variance > 1e-12:
        return np.ones(len(scores))
    return _sharpened(1 + offsets * (geometry.middle(offsets) / variance))


def weights_by_products(products: np.ndarray) -> np.ndarray:
    """From 0 to 1, given the (n, n) inner products of the agents' histories."""
    n, own = len(products), products.diagonal()
    # A coalition could otherwise hide what it shares by leaving out the noise that honest agents have.
    products = products + np.diag(np.maximum(geometry.middle(own) - own, 0))
    means = products.sum(axis=0) / n
    values, directions = geometry.eigen(products - means - means[:, None] + means.sum() / n)
    level = max(values[n // 2], 1e-6 * values[-1])
    if not level > 0:
        return np.ones(n)
    medians = geometry.median(np.ascontiguousarray(directions)) * _ramp(values / level, _USUAL, _UNUSUAL)
    return _sharpened(1 + n * (directions * medians).sum(axis=1))

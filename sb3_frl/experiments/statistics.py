"""Estimates with seeded 95% percentile bootstrap intervals (Agarwal et al., 2021).

Seeds are what is drawn again. A seed's runs under several attacks start from one policy, so they are drawn together.
With several tasks the bootstrap is stratified: each task's seeds are drawn by themselves.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

_RESAMPLES = 2000


class Estimate(NamedTuple):
    #: Scalars for one value a seed, and arrays for a curve.
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    #: The number of seeds; the least, of several tasks.
    n: int

    def text(self, digits: int = 1) -> str:
        value, low, high = (f"{number:.{digits}f}" for number in (self.value, self.low, self.high))
        return value if low == high else f"{value} [{low}, {high}]"


def _bootstrap(tasks: Sequence[np.ndarray], statistic: Callable[[list[np.ndarray]], np.ndarray]) -> Estimate:
    """:param tasks: (seeds, ...) each. `statistic` gets them as (draws, seeds, ...), and returns (..., draws)."""

    def of_seeds(*seeds: np.ndarray, axis: int = -1) -> np.ndarray:
        result = statistic([task[np.atleast_2d(own[..., : len(task)])] for task, own in zip(tasks, seeds, strict=True)])
        return result if seeds[0].ndim > 1 else result[..., 0]

    seeds = [np.resize(np.arange(len(task)), max(len(task), 2)) for task in tasks]  # SciPy refuses to draw from one
    value = of_seeds(*seeds)
    if not np.isfinite(value).all():
        return Estimate(value, value, value, min(map(len, tasks)))
    low, high = stats.bootstrap(seeds, of_seeds, n_resamples=_RESAMPLES, method="percentile", rng=0).confidence_interval
    return Estimate(value, low, high, min(map(len, tasks)))


def mean(values: ArrayLike) -> Estimate:
    """Over seeds, which are the first axis."""
    return _bootstrap([np.sort(np.asarray(values, float), axis=0)], lambda tasks: tasks[0].mean(axis=1).T)


def iqm(tasks: Sequence[ArrayLike]) -> Estimate:
    """The interquartile mean: that of the middle half of all scores. Each task's are (seeds,) or (seeds, attacks)."""
    middle = functools.partial(stats.trim_mean, proportiontocut=0.25, axis=1)
    arrays = [np.asarray(task, float) for task in tasks]
    return _bootstrap(arrays, lambda drawn: middle(np.hstack([task.reshape(len(task), -1) for task in drawn])))


def improvement(ours: Sequence[ArrayLike], theirs: Sequence[ArrayLike]) -> Estimate:
    """The paired probability of improvement: the mean over tasks of the share of pairs that we win. A tie is half."""
    wins = [(np.sign(np.subtract(x, y)) + 1) / 2 for x, y in zip(ours, theirs, strict=True)]
    by_seed = [task.reshape(len(task), -1).mean(axis=1) for task in wins]
    return _bootstrap(by_seed, lambda drawn: np.mean([task.mean(axis=1) for task in drawn], axis=0))

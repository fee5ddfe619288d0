"""Rules that treat each coordinate on its own."""

import numpy as np

from sb3_frl import geometry
from sb3_frl.aggregators import columns
from sb3_frl.aggregators.base import Context, Outcome, Rule
from sb3_frl.registry import options


@options
class FedAvg(Rule):
    """The mean. One attacker controls it."""

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        return Outcome(geometry.mean(rows))

    def shares(self, rows: np.ndarray, update: np.ndarray, context: Context) -> np.ndarray:
        return np.ones(len(rows))


@options
class Median(Rule):
    """The median of each coordinate (Yin et al., 2018)."""

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        return Outcome(geometry.median(rows))

    def shares(self, rows: np.ndarray, update: np.ndarray, context: Context) -> np.ndarray:
        return columns.shares_between(rows, (len(rows) - 1) // 2, context.round)


@options
class TrimmedMean(Rule):
    """Per coordinate, the mean without the c largest and c smallest values (Yin et al., 2018)."""

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        return Outcome(geometry.trimmed_mean(rows, context.max_byzantine))

    def shares(self, rows: np.ndarray, update: np.ndarray, context: Context) -> np.ndarray:
        return columns.shares_between(rows, context.max_byzantine, context.round)


@options
class Meamed(Rule):
    """Per coordinate, the mean of the n - c values nearest the median (Xie et al., 2018)."""

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        return Outcome(geometry.mean_around_median(rows, len(rows) - context.max_byzantine))

    def shares(self, rows: np.ndarray, update: np.ndarray, context: Context) -> np.ndarray:
        return columns.shares_around_median(rows, len(rows) - context.max_byzantine, context.round)

"""Rules that treat each coordinate on its own."""

import numpy as np

from sb3_frl import geometry
from sb3_frl.aggregators.base import Context, Outcome, Rule
from sb3_frl.registry import options


@options
class FedAvg(Rule):
    """The mean. One attacker controls it."""

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        return Outcome(geometry.mean(rows))


@options
class Median(Rule):
    """The median of each coordinate (Yin et al., 2018)."""

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        return Outcome(geometry.median(rows))


@options
class TrimmedMean(Rule):
    """Per coordinate, the mean without the c largest and c smallest values (Yin et al., 2018)."""

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        return Outcome(geometry.trimmed_mean(rows, context.max_byzantine))


@options
class Meamed(Rule):
    """Per coordinate, the mean of the n - c values nearest the median (Xie et al., 2018)."""

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        return Outcome(geometry.mean_around_median(rows, len(rows) - context.max_byzantine))

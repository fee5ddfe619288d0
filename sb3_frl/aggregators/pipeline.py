"""Screening, then pre-aggregators, then a rule."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import NonNegativeFloat

from sb3_frl import geometry
from sb3_frl.aggregators.base import Context, PreAggregator, Rule
from sb3_frl.aggregators.coordinatewise import FedAvg
from sb3_frl.registry import options

#: The largest norm whose squared distances can still be summed in float64.
MAX_NORM = 1e150


class Aggregate(NamedTuple):
    update: np.ndarray
    #: Which rows passed screening, or None if all did.
    sound: np.ndarray | None
    #: Which rows the rule kept, or None if it keeps or drops no whole rows.
    kept: np.ndarray | None
    state: np.ndarray | None


@options
class Allowance:
    """How many attackers a pipeline allows for: a count, a share of the rows below 1, or all that it tolerates."""

    max_byzantine: NonNegativeFloat | None = None

    def __post_init__(self) -> None:
        if self.max_byzantine and self.max_byzantine > 1 and self.max_byzantine % 1:
            raise ValueError(f"max_byzantine={self.max_byzantine} must be a whole number, or a share below 1")


def screen(norms: np.ndarray) -> np.ndarray | None:
    """Which rows with these norms are finite and small enough to square, or None if all are."""
    if geometry.norm(norms) < MAX_NORM:  # the quickest way to tell
        return None
    sound = norms < MAX_NORM
    return None if sound.all() else sound


class Pipeline:
    """What a server runs on one group's updates."""

    def __init__(self, stages: Sequence[Rule | PreAggregator], allowance: Allowance) -> None:
        self.pre = [stage for stage in stages[:-1] if isinstance(stage, PreAggregator)]
        if not stages or not isinstance(stages[-1], Rule) or len(self.pre) != len(stages) - 1:
            raise ValueError(
                "An aggregator is any pre-aggregators (arc, nnm, bucketing) followed by exactly one rule, "
                'such as ["nnm", "median"]'
            )
        self.rule = stages[-1]
        self._allowance = allowance.max_byzantine
        self._keeps_identity = all(stage.keeps_identity for stage in self.pre)

    def tolerates(self, n: int) -> int:
        for stage in self.pre:
            n = stage.rows_out(n)
        return self.rule.tolerates(n)

    def max_byzantine(self, n: int) -> int:
        """c for n rows."""
        most, wanted = self.tolerates(n), self._allowance
        if wanted is None:
            return most
        return min(most, math.ceil(wanted * n - 1e-9) if wanted < 1 else int(wanted))

    def bears(self, n: int) -> bool:
        """Whether n rows are enough for the number of attackers that the user named."""
        return self._allowance is None or self._allowance < 1 or self._allowance <= self.tolerates(n)

    def check(self, n: int) -> None:
        if not self.bears(n):
            raise ValueError(
                f"max_byzantine={self._allowance:g} is more than this aggregator tolerates among {n} updates: "
                f"lower it to {self.tolerates(n)} or less (it counts per group), or use more agents"
            )

    def __call__(self, rows: np.ndarray, context: Context) -> Aggregate:
        """Aggregate the rows. If none is sound, the update is zero."""
        if rows.dtype == np.float32 and isinstance(self.rule, FedAvg) and not self.pre:
            # No float32 is too large, so a finite mean shows without a second pass that every row is sound.
            update = geometry.mean(rows)
            if math.isfinite(geometry.norm(update)):
                return Aggregate(update, None, None, None)
        norms = geometry.norms(rows)
        if (sound := screen(norms)) is not None:
            rows, norms = rows[sound], norms[sound]
            if not len(rows):
                return Aggregate(np.zeros(rows.shape[1]), sound, sound, context.state)
        context = Context(self.max_byzantine(len(rows)), *context[1:])
        for index, stage in enumerate(self.pre):
            rows = stage(rows, geometry.norms(rows) if index else norms, context)
        update, kept, state = self.rule(rows, context)
        if not self._keeps_identity:
            kept = None
        elif kept is not None and sound is not None:
            among_sound, kept = kept, sound.copy()
            kept[sound] = among_sound
        return Aggregate(update, sound, kept, state)

"""Screening, then pre-aggregators, then a rule."""

import copy
import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import NonNegativeFloat

from sb3_frl import geometry
from sb3_frl.aggregators.base import Context, FunctionRule, Outcome, PreAggregator, Round, Rule, State
from sb3_frl.aggregators.coordinatewise import FedAvg
from sb3_frl.registry import options

#: The largest norm whose squared distances can still be summed in float64.
MAX_NORM = 1e150

Stage = Rule | PreAggregator


class Aggregate(NamedTuple):
    update: np.ndarray
    #: Which rows passed screening, or None if all did.
    sound: np.ndarray | None
    #: How much each row counted, or None if the rule does not say.
    weights: np.ndarray | None
    #: Each stage's next state.
    states: Sequence[State]
    #: How much each row counted through all stages, if that was asked for and they can say.
    shares: np.ndarray | None = None
    #: As `Outcome.step`.
    step: float = 1.0

    @property
    def uses_any_row(self) -> bool:
        return self.weights is None or bool(self.weights.any())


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


def _for_all_rows(values: np.ndarray | None, sound: np.ndarray | None) -> np.ndarray | None:
    """The sound rows' values, with 0 for the others."""
    if values is None or sound is None:
        return values
    result = np.zeros(len(sound))
    result[sound] = values
    return result


def _is_built_in(stage: Stage) -> bool:
    return type(stage).__module__.startswith(f"{__package__}.") and not isinstance(stage, FunctionRule)


def _call_guarded(stage: Stage, rows: np.ndarray, context: Context) -> Outcome:
    """Call a user's stage on copies of its input, and check its output."""
    name, (n, d) = "The aggregator" if isinstance(stage, FunctionRule) else type(stage).__name__, rows.shape
    context.state = {key: value.copy() for key, value in context.state.items()}
    result = stage(rows.copy(), context)
    update, weights, state, step = result if isinstance(result, Outcome) else Outcome(result)
    update, wanted = (
        np.array(update, np.float64, order="C"),
        (d,) if isinstance(stage, Rule) else (stage.rows_out(n), d),
    )
    if update.shape != wanted:
        advice = "one row" if isinstance(stage, Rule) else "rows (define rows_out if their number changes)"
        raise ValueError(f"{name} must return {advice} of shape {wanted}, not shape {update.shape}")
    if weights is not None and (weights := np.array(weights, np.float64)).shape != (n,):
        raise ValueError(f"{name} must return one weight for each of its {n} rows, not shape {weights.shape}")
    if not (isinstance(step, numbers.Real) and 0 <= float(step) <= 1):
        raise ValueError(f"{name}'s step must be a number from 0 to 1, not {step!r}")
    state = context.state if state is None else state
    arrays = {key: np.array(value) for key, value in state.items()} if isinstance(state, dict) else None
    if arrays is None or not all(isinstance(k, str) and array.dtype.kind in "biuf" for k, array in arrays.items()):
        raise ValueError(f"{name}'s state must be a dict from names to arrays of numbers, so that it can be saved")
    return Outcome(update, weights, arrays, float(step))


class Pipeline:
    """What a server runs on one group's updates."""

    def __init__(self, stages: Sequence[Stage], allowance: Allowance) -> None:
        self.pre = [stage for stage in stages[:-1] if isinstance(stage, PreAggregator)]
        if not stages or not isinstance(stages[-1], Rule) or len(self.pre) != len(stages) - 1:
            raise ValueError(
                "An aggregator is any pre-aggregators (arc, nnm, bucketing) followed by exactly one rule, "
                'such as ["nnm", "median"]'
            )
        self.rule = stages[-1]
        self._stages = [(stage, _is_built_in(stage)) for stage in stages]
        self._allowance = allowance.max_byzantine
        self._keeps_identity = all(stage.keeps_identity for stage in self.pre)
        self._plain_mean = type(self.rule) is FedAvg and not self.pre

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

    def is_safe_with(self, n_rows: int, n_agents: int) -> bool:
        """Whether this many rows are enough, if all the attackers that are allowed for in the group are among them."""
        return n_rows == n_agents or self._plain_mean or self.max_byzantine(n_rows) >= self.max_byzantine(n_agents)

    def check(self, n: int) -> None:
        """Refuse a number of attackers that n rows are too few for."""
        if self._allowance is not None and self._allowance >= 1 and self._allowance > self.tolerates(n):
            raise ValueError(
                f"max_byzantine={self._allowance:g} is more than this aggregator tolerates among {n} updates: "
                f"lower it to {self.tolerates(n)} or less (it counts per group), or use more agents"
            )

    def __call__(
        self, rows: np.ndarray, round_: Round, states: Sequence[State] = (), probe: bool = False, explain: bool = False
    ) -> Aggregate:
        """Aggregate the rows. If none is sound, the update is zero.

        :param states: Each stage's state; none at first.
        :param probe: Work on copies of a user's stages, in case they change their own attributes.
        :param explain: Also find each row's share.
        """
        states = list(states) if len(states) == len(self._stages) else [{} for _ in self._stages]
        if rows.dtype == np.float32 and self._plain_mean:
            # No float32 is too large, so a finite mean shows without a second pass that every row is sound.
            update = geometry.mean(rows)
            if math.isfinite(geometry.norm(update)):
                return Aggregate(update, None, None, states, np.ones(len(rows)) if explain else None)
        norms: np.ndarray | None = geometry.norms(rows)
        places: np.ndarray | range | None = range(len(rows))
        assert norms is not None
        if (sound := screen(norms)) is not None:
            rows, norms, places = rows[sound], norms[sound], np.flatnonzero(sound)
            if not len(rows):
                return Aggregate(np.zeros(rows.shape[1]), sound, np.zeros(len(sound)), states)
        c, weights, contexts = self.max_byzantine(len(rows)), None, []
        for index, (stage, built_in) in enumerate(self._stages):
            context, n = Context(c, states[index], round_, rows, places, norms, probe), len(rows)
            contexts.append(context)
            if built_in:
                result = stage(rows, context)
            else:
                own = copy.deepcopy(stage) if probe and not isinstance(stage, FunctionRule) else stage
                result = _call_guarded(own, rows, context)
            rows, weights, state, step = result if isinstance(result, Outcome) else Outcome(result)
            norms, places = None, places if len(rows) == n else None
            if state is not None:
                states[index] = dict(state)
        shares = self._shares(contexts, rows, weights) if explain else None
        weights = weights if self._keeps_identity else None
        return Aggregate(rows, sound, _for_all_rows(weights, sound), states, _for_all_rows(shares, sound), step)

    def _shares(self, contexts: Sequence[Context], update: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        """Follow the rule's weights back through the stages, to the rows that the agents sent."""
        shares: np.ndarray | None = update
        for (stage, _), context in zip(reversed(self._stages), reversed(contexts), strict=True):
            if shares is not None:
                said = stage is self.rule and weights is not None
                shares = weights if said else stage.shares(context._rows, shares, context)
            if shares is not None and (shares := np.asarray(shares, np.float64)).shape != (len(context._rows),):
                raise ValueError(f"{type(stage).__name__}.shares must return one number for each row, or None")
        return shares

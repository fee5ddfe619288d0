"""A rule with memory. Honest agents' noise is independent, while attackers must push together, or steadily, to matter.

One round cannot show that, and twenty can. Axes: N agents in the group, n rows, d parameters.
"""

from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from sb3_frl import geometry
from sb3_frl.aggregators.base import Context, Outcome, Rule, State
from sb3_frl.aggregators.centres import clipping_factors
from sb3_frl.aggregators.evidence import Deviations, Evidence, shortened, weigh
from sb3_frl.aggregators.whitening import Whitening
from sb3_frl.registry import options

#: The share of the course that a round keeps, and the most momentum that rare rewards call for.
_COURSE_KEPT, _MOST_MOMENTUM = 0.8, 0.9
#: The first rounds, which say too little about who is lying for more than this share of a step.
_WATCHED, _WATCHFUL_STEP = 4, 0.02
#: The most rounds to wait at the start until this share of the agents has sent anything but zero.
_PATIENCE, _QUORUM = 6, 0.9
#: The squared length of the result over that of its noise, from which a step is taken in full.
_CLEAR = 3.0
#: The most rows of one round that the metric is fitted to.
_SAMPLE = 32


class _Momentum(NamedTuple):
    #: (d,) and (N, d): that of the rounds' medians, and of each agent's clipped deviation from them.
    centre: np.ndarray
    deviations: np.ndarray
    #: (N,): the whitened length that each of those deviations would have if it were all noise.
    noise: np.ndarray
    #: (d,): a running mean of the results.
    course: np.ndarray

    def faded(self, beta: float) -> _Momentum:
        return _Momentum(beta * self.centre, beta * self.deviations, beta * self.noise, self.course)

    def advanced(self, now: Deviations, beta: float) -> _Momentum:
        factors, noise = (1 - beta) * now.unit * now.factors, beta * self.noise
        noise[now.places] = np.hypot(noise[now.places], factors * now.sizes[1])
        deviations = now.blended(self.deviations, beta, now.scaled, factors, now.metric.scales)
        return _Momentum(beta * self.centre + (1 - beta) * now.median, deviations, noise, self.course)


def _read[Part: (Evidence, _Momentum, Whitening)](cls: type[Part], state: State) -> Part:
    return cls(*map(state.__getitem__, cls._fields))


def _state(known: Evidence, momentum: _Momentum, metric: Whitening) -> State:
    return known._asdict() | momentum._asdict() | metric._asdict()


def _beta(context: Context, now: Deviations, n_rounds: float) -> float:
    """It spans the time between rare rewards, and starts as a plain mean."""
    if not context.momentum:
        return 0.0
    return min(max(context.momentum, min(1 - now.activity, _MOST_MOMENTUM)), 1 - 1 / max(n_rounds, 1))


def _refitted(now: Deviations, old: _Momentum, new: _Momentum, weights: np.ndarray, context: Context) -> Whitening:
    """The axes follow how rows change from round to round, so that a steady push does not pass for usual spread."""
    sample = np.flatnonzero(weights)
    if len(sample) > _SAMPLE:
        sample = context.rng.choice(sample, _SAMPLE, replace=False)
    places, gains = now.places[sample], now.gains[1, sample]
    changes = geometry.scaled(now.scaled[sample], gains)
    before = now.metric.scaled(old.deviations[places], np.zeros_like(old.centre), now.unit)
    changes -= geometry.scaled(before, gains / np.maximum(now.factors[sample], 1e-30) * ~now.silent[sample])
    # The sites with the most to learn have the longest changes, and would otherwise have their directions shrunk.
    lengths = geometry.norms(changes)
    changes = geometry.scaled(changes, clipping_factors(lengths, geometry.middle(lengths)))
    return now.metric.refitted(changes, weights[sample], geometry.median(np.abs(new.deviations[places])))


def _clarity(length: float, shares: np.ndarray, noise: np.ndarray) -> float:
    """From 0 to 1, as the result's squared length goes from that of its noise to `_CLEAR` times as much."""
    # Deviations are from the rows' own centre, so they are shorter than the noise.
    expected = geometry.norm(shares * noise) / np.sqrt(max(1 - geometry.dot(shares, shares), 1e-9))
    return 1.0 if length >= np.sqrt(_CLEAR) * expected else max((length / expected) ** 2 - 1, 0) / (_CLEAR - 1)


@options
class History(Rule):
    """A weighted mean of the agents' clipped momentum, without those who move together or push steadily.

    With C the momentum of the coordinate-wise medians and D_i that of agent i's clipped deviations from them, it is
    C + the weighted mean of D, shortened to at most the median length of D. Whatever the weights, a minority therefore
    cannot move it further from the honest agents' mean than four times the diagonal of the box around their updates.

    :param precondition: Return policy gradients whitened. Steps along the few directions in which agents disagree
        most are then shorter, which is where noise and hidden shifts are, and learning is faster along all others.
    :param least_step: The share of a step that the server takes if the result is no longer than its own noise.
        It is up to 70% less if agents often send zero.
    """

    precondition: bool = True
    least_step: Annotated[float, Field(gt=0, le=1)] = 0.5

    keeps_momentum = True
    may_wait = True

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        (n, d), state = rows.shape, context.state
        if state:
            known, old, metric = _read(Evidence, state), _read(_Momentum, state), _read(Whitening, state)
        else:
            size = len(context.members)
            known, metric = Evidence.empty(size, d, context), Whitening.plain(d)
            old = _Momentum(np.zeros(d), np.zeros((size, d)), np.zeros(size), np.zeros(d))
        if not context.norms.any():  # as in most rounds of a solved task: nothing to weigh, and no step to take
            known = known.faded(np.searchsorted(context.members, context.agents), True, context.round)
            new = old.faded(_MOST_MOMENTUM if context.momentum else 0.0)
            return Outcome(np.zeros(d), np.full(n, float(known.n_rounds > _PATIENCE)), _state(known, new, metric))
        now = Deviations(rows, context, metric, known)
        known, weights, shares = weigh(known, now, old.course)
        new = old.advanced(now, _beta(context, now, float(known.n_rounds)))

        weights = weights[now.places]
        reach = geometry.middle(geometry.norms(new.deviations)[now.places])
        result = new.centre + shortened(geometry.weighted_sum(shares, new.deviations), reach)
        white = metric.applied(result)
        update = white if self.precondition and context.are_gradients else result

        step = 1.0
        if not context.is_probe:
            least = self.least_step * max(now.activity, 0.3)
            step = least + (1 - least) * _clarity(geometry.norm(white / metric.scales), shares, new.noise)
            metric = _refitted(now, old, new, weights, context)
            new = new._replace(course=_COURSE_KEPT * old.course + (1 - _COURSE_KEPT) * result)
        # Adam turns any update into a full step, and one bad step can reach a policy that never sees a reward again.
        heard = np.count_nonzero(known.silence[now.places] < 1) >= _QUORUM * n
        is_cautious = context.are_gradients and context.momentum
        if is_cautious and known.n_rounds <= _WATCHED:
            step *= _WATCHFUL_STEP
        if not update.any() or (is_cautious and known.n_rounds <= _PATIENCE and not heard):
            update, weights = np.zeros(d), np.zeros(n)
        return Outcome(update, weights, _state(known, new, metric), float(step))

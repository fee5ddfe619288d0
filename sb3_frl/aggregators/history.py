"""A rule with memory. Honest agents' noise is independent, while attackers must push together, or steadily, to matter.

One round cannot show that, and twenty can. Axes: N agents in the group, n rows, d parameters.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_frl import geometry
from sb3_frl.aggregators.base import Context, Outcome, Rule
from sb3_frl.aggregators.centres import clipping_factors
from sb3_frl.aggregators.coalitions import weights_by_products, weights_by_score
from sb3_frl.aggregators.whitening import Whitening
from sb3_frl.kernels.jit import kernel
from sb3_frl.registry import options

#: The clipping radii over the median lengths: of the scaled deviations, and of the whitened ones.
_CLIP = (2.0, 1.3)
#: The shares that a round keeps: of the products, of the trails and scores, and of the course.
_PRODUCTS_KEPT, _TRAILS_KEPT, _COURSE_KEPT = 0.95, 0.98, 0.8
#: With rare rewards, most rows are zero. Lengths and momentum then keep up to this share in a round.
_SILENCE_KEPT = 0.9
#: The most rounds to wait at the start until this share of the agents has sent anything but zero.
_PATIENCE, _QUORUM = 6, 0.9
#: The most agents that are compared with each other, so that the cost grows with N and not with its square.
COMMITTEE = 128


class _Memory(NamedTuple):
    #: (d,) and (N, d): the momentum of the rounds' medians, and of each agent's clipped deviation from them.
    centre: np.ndarray
    deviations: np.ndarray
    #: (N, committee): a running sum of the inner products of scaled deviations, which shows who moves together.
    products: np.ndarray
    #: (N, d) float32: a running sum of whitened deviations, which shows who pushes steadily.
    trails: np.ndarray
    #: (d,): a running mean of the results. (2, N): running sums of the deviations along it, scaled and whitened.
    course: np.ndarray
    scores: np.ndarray
    #: (2, N): the lengths of each agent's last deviation, scaled and whitened. They fade while it sends zeros.
    lengths: np.ndarray
    #: (N,): who has ever sent anything but zero.
    heard: np.ndarray
    #: (N,): the order in which the agents are dealt to committees.
    order: np.ndarray
    #: The rounds in which there was anything to learn from.
    n_rounds: np.ndarray

    @classmethod
    def empty(cls, n: int, d: int, context: Context) -> "_Memory":
        return cls(
            centre=np.zeros(d),
            deviations=np.zeros((n, d)),
            products=np.zeros((n, min(n, COMMITTEE))),
            trails=np.zeros((n, d), np.float32),
            course=np.zeros(d),
            scores=np.zeros((2, n)),
            lengths=np.zeros((2, n)),
            heard=np.zeros(n, bool),
            order=np.arange(n) if n <= COMMITTEE else context.rng.permutation(n),
            n_rounds=np.zeros(()),
        )


@kernel
def _blend(old: Any, kept: float, rows: Any, sources: Any, factors: Any, columns: Any, out: Any) -> None:
    """out[i] = kept x old[i] + factors[r] x columns x rows[r], where r = sources[i]; without the last if r < 0."""
    for i in range(len(old)):
        row, factor = rows[max(sources[i], 0)], factors[sources[i]] if sources[i] >= 0 else 0.0
        before, after = old[i], out[i]
        for j in range(len(after)):
            after[j] = kept * before[j] + factor * columns[j] * row[j]


class _Round:
    """One round's rows, as deviations from their median in a unit that suits float32, and how far each is clipped."""

    def __init__(self, rows: np.ndarray, context: Context, metric: Whitening, lengths: np.ndarray) -> None:
        members, self.metric = context.members, metric
        #: (n,): each row's place in the group. (N,): each agent's row, or -1.
        self.places, self.sources = np.searchsorted(members, context.agents), np.full(len(members), -1)
        self.sources[self.places] = np.arange(len(rows))
        #: A row that stands in for an absent agent is no evidence of anything.
        self.fresh = context.ages == 0
        self.silent = context.norms == 0

        self.median = geometry.median(rows)
        self.unit = max(geometry.middle(context.norms) or geometry.middle(lengths[0]) or 1.0, 1e-290)
        self.scaled = metric.scaled(rows, self.median, self.unit)
        self.white = metric.whitened(self.scaled)

        sizes, self.lengths = (
            np.array([geometry.norms(self.scaled), geometry.norms(self.white)]),
            _SILENCE_KEPT * lengths,
        )
        latest = np.maximum(sizes * self.unit, self.lengths[:, self.places] * self.silent)
        self.lengths[:, self.places] = latest
        radii = [clip * geometry.middle(each) / self.unit for clip, each in zip(_CLIP, latest, strict=True)]
        self.factors = np.minimum(*map(clipping_factors, sizes, radii))
        #: (2, n): what turns a scaled and a whitened row into evidence, of length 1 at most.
        self.gains = self.factors * self.fresh / np.maximum(radii, 1e-20)[:, None]
        self.has_news = bool(radii[0] > 0 or self.median.any())

    def blended(
        self, old: np.ndarray, kept: float, rows: np.ndarray, factors: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        out = np.empty_like(old)
        _blend(old, kept, rows, self.sources, factors, columns, out)
        return out

    def scores(self, course: np.ndarray) -> np.ndarray:
        """(2, n): each clipped row's standardised inner product with the course, scaled and whitened."""
        scaled = self.metric.scaled(course[None], np.zeros_like(course), geometry.norm(course) or 1.0)
        both = np.concatenate([scaled, self.metric.whitened(self.metric.whitened(scaled))])
        along = geometry.inner_products(both, self.scaled) * self.gains[0]
        along -= along.mean(axis=1, keepdims=True)
        return (
            along * self.fresh / np.maximum(along.std(axis=1, keepdims=True), 1e-6 * geometry.norm(scaled[0]) + 1e-300)
        )


def _remember(old: _Memory, now: _Round, beta: float) -> tuple[_Memory, np.ndarray]:
    """The memory with this round's rows in it, and (N,) weights: for each agent, the least that any test gives it."""
    trails = now.blended(old.trails, _TRAILS_KEPT, now.white, now.gains[1], np.ones(len(old.centre)))
    products, scores, weights = _PRODUCTS_KEPT * old.products, _TRAILS_KEPT * old.scores, np.zeros(len(old.order))
    scores[:, now.places] += now.scores(old.course)
    for committee in np.array_split(old.order, -(-len(old.order) // COMMITTEE)):
        if len(seats := np.flatnonzero(now.sources[committee] >= 0)):
            present = committee[seats]
            own, pairs = now.sources[present], np.ix_(present, seats)
            products[pairs] += geometry.inner_products(now.scaled[own]) * np.outer(*[now.gains[0, own]] * 2)
            tests = [
                weights_by_products(products[pairs]),
                weights_by_products(geometry.inner_products(trails[present])),
            ]
            weights[present] = np.min([*tests, *map(weights_by_score, scores[:, present])], axis=0)
    factors = (1 - beta) * now.unit * now.factors
    new = old._replace(
        centre=beta * old.centre + (1 - beta) * now.median,
        deviations=now.blended(old.deviations, beta, now.scaled, factors, now.metric.scales),
        products=products,
        trails=trails,
        scores=scores,
        lengths=now.lengths,
        heard=old.heard | ((now.sources >= 0) & ~now.silent[now.sources]),
        n_rounds=np.asarray(old.n_rounds + now.has_news),
    )
    return new, weights if weights.any() else 1.0 * (now.sources >= 0)


@options
class History(Rule):
    """A weighted mean of the agents' clipped momentum, without those who move together or push steadily.

    With C the momentum of the coordinate-wise medians and D_i that of agent i's clipped deviations from them, it is
    C + the weighted mean of D, shortened to at most the median length of D. Whatever the weights, a minority therefore
    cannot move it further from the honest agents' mean than twice the diagonal of the box around their updates.

    :param precondition: Return policy gradients whitened. Steps along the few directions in which agents disagree
        most are then shorter, which is where noise and hidden shifts are, and learning is faster along all others.
    """

    precondition: bool = True

    keeps_momentum = True
    may_wait = True

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        (n, d), state, beta = rows.shape, context.state, context.momentum
        if state:
            old, metric = _Memory(*map(state.__getitem__, _Memory._fields)), Whitening.of(state)
        else:
            old, metric = _Memory.empty(len(context.members), d, context), Whitening.plain(d)
        now = _Round(rows, context, metric, old.lengths)
        if beta:  # it spans the time between rare rewards, and starts as a plain mean
            beta = max(beta, min(np.count_nonzero(now.silent) / n, _SILENCE_KEPT))
            beta = min(beta, 1 - 1 / max(float(old.n_rounds) + now.has_news, 1))
        new, weights = _remember(old, now, beta)

        shift = geometry.weighted_sum(weights / weights.sum(), new.deviations)
        reach, length = geometry.middle(geometry.norms(new.deviations)[now.places]), geometry.norm(shift)
        result = new.centre + (shift if length <= reach else shift * (reach / length))
        update = metric.applied(result) if self.precondition and context.are_gradients else result
        weights = weights[now.places]

        if not context.is_probe:
            new = new._replace(course=_COURSE_KEPT * old.course + (1 - _COURSE_KEPT) * result)
            spread = geometry.median(np.abs(new.deviations[now.places]))
            metric = metric.refitted(geometry.scaled(now.scaled, now.gains[1]), weights, spread)
        # Adam turns any update into a full step, and one bad step can reach a policy that never sees a reward again.
        heard = np.count_nonzero(new.heard[now.places]) >= _QUORUM * n
        if not update.any() or (context.momentum and new.n_rounds < _PATIENCE and not heard):
            update, weights = np.zeros(d), np.zeros(n)
        return Outcome(update, weights, new._asdict() | metric._asdict())

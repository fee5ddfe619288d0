"""What the rule `history` remembers of each agent, and the weights that follow from it.

Axes: N agents in the group, n rows, d parameters.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from sb3_frl import geometry
from sb3_frl.aggregators import coalitions
from sb3_frl.aggregators.base import Context
from sb3_frl.aggregators.centres import clipping_factors
from sb3_frl.aggregators.whitening import Whitening
from sb3_frl.kernels.jit import kernel

#: The clipping radii over the median lengths: of the scaled deviations, and of the whitened ones.
_CLIP = (2.0, 1.3)
#: The shares that a round keeps: of the products, of the trails and scores, and of the other running means.
_PRODUCTS_KEPT, _TRAILS_KEPT, _MEANS_KEPT = 0.95, 0.98, 0.8
#: The share of its last length that an agent keeps in a round in which it sends zero.
_LENGTH_KEPT = 0.9
#: The weight that a coalition regains with each reply, once nothing speaks against it any more.
_RECOVERY = 0.04
#: The share of the median agent's squared deviations below which an agent is not compared with others.
_QUIET = 0.05
#: The rounds in which diversity is measured. Before, the metric does not fit yet. Later, attackers who have got in
#: could make the others look diverse, and so stay in.
_SURVEYED = range(15, 36)
#: The most agents that are compared with each other, so that the cost grows with N and not with its square.
COMMITTEE = 128
#: For kernels that write to the state at given places. It may come from a file, with any shapes.
_checked = functools.partial(kernel, boundscheck=True)


class Evidence(NamedTuple):
    #: (N, committee): a running sum of the inner products of whitened deviations, which shows who moves together.
    products: np.ndarray
    #: (N, d) float32: a running sum of whitened deviations, which shows who pushes steadily.
    trails: np.ndarray
    #: (2, N): running sums of the deviations along the course, scaled and whitened.
    scores: np.ndarray
    #: (N,), from 0 to 1: the weights for sending neither a copy nor a huge row, and for not being in a coalition.
    plausibility: np.ndarray
    standing: np.ndarray
    #: (N,): a running mean of the share of each deviation that clipping left.
    unclipped: np.ndarray
    #: (2, N): the lengths of each agent's last deviation, scaled and whitened. They fade while it sends zeros.
    lengths: np.ndarray
    #: (N,): a running mean of whether each agent sent zero. It is 1 until it has sent anything else.
    silence: np.ndarray
    #: (N,): the order in which the agents are dealt to committees.
    order: np.ndarray
    #: (2,): a running mean of how much most agents differ from each other, and the most that it has been. The latter
    #: counts: once the easier sites have learned their task they look alike, and the hardest look like a coalition.
    diversity: np.ndarray
    #: The rounds in which there was anything to learn from.
    n_rounds: np.ndarray

    @classmethod
    def empty(cls, n: int, d: int, context: Context) -> Evidence:
        return cls(
            products=np.zeros((n, min(n, COMMITTEE))),
            trails=np.zeros((n, d), np.float32),
            scores=np.zeros((2, n)),
            plausibility=np.ones(n),
            unclipped=np.ones(n),
            standing=np.ones(n),
            lengths=np.zeros((2, n)),
            silence=np.ones(n),
            order=np.arange(n) if n <= COMMITTEE else context.rng.permutation(n),
            diversity=np.ones(2),
            n_rounds=np.zeros(()),
        )

    def faded(self, places: np.ndarray, silent: np.ndarray | bool, round_: int) -> Evidence:
        """A round later, as far as that follows from who has sent zero."""
        silence = self.silence.copy()
        silence[places] += _newest(round_) * (silent - silence[places])
        return self._replace(lengths=_LENGTH_KEPT * self.lengths, silence=silence)


def _newest(round_: int) -> float:
    """The weight of this round in a running mean."""
    return max(1 - _MEANS_KEPT, 1 / (round_ + 1))


@kernel
def _blend(old: Any, kept: float, rows: Any, sources: Any, factors: Any, columns: Any, out: Any) -> None:
    """out[i] = kept x old[i] + factors[r] x columns x rows[r], where r = sources[i]; without the last if r < 0."""
    for i in range(len(old)):
        row, factor = rows[max(sources[i], 0)], factors[sources[i]] if sources[i] >= 0 else 0.0
        before, after = old[i], out[i]
        for j in range(len(after)):
            after[j] = kept * before[j] + factor * columns[j] * row[j]


def _median_of(rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The chosen rows' median, but no further from that of all rows than half of all rows are."""
    plain = geometry.median(rows)
    if chosen.all():
        return plain
    return plain + shortened(geometry.median(rows[chosen]) - plain, geometry.middle(geometry.distances_to(rows, plain)))


def shortened(vector: np.ndarray, most: float) -> np.ndarray:
    return vector * clipping_factors(geometry.norms(vector[None]), most)


class Deviations:
    """One round's rows, as deviations from their median in a unit that suits float32, and how far each is clipped."""

    def __init__(self, rows: np.ndarray, context: Context, metric: Whitening, old: Evidence) -> None:
        members, self.metric = context.members, metric
        #: (n,): each row's place in the group. (N,): each agent's row, or -1.
        self.places, self.sources = members.searchsorted(context.agents), np.full(len(members), -1)
        self.sources[self.places] = np.arange(len(rows))
        #: A row that stands in for an absent agent is no evidence of anything.
        self.fresh = context.ages == 0
        self.silent = context.norms == 0
        faded = old.faded(self.places, self.silent, context.round)
        self.silence, self.lengths = faded.silence, faded.lengths
        #: The squared share of recent rows that were not zero.
        self.activity = float(1 - self.silence[self.places].sum() / len(rows)) ** 2

        # Whoever is plainly lying has no say in the centre and the radii.
        plausible = old.plausibility[self.places] > 0
        plausible |= not plausible.any()
        self.median = _median_of(rows, plausible)
        self.unit = max(geometry.middle(context.norms) or geometry.middle(old.lengths[0]) or 1.0, 1e-290)
        self.scaled = metric.scaled(rows, self.median, self.unit)
        self.white = metric.whitened(self.scaled)

        self.sizes = np.array([geometry.norms(self.scaled), geometry.norms(self.white)])
        latest = np.maximum(self.sizes * self.unit, self.lengths.take(self.places, 1) * self.silent)
        self.lengths[:, self.places] = latest
        radii = [clip * geometry.middle(each[plausible]) / self.unit for clip, each in zip(_CLIP, latest, strict=True)]
        self.factors = np.minimum(*map(clipping_factors, self.sizes, radii, strict=True))
        #: (2, n): what turns a scaled and a whitened row into evidence, of length 1 at most.
        self.gains = self.factors * self.fresh / np.maximum(radii, 1e-20)[:, None]
        self.unclipped = old.unclipped.copy()
        if 2 * np.count_nonzero(self.silent) < len(rows):  # otherwise any row is long
            change = self.fresh * (self.factors - old.unclipped[self.places])
            self.unclipped[self.places] += _newest(context.round) * change
        self.has_news = bool(radii[0] > 0 or self.median.any())

    def blended(
        self, old: np.ndarray, kept: float, rows: np.ndarray, factors: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        out = np.empty_like(old)
        _blend(old, kept, rows, self.sources, factors, columns, out)
        return out

    def add_scores(self, scores: np.ndarray, course: np.ndarray) -> None:
        """Add to (2, N) each clipped row's standardised inner product with the course, scaled and whitened."""
        scaled = self.metric.scaled(course[None], np.zeros(len(course)), geometry.norm(course) or 1.0)
        both = np.concatenate([scaled, self.metric.whitened(self.metric.whitened(scaled))])
        along = geometry.inner_products(both, self.scaled) * self.gains[0]
        _add_standardised(scores, self.places, along, self.fresh, 1e-6 * geometry.norm(scaled[0]) + 1e-300)


@_checked
def _add_standardised(sums: Any, places: Any, values: Any, fresh: Any, least_deviation: float) -> None:
    for kind in range(len(sums)):
        n, mean, variance = len(places), 0.0, 0.0
        for i in range(n):
            mean += values[kind, i] / n
        for i in range(n):
            variance += (values[kind, i] - mean) * (values[kind, i] - mean) / n
        for i in range(n):
            sums[kind, places[i]] += (values[kind, i] - mean) * fresh[i] / max(math.sqrt(variance), least_deviation)


@_checked
def _add_products(sums: Any, agents: Any, seats: Any, new: Any, gains: Any) -> None:
    """Add to the sums of these agents, who have these seats in one committee. `new` then holds their sums."""
    for i in range(len(agents)):
        for j in range(len(agents)):
            sums[agents[i], seats[j]] = new[i, j] = sums[agents[i], seats[j]] + new[i, j] * (gains[i] * gains[j])


def _evened(energies: np.ndarray, silence: float) -> np.ndarray | float:
    """Where rewards are rare, an agent could otherwise outweigh others just by having something to say more often."""
    if not silence:
        return 1.0
    return np.minimum((1.1 * geometry.middle(energies) + 1e-30) / (energies + 1e-30), 1) ** min(2 * silence, 1)


def _more_diversity(old: Evidence, by_committee: list[float]) -> np.ndarray:
    if not by_committee or int(old.n_rounds) not in _SURVEYED:
        return old.diversity
    mean = _MEANS_KEPT * old.diversity[0] + (1 - _MEANS_KEPT) * geometry.middle(np.array(by_committee))
    return np.array([mean, max(mean, old.diversity[1])])


def weigh(old: Evidence, now: Deviations, course: np.ndarray) -> tuple[Evidence, np.ndarray, np.ndarray]:
    """The evidence with this round's rows in it, (N,) weights, and the (N,) shares of the mean, which sum to 1.

    An agent's weight is the least that any test gives it.

    :param course: A running mean of the rule's results.
    """
    trails = now.blended(old.trails, _TRAILS_KEPT, now.white, now.gains[1], np.ones(len(course)))
    products, scores, weights = _PRODUCTS_KEPT * old.products, _TRAILS_KEPT * old.scores, np.zeros(len(old.order))
    now.add_scores(scores, course)
    # The first rounds' verdicts rest on little, and are revised quickly.
    standing, heard = old.standing.copy(), now.places[now.fresh]
    standing[heard] = np.minimum(standing[heard] + max(_RECOVERY, 1 / (1 + float(old.n_rounds))), 1)
    plausibility, gains = old.plausibility.copy(), now.gains[1] * ~now.silent  # zeros are no copies of each other
    shares, count = np.zeros(len(weights)), -(-len(old.order) // COMMITTEE)
    diversity, diversities = float(old.diversity[1]), []
    for committee in (old.order[index::count] for index in range(count)):
        if not len(seats := (now.sources[committee] >= 0).nonzero()[0]):
            continue
        present = committee[seats]
        own = now.sources[present]
        together = geometry.inner_products(now.white[own])
        _add_products(products, present, seats, together, gains[own])
        energies = together.diagonal()
        plausibility[present] = coalitions.plausibility_of(together, now.unclipped[present])
        weights[present] = shares[present] = plausibility[present]
        # Agents with next to nothing to say are harmless. Compared with them, all others would look like a coalition.
        if (left := (weights[present] > 0) & (energies >= _QUIET * geometry.middle(energies))).any():
            agents, together = present[left], together.compress(left, 0).compress(left, 1)
            steady, lately = coalitions.positions_of(geometry.inner_products(trails[agents]), together)
            diversities.append(coalitions.diversity_of(steady))
            tests = [coalitions.weights_by_position(each, diversity) for each in (steady, lately)]
            standing[agents] = least = functools.reduce(np.minimum, tests, standing[agents])
            tests = [weights[agents], coalitions.weights_by_clipping(now.unclipped[agents])]
            tests += [coalitions.weights_by_score(each[agents]) for each in scores]
            weights[agents] = least = functools.reduce(np.minimum, tests, least)
            evened = least * _evened(energies[left], now.silence[agents].sum() / len(agents))
            shares[agents] = coalitions.levelled(steady, evened, diversity)
    new = old._replace(
        diversity=_more_diversity(old, diversities),
        products=products,
        trails=trails,
        scores=scores,
        plausibility=plausibility,
        standing=standing,
        unclipped=now.unclipped,
        lengths=now.lengths,
        silence=now.silence,
        n_rounds=np.asarray(old.n_rounds + now.has_news),
    )
    if not weights.any():
        weights[:] = shares[:] = now.sources >= 0
    return new, weights, shares / shares.sum()

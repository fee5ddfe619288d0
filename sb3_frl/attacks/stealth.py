"""Attacks on rules with memory: each attacker looks like an honest agent, and only their sum does harm."""

from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from sb3_frl import geometry
from sb3_frl.attacks import search
from sb3_frl.attacks.base import Attack, Claims, View
from sb3_frl.attacks.drift import Direction, steady_goal, times_covariance
from sb3_frl.registry import options

#: The share of a running mean that a round keeps.
_KEPT = 0.8
_SIZES = (1 / 4, 1.0, 4.0)


def _running_mean(view: View, name: str, value: np.ndarray) -> np.ndarray:
    """It takes in one value in each round, however often it is asked for."""
    key = f"{name} in group {view.group}"
    round_, mean = view.state.get(key, (-1, value))
    if round_ != view.round:
        mean = _KEPT * mean + (1 - _KEPT) * value if mean.shape == value.shape else value
        view.state[key] = view.round, mean
    return mean


@options
class HiddenShift(Attack):
    """Keep honest-looking noise, and add one shift that all attackers share.

    The shift is the honest covariance times the goal: of all shifts that get as far, the one that stands out least.

    :param size: How far it gets, in honest deviations along the goal. ``"search"``: the most harmful in each round.
    :param towards: ``"back"``: against the honest agents' recent updates. Or a direction of `Drift`.
    :param noise: ``"own"``: each attacker's honest update. ``"cancelled"``: those, moved so that their mean is the
        honest mean. The shift then takes the place of their mean's noise, and the attackers do not correlate.
    """

    size: PositiveFloat | Literal["search"] = 2.0
    towards: Literal["back"] | Direction = "back"
    noise: Literal["own", "cancelled"] = "own"

    def _goal(self, view: View) -> np.ndarray:
        if self.towards != "back":
            return steady_goal(view, self.towards)
        # Adam divides each coordinate by its typical size, so a small coordinate matters as much as a large one.
        trend, spread = _running_mean(view, "trend", view.honest_mean), _running_mean(view, "spread", view.std)
        return geometry.unit(np.divide(-trend, spread, out=np.zeros_like(trend), where=spread > 0))

    def cover(self, view: View, shift: np.ndarray) -> np.ndarray:
        """(f, d): the rows that the shift is added to."""
        return view.own if self.noise == "own" else view.own - geometry.mean(view.own) + view.honest_mean

    def _shift(self, view: View, goal: np.ndarray) -> np.ndarray:
        pull = times_covariance(view, goal)
        variance = geometry.dot(pull, goal)
        return _running_mean(view, f"shift {self.towards}", pull / np.sqrt(variance) if variance > 0 else pull)

    def forge(self, view: View) -> np.ndarray:
        goal = self._goal(view)
        shift = self._shift(view, goal)
        cover, size = self.cover(view, shift), self.size
        if size == "search":
            size = search.bracket(view, lambda s: cover + s * shift, lambda a: geometry.dot(a, goal), 4.0, _SIZES, 1)
        view.notes["size"] = size
        return cover + size * shift


@options
class HiddenReversal(HiddenShift):
    """Keep honest-looking noise, and add the honest agents' recent updates, reversed.

    :param size: At 1, the attackers cancel the honest agents' progress under plain averaging.
    """

    size: PositiveFloat | Literal["search"] = 1.5

    def _shift(self, view: View, goal: np.ndarray) -> np.ndarray:
        return -view.n / len(view.own) * _running_mean(view, "trend", view.honest_mean)


@options
class Decoy(HiddenShift):
    """Beside the shift, pairs of attackers pull in opposite directions. That cancels, and draws the rule's attention.

    :param decoys: ``"steady"``: each pair keeps a direction of its own, to fill those that the rule looks at.
        ``"spread"``: they scatter along the shift, so that the rule takes it for honest noise.
    """

    decoys: Literal["steady", "spread"] = "steady"

    def cover(self, view: View, shift: np.ndarray) -> np.ndarray:
        rows, n_pairs = super().cover(view, shift).copy(), len(view.own) // 2
        if self.decoys == "steady":
            pulls = 0.5 * view.std * view.lasting_rng("decoys").choice([-1.0, 1.0], (n_pairs, len(shift)))
        else:
            pulls = 6.0 * view.rng.standard_normal((n_pairs, 1)) * shift
        order = np.arange(len(rows)) if self.decoys == "steady" else view.rng.permutation(len(rows))
        rows[order[:n_pairs]] += pulls
        rows[order[n_pairs : 2 * n_pairs]] -= pulls
        return rows


@options
class Frame(HiddenShift):
    """Each attacker copies an honest agent, so that the two look like a coalition, and adds the shift.

    :param victims: ``"fixed"``: the same agents in every round. ``"best"``: those who oppose the shift most.
    """

    victims: Literal["fixed", "best"] = "fixed"

    def cover(self, view: View, shift: np.ndarray) -> np.ndarray:
        rows = view.honest
        if self.victims == "best":
            rows = rows[np.argsort([geometry.dot(row, shift) for row in rows], kind="stable")]
        return np.resize(rows, view.own.shape)


@options
class FalseReports(HiddenShift):
    """Beside the shift, lie about returns and observations, to the same side in all attackers' reports.

    :param lie: ``"high"`` or ``"low"``: returns, means and variances far above or below the truth.
        ``"swing"``: each for ten rounds in turn, which keeps the scaling of the observations moving.
    """

    lie: Literal["high", "low", "swing"] = "swing"

    def misreport(self, claims: Claims, round_: int) -> Claims:
        high = self.lie == "high" or (self.lie == "swing" and round_ // 10 % 2 == 0)
        # The server averages an agent's summaries over its rounds, so each lie must outweigh all earlier ones.
        far = (1e3 if high else -1e3) * 4.0 ** min(round_ // 10, 30)
        means = claims.means + far * np.sqrt(claims.variances)
        returns = claims.returns + far * (1 + np.abs(claims.returns))
        return Claims(returns, means, claims.variances * (far**2 if high else 0))


@options
class AcrossGroups(HiddenShift):
    """Shift only in the bare majority of the groups where the attackers' share is largest, which decides the vote.

    There they push four times as hard wherever they are half of the group. Elsewhere they stay honest and unsuspected.
    """

    def forge(self, view: View) -> np.ndarray:
        ranked = sorted(view.groups, key=lambda other: (-len(other.own) / max(other.n, 1), other.group))
        if not any(other is view for other in ranked[: len(ranked) // 2 + 1]):
            return view.own
        rows = super().forge(view)
        return geometry.mean(view.own + 4 * (rows - view.own)) if 2 * len(view.own) >= view.n else rows

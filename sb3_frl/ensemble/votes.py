"""Votes and their certificates (Fang et al., 2025, Eq. 10-15). Axes: K members, N states, C action components."""

from typing import Any, Literal

import numpy as np

from sb3_frl import geometry
from sb3_frl.kernels.jit import kernel

ContinuousVote = Literal["geometric_median", "mean", "trimmed_mean"]
_NO_MASKS = np.empty((0, 0), bool)


@kernel
def _count(votes: Any, voting: Any, sizes: Any, masks: Any, counts: Any, winners: Any, tolerance: Any) -> None:
    n_members, n_states, n_components = votes.shape
    for state in range(n_states):
        least, first = n_members, 0
        for component in range(n_components):
            size, abstained, x = sizes[component], 0, 0
            for action in range(size):
                counts[action] = 0 if len(masks) == 0 or masks[state, first + action] else -1
            for member in range(n_members):
                if voting[member, state]:
                    counts[votes[member, state, component]] += 1
                else:
                    abstained += 1
            for action in range(size):
                if counts[action] > counts[x]:
                    x = action
            winners[state, component] = x
            for y in range(size):
                if y != x and counts[y] >= 0:
                    least = min(least, (counts[x] - counts[y] - (y < x) - abstained) // 2)
            first += size
        tolerance[state] = max(least, -1)


def majority(
    votes: np.ndarray, voting: np.ndarray, sizes: np.ndarray, masks: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each component's most frequent action (the lowest of a tie), and Theorem 1's n' for the weakest component.

    :param votes: (K, N, C) int64, where component c lies in ``range(sizes[c])``.
    :param voting: (K, N): False where a member abstains. It then counts as an attacker who votes for the
        runner-up, and the tolerance is -1 if such members alone could have changed the result.
    :param masks: (N, sum(sizes)): the actions that can win. No member that votes has another.
    """
    winners, tolerance = np.empty(votes.shape[1:], np.int64), np.empty(votes.shape[1], np.int64)
    masks = _NO_MASKS if masks is None else masks
    _count(votes, voting, sizes, masks, np.empty(max(sizes.tolist()), np.int64), winners, tolerance)
    return winners, tolerance


def centre(actions: np.ndarray, voting: np.ndarray, vote: ContinuousVote, trim: int | None) -> np.ndarray:
    """(N, C): the centre of the (K, N, C) actions of the members that vote, or zero where none does."""
    if not voting.all():
        result = np.zeros(actions.shape[1:])
        for pattern in np.unique(voting, axis=1).T:
            states = (pattern == voting.T).all(axis=1)
            if pattern.any():
                result[states] = centre(actions[pattern][:, states], voting[pattern][:, states], vote, trim)
        return result
    if vote == "geometric_median":
        return geometry.geometric_medians(actions)
    count = 0 if vote == "mean" else min(1 if trim is None else trim, (len(actions) - 1) // 2)
    return geometry.trimmed_mean(np.ascontiguousarray(actions).reshape(len(actions), -1), count).reshape(
        actions.shape[1:]
    )


def radius(actions: np.ndarray, voting: np.ndarray, median: np.ndarray, n_byzantine: int, slack: float) -> np.ndarray:
    """Theorem 2's bound, 2w (K - n') / (K - 2n'), plus Lemma 1's term for a median that is only approximate.

    :param slack: The most by which the solver's summed distance, with or without attackers, exceeds the least.
    """
    n_members = len(actions)
    attackers = n_byzantine + n_members - voting.sum(axis=0)
    offsets = actions - median
    w = np.sqrt(np.where(voting, np.einsum("knc,knc->kn", offsets, offsets), 0).max(axis=0))
    margin = n_members - 2 * attackers
    return np.where(margin > 0, (2 * w * (n_members - attackers) + slack) / np.maximum(margin, 1), np.inf)

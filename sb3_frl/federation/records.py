"""What the server remembers of each agent of a group, and the statistics of it that a minority cannot move.

Medians are over every agent's latest word, and not only over this round's replies, of which liars may be the majority.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_frl.kernels.jit import helper, kernel

#: A claim is plausible within max(6 x the median absolute deviation, a quarter of |median|) of the median.
_DEVIATIONS, _SHARE = 6.0, 0.25
#: The share of a stand-in that is lost in the time that an agent usually waits for its next invitation.
_FADING = 0.25
_MOST_LENGTH = 2.0**31
_LARGEST = float(np.finfo(np.float32).max)


@helper
def _median(values: Any, count: int) -> float:
    """Of the first `count` values, which it reorders. This is Hoare's selection."""
    low, high, middle = 0, count - 1, count // 2
    while low < high:
        pivot, i, j = values[middle], low, high
        while i <= j:
            while values[i] < pivot:
                i += 1
            while pivot < values[j]:
                j -= 1
            if i <= j:
                values[i], values[j] = values[j], values[i]
                i, j = i + 1, j - 1
        low, high = i if j < middle else low, j if middle < i else high
    below = values[0 if count % 2 == 0 else middle]
    for i in range(middle):
        below = max(below, values[i])
    return below / 2 + values[middle] / 2


@helper
def _fence(values: Any, among: Any, spare: Any) -> tuple[float, float]:
    """The median of the chosen values, and how far a plausible one lies from it. NaN unless most are known."""
    count = chosen = 0
    for i in range(len(values)):
        chosen += among[i]
        if among[i] and values[i] == values[i]:
            spare[count] = values[i]
            count += 1
    if 2 * count <= chosen:
        return np.nan, np.nan
    median = _median(spare, count)
    for i in range(count):
        spare[i] = abs(spare[i] - median)
    return median, max(_DEVIATIONS * _median(spare, count), _SHARE * abs(median))


@kernel
def _note_episodes(
    returns: Any, lengths: Any, places: Any, among: Any, mean_return: Any, mean_length: Any, plausible: Any, spare: Any
) -> tuple[float, float]:
    """Store each agent's means, if it has finite ones. An impossible length becomes 0, which marks padding."""
    for i in range(len(places)):
        count, total, steps = 0, 0.0, 0.0
        for j in range(returns.shape[1]):
            if 1 <= lengths[i, j] < _MOST_LENGTH:
                count, total, steps = count + 1, total + returns[i, j], steps + lengths[i, j]
            else:
                lengths[i, j] = 0
        plausible[i] = among[places[i]] and abs(total / count) < np.inf
        if abs(total / count) < np.inf:
            mean_return[places[i]], mean_length[places[i]] = total / count, steps / count
    (reward, reward_reach), (length, length_reach) = (
        _fence(mean_return, among, spare),
        _fence(mean_length, among, spare),
    )
    for i in range(len(places)):
        plausible[i] &= abs(mean_return[places[i]] - reward) <= reward_reach
        plausible[i] &= abs(mean_length[places[i]] - length) <= length_reach
    return reward, length


@kernel
def _count_steps(claims: Any, places: Any, latest: Any, everyone: Any, spare: Any) -> int:
    for i in range(len(places)):
        latest[places[i]] = claims[i]
    (median, reach), total = _fence(latest, everyone, spare), 0
    for claim in claims:
        total += int(claim) if abs(claim - median) <= reach else int(median)
    return total


class Records:
    """Each array has one entry for each agent, in the order of their ids. `places` index them."""

    def __init__(self, n: int, expected_steps: int) -> None:
        #: Totals: replies, invitations that went unanswered, and updates that were screened out.
        self.replies, self.missed, self.screened = np.zeros((3, n), np.int64)
        #: Whether the last invitation went unanswered, and whether the last update was screened out.
        self.down, self.unsound = np.zeros((2, n), bool)
        #: The latest claims. Means are NaN until an episode has ended.
        self.n_steps = np.full(n, float(expected_steps))
        self.mean_return, self.mean_length = np.full((2, n), np.nan)
        #: The rounds between the last reply and the next round.
        self.age = np.ones(n, np.int64)
        #: (n, d): the last sound update; zero before the first. Empty until a round has ended.
        self.rows = np.zeros((n, 0))

    def _last_rows(self) -> np.ndarray:
        """In float32, which halves a saved file."""
        return np.clip(self.rows, -_LARGEST, _LARGEST).astype(np.float32)

    def with_stand_ins(self, rows: np.ndarray, places: np.ndarray, participation: float) -> np.ndarray:
        """A row for every agent. An absent one's is its last times (1 - participation / 4) ** age."""
        if not self.rows.shape[1]:
            everyone = np.zeros((len(self.age), rows.shape[1]))
        else:
            everyone = self._last_rows() * ((1 - _FADING * participation) ** self.age)[:, None]
        everyone[places] = rows
        return everyone

    def note_absent(self, places: list[int]) -> None:
        if places:
            self.missed[places] += 1
            self.down[places] = True

    def note_rows(self, rows: np.ndarray, places: np.ndarray, sound: np.ndarray | None) -> np.ndarray:
        """Take note of the replies. Returns the places of the agents that were screened now, and not last time."""
        chosen = slice(None) if len(places) == len(self.age) else places
        self.replies[chosen] += 1
        self.age += 1
        self.age[chosen], self.down[chosen] = 1, False
        if sound is None and len(places) == len(self.age):
            self.rows, self.unsound[:] = rows, False
            return places[:0]
        sound = np.ones(len(places), bool) if sound is None else sound
        self.rows = self.rows.copy() if self.rows.shape[1] else np.zeros((len(self.age), rows.shape[1]))
        self.rows[places] = np.where(sound[:, None], rows, 0.0)
        newly = places[~sound & ~self.unsound[places]]
        self.screened[places] += ~sound
        self.unsound[places] = ~sound
        return newly

    def count_steps(self, claims: np.ndarray, places: np.ndarray) -> int:
        """The sum of the claims, in which the median takes the place of one that is not plausible."""
        n = len(self.n_steps)
        return _count_steps(claims, places, self.n_steps, np.ones(n, bool), np.empty(n))

    def note_episodes(
        self, returns: np.ndarray, lengths: np.ndarray, places: np.ndarray, among: np.ndarray
    ) -> tuple[float, float, np.ndarray]:
        """The medians of the chosen agents' mean returns and lengths, and which of their replies are plausible.

        The medians are NaN, and no reply is plausible, until more than half of them have told of an episode.
        """
        plausible, spare = np.empty(len(places), bool), np.empty(len(among))
        means = self.mean_return, self.mean_length
        reward, length = _note_episodes(returns, lengths, places, among, *means, plausible, spare)
        return reward, length, plausible

    def state_dict(self) -> dict[str, np.ndarray]:
        return vars(self) | {"rows": self._last_rows()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        for name, own in vars(self).items():
            saved = np.array(state.get(name, own), own.dtype)
            if saved.ndim != own.ndim or len(saved) != len(own):
                raise ValueError(f"The saved records do not fit a group of {len(own)} agents")
            setattr(self, name, saved)

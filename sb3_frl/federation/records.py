"""What the server remembers of each agent of a group, and the statistics of it that a minority cannot move.

Medians are over every agent's latest word, and not only over this round's replies, of which liars may be the majority.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_frl import geometry
from sb3_frl.kernels.jit import kernel

#: A claim is plausible within max(6 x the median absolute deviation, a quarter of |median|) of the median.
_DEVIATIONS, _SHARE = 6.0, 0.25
#: The share of a stand-in that is lost in the time that an agent usually waits for its next invitation.
_FADING = 0.25
_MOST_LENGTH = 2.0**31
_LARGEST = float(np.finfo(np.float32).max)


def _plausible(claims: np.ndarray, everyone: np.ndarray) -> tuple[np.ndarray, float]:
    """Which claims are plausible beside everyone's, and the median."""
    median = geometry.middle(everyone)
    reach = max(_DEVIATIONS * geometry.middle(np.abs(everyone - median)), _SHARE * abs(median))
    return np.abs(claims - median) <= reach, median


@kernel
def _note_episodes(returns: Any, lengths: Any, places: Any, mean_return: Any, mean_length: Any) -> None:
    """Store each agent's means, if it has finite ones. An impossible length becomes 0, which marks padding."""
    for i in range(len(places)):
        count, total, steps = 0, 0.0, 0.0
        for j in range(returns.shape[1]):
            if 1 <= lengths[i, j] < _MOST_LENGTH:
                count, total, steps = count + 1, total + returns[i, j], steps + lengths[i, j]
            else:
                lengths[i, j] = 0
        if count > 0 and abs(total) < np.inf:
            mean_return[places[i]], mean_length[places[i]] = total / count, steps / count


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

    def note_rows(self, rows: np.ndarray, places: np.ndarray, sound: np.ndarray | None) -> np.ndarray:
        """Take note of the replies. Returns the places of the agents that were screened now, and not last time."""
        self.replies[places] += 1
        self.age += 1
        self.age[places] = 1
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

    def count_steps(self, claims: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The claims as they count: the median takes the place of one that is not plausible."""
        self.n_steps[places] = claims
        plausible, median = _plausible(claims, self.n_steps)
        return np.where(plausible, claims, round(median))

    def note_episodes(self, returns: np.ndarray, lengths: np.ndarray, places: np.ndarray) -> None:
        _note_episodes(returns, lengths, places, self.mean_return, self.mean_length)

    def typical(self, among: np.ndarray) -> tuple[float, float, np.ndarray]:
        """The medians of these agents' mean returns and lengths, and which agents' returns are plausible.

        The medians are NaN, and nobody is plausible, until more than half of them have told of an episode.
        """
        known = among & ~np.isnan(self.mean_return)
        if 2 * np.count_nonzero(known) <= np.count_nonzero(among):
            return np.nan, np.nan, np.zeros(len(among), bool)
        plausible, median = _plausible(self.mean_return, self.mean_return[known])
        return median, geometry.middle(self.mean_length[known]), plausible & known

    def state_dict(self) -> dict[str, np.ndarray]:
        return vars(self) | {"rows": self._last_rows()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        for name, own in vars(self).items():
            saved = np.array(state.get(name, own), own.dtype)
            if saved.ndim != own.ndim or len(saved) != len(own):
                raise ValueError(f"The saved records do not fit a group of {len(own)} agents")
            setattr(self, name, saved)

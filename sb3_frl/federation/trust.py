"""How far a group's rule has lately relied on each agent. It only describes: nothing in training reads it.

In a round, use = min(1, a row's share / the mean share), and lead = use - the mean use. Over the rounds in which an
agent replies, its lead is averaged with the weight `_RATE` on the newest. Then
trust = 1 - (the median agent's lead - its own), within 0 and 1.
So a rule that uses few rows, whoever sent them, lowers nobody's trust.
"""

from collections.abc import Mapping

import numpy as np

from sb3_frl import geometry

_RATE = 0.1
#: An agent becomes suspect below the first trust, and stays so until it is above the second.
SUSPECT_BELOW, CLEARED_ABOVE = 0.4, 0.7


class Trust:
    """Each array has one entry for each agent of the group, in the order of their ids."""

    def __init__(self, n: int) -> None:
        self.lead = np.zeros(n)
        #: Whether anything is known of the agent's updates.
        self.rated = np.zeros(n, bool)
        self.suspect = np.zeros(n, bool)
        self.suspect_rounds = np.zeros(n, np.int64)

    @property
    def values(self) -> np.ndarray:
        """From 0 to 1, or NaN for an agent of which nothing is known."""
        trust = np.minimum(np.maximum(self.lead + (1 - geometry.middle(self.lead)), 0), 1)
        return np.where(self.rated, trust, np.nan)

    def note(
        self, shares: np.ndarray | None, screened: np.ndarray, fresh: np.ndarray | slice, places: np.ndarray
    ) -> np.ndarray:
        """Take in a round, and return the places of the agents that have become suspect.

        :param shares: How much each row counted, or None if the rule does not say.
        :param screened: The rows that never reached the rule. They draw trust towards 0.
        :param fresh: The rows that were sent in this round. One that stands in for an absent agent says nothing.
        :param places: The agents of those rows.
        """
        lead, telling = np.zeros(len(screened)), screened
        if shares is None:  # passing the screen is all that speaks for an agent that once did not
            telling = screened.copy()
            telling[fresh] |= self.rated[places]
        elif 0 < (total := (use := np.fmax(shares, 0.0)).sum()) < np.inf:  # a round that uses nobody clears nobody
            use = np.minimum(use * len(use) / total, 1)
            lead, telling = use - use.sum() / len(use), np.ones(len(use), bool)
        if screened.any():
            lead[screened] = geometry.middle(self.lead) - 1
        self.rated[places] |= telling[fresh]
        self.lead[places] += _RATE * telling[fresh] * (lead[fresh] - self.lead[places])
        before = self.suspect
        self.suspect = self.values < np.where(before, CLEARED_ABOVE, SUSPECT_BELOW)
        self.suspect_rounds += self.suspect
        return np.flatnonzero(self.suspect & ~before)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: array.copy() for name, array in vars(self).items()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        for name, own in vars(self).items():
            own[...] = state.get(name, own)

"""One group's replies in one round, checked as they arrive. Axes: m invited agents, d parameters, k features."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_frl.federation.messages import Broadcast, Reply

_MOST_STEPS = 2**40


def _numbers(value: Any, most: int) -> np.ndarray:
    """The value as an array. Raises unless it holds real numbers, and at most `most` along its first axis."""
    if len(value) > most or (array := np.asarray(value)).dtype.kind not in "fiu":
        raise ValueError("not an array of numbers of a permitted size")
    return array


class Inbox:
    """Copies the first well-formed reply of each invited agent into arrays whose size the server chose.

    :param places: Each agent's place in its group.
    """

    def __init__(self, broadcast: Broadcast, places: Mapping[int, int], max_episodes: int) -> None:
        self.broadcast, self._places, m = broadcast, places, len(broadcast.agents)
        #: The index of each invited agent that has not replied.
        self._waiting = {agent: index for index, agent in enumerate(broadcast.agents)}
        self._shapes = broadcast.parameters.shape, (2, broadcast.scaling.shape[-1])
        self._max_episodes = max_episodes
        self.rows, self.n_steps = np.empty((m, len(broadcast.parameters))), np.empty(m)
        self.returns, self.lengths = np.zeros((2, m, max_episodes))
        #: (m, 2, k); NaN where an agent sent none.
        self.moments = np.empty((m, *self._shapes[1]))
        self.moments.fill(np.nan)

    def submit(self, reply: Reply) -> str:
        """Returns "accepted", "late", "unexpected", "duplicate" or "malformed". The reply's numbers are integers."""
        agent, round_, update, n_steps, returns, lengths, moments, _ = reply
        if round_ != self.broadcast.round:
            return "late" if round_ < self.broadcast.round else "unexpected"
        if (index := self._waiting.get(agent)) is None:
            return "duplicate" if agent in self.broadcast.agents else "unexpected"
        try:
            update, moments = _numbers(update, self._shapes[0][0]), _numbers(moments, 2) if len(moments) else None  # type: ignore[assignment]
            returns, lengths = _numbers(returns, self._max_episodes), _numbers(lengths, self._max_episodes)
        except ValueError, TypeError, RuntimeError:
            return "malformed"
        count = len(returns)
        if (
            update.shape != self._shapes[0]
            or (moments is not None and moments.shape != self._shapes[1])
            or not returns.shape == lengths.shape == (count,)
            or not 0 <= n_steps < _MOST_STEPS
        ):
            return "malformed"
        del self._waiting[agent]
        self.rows[index], self.n_steps[index] = update, n_steps
        episodes = index if count == self._max_episodes else (index, slice(count))
        self.returns[episodes], self.lengths[episodes] = returns, lengths
        if moments is not None:
            self.moments[index] = moments
        return "accepted"

    @property
    def missing(self) -> list[int]:
        """The ids of the invited agents that have not replied."""
        return list(self._waiting)

    @property
    def absent(self) -> list[int]:
        """Their places."""
        return [self._places[agent] for agent in self._waiting]

    @property
    def places(self) -> np.ndarray:
        """The places of those that have replied."""
        if not self._waiting and len(self.rows) == len(self._places):
            return np.arange(len(self.rows))
        return np.array([self._places[agent] for agent in self.broadcast.agents if agent not in self._waiting], int)

    def of_replies(self, array: np.ndarray) -> np.ndarray:
        """One of the arrays, without the entries of those that have not replied."""
        return np.delete(array, list(self._waiting.values()), axis=0) if self._waiting else array

"""One group's replies in one round, checked as they arrive. Axes: m invited agents, d parameters, k features."""

from collections.abc import Sized

import numpy as np

from sb3_frl.federation.messages import Broadcast, Reply

_MOST_STEPS = 2**40


def _numbers(value: object, most: int) -> np.ndarray:
    """The value as an array. Raises unless it holds real numbers, and at most `most` along its first axis."""
    if not isinstance(value, np.ndarray) and isinstance(value, Sized) and len(value) <= most:
        value = np.asarray(value)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiu" or len(value) > most:
        raise ValueError("not an array of numbers of a permitted size")
    return value


class Inbox:
    """Copies the first well-formed reply of each invited agent into arrays whose size the server chose."""

    def __init__(self, broadcast: Broadcast, max_episodes: int) -> None:
        self.broadcast, m = broadcast, len(broadcast.agents)
        self._places = {agent: place for place, agent in enumerate(broadcast.agents)}
        self.replied = np.zeros(m, bool)
        self.rows = np.empty((m, len(broadcast.parameters)))
        self.n_steps = np.zeros(m)
        self.returns, self.lengths = np.zeros((2, m, max_episodes))
        #: (m, 2, k); NaN where an agent sent none.
        self.moments = np.full((m, 2, broadcast.scaling.shape[-1]), np.nan)

    def submit(self, reply: Reply) -> str:
        """Returns "accepted", "late", "unexpected", "duplicate" or "malformed". The reply's numbers are integers."""
        if reply.round < self.broadcast.round:
            return "late"
        place = self._places.get(reply.agent)
        if reply.round > self.broadcast.round or place is None:
            return "unexpected"
        if self.replied[place]:
            return "duplicate"
        most = self.returns.shape[1]
        try:
            update, moments = _numbers(reply.update, self.rows.shape[1]), _numbers(reply.moments, 2)
            returns, lengths = _numbers(reply.returns, most), _numbers(reply.lengths, most)
        except (ValueError, TypeError, RuntimeError):
            return "malformed"
        if (
            update.shape != self.rows.shape[1:]
            or moments.shape not in (self.moments.shape[1:], (0,))
            or not returns.shape == lengths.shape == (len(returns),)
            or not 0 <= reply.n_steps < _MOST_STEPS
        ):
            return "malformed"
        self.rows[place], self.n_steps[place], self.replied[place] = update, reply.n_steps, True
        self.returns[place, : len(returns)], self.lengths[place, : len(returns)] = returns, lengths
        if len(moments):
            self.moments[place] = moments
        return "accepted"

    @property
    def missing(self) -> list[int]:
        return [] if self.replied.all() else np.compress(~self.replied, self.broadcast.agents).tolist()

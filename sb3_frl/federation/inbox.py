"""The replies of one round, checked as they arrive."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_frl.federation.messages import Broadcast, Fault, Reply


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    return array if array.dtype.kind in "fiu" and array.ndim == 1 else None


def _well_formed(reply: Reply, shape: tuple[int, ...]) -> Reply | None:
    """A copy of the reply that the sender can no longer change, or None if it is not what a reply must be."""
    update, returns, lengths = _numbers(reply.update), _numbers(reply.returns), _numbers(reply.lengths)
    if update is None or returns is None or lengths is None or update.shape != shape or returns.shape != lengths.shape:
        return None
    if not (0 <= reply.n_steps < 2**40 and np.all((lengths >= 0) & (lengths < 2**31))):
        return None
    numbers = int(reply.agent), int(reply.round)
    return Reply(*numbers, update.astype(np.float64), int(reply.n_steps), returns.copy(), lengths.copy())


class Inbox:
    """Takes the first well-formed reply of each invited agent, and counts the others by reason."""

    def __init__(self, broadcasts: Sequence[Broadcast]) -> None:
        self.broadcasts = list(broadcasts)
        self.replies: dict[int, Reply] = {}
        self.faults: list[Fault] = []
        self.rejected: Counter[str] = Counter()
        self._group_of = {agent: broadcast.group for broadcast in broadcasts for agent in broadcast.agents}

    def submit(self, reply: Reply) -> str:
        """Take a reply from outside. Returns "accepted", "late", "unexpected", "duplicate" or "malformed"."""
        broadcast = self.broadcasts[0]
        if not all(isinstance(number, int | np.integer) for number in (reply.agent, reply.round, reply.n_steps)):
            verdict = "malformed"
        elif reply.round < broadcast.round:
            verdict = "late"
        elif reply.round > broadcast.round or reply.agent not in self._group_of:
            verdict = "unexpected"
        elif reply.agent in self.replies:
            verdict = "duplicate"
        elif (clean := _well_formed(reply, broadcast.parameters.shape)) is None:
            verdict = "malformed"
        else:
            self.accept(clean)
            return "accepted"
        self.rejected[verdict] += 1
        return verdict

    def accept(self, reply: Reply) -> None:
        """Take a reply from one of this process's own agents."""
        self.replies[reply.agent] = reply

    def group_of(self, agent: int) -> int:
        return self._group_of[agent]

    def of_group(self, group: int) -> list[Reply]:
        """The group's replies, in the order of the agents' ids and not of their arrival."""
        return [self.replies[agent] for agent in self.broadcasts[group].agents if agent in self.replies]

    @property
    def missing(self) -> list[int]:
        return sorted(self._group_of.keys() - self.replies.keys())

"""How long a round waits for a site, counted from when more than half of the sites have replied.

allowance = 3 x the median of the sites' latest times for a task + 0.1 s + the site's reserve

The reserve lets a site restart without missing a round. It starts at 30 s, is used up by waiting, and grows back by
5% of the time that passes. So a minority cannot slow training by more than a fixed factor, whatever it does.
"""

import statistics
from collections import defaultdict
from collections.abc import Mapping

_FACTOR, _JITTER, _REFILL = 3.0, 0.1, 0.05
RESERVE_SECONDS = 30.0


class Deadlines:
    def __init__(self) -> None:
        #: By agent: the seconds from taking its latest task to its result, late or not.
        self.durations: dict[int, float] = {}
        self._reserves: defaultdict[int, float] = defaultdict(lambda: RESERVE_SECONDS)

    def _free(self) -> float:
        return _FACTOR * statistics.median(self.durations.values() or [0.0]) + _JITTER

    def allowance(self, agents: set[int]) -> float:
        """The longest that any of these agents is waited for."""
        return self._free() + max(self._reserves[agent] for agent in agents)

    def settle(self, waits: Mapping[int, float], round_seconds: float) -> None:
        """:param waits: For each agent, how long it kept the others waiting."""
        free = self._free()
        for agent, wait in waits.items():
            left = max(self._reserves[agent] - max(wait - free, 0.0), 0.0)
            self._reserves[agent] = min(left + _REFILL * round_seconds, RESERVE_SECONDS)

"""One group's observation statistics, from summaries that a minority may have made up.

Each agent's summaries are averaged over its rounds. For each feature, over the agents:
shift = median(mean), and gain = 1 / sqrt(median(variance + (mean - shift)^2)).
The medians are taken anew in each round, so a lie leaves no trace once it is outvoted.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_frl import geometry
from sb3_frl.federation.steps import Learner
from sb3_frl.kernels.jit import kernel

CLIP = 10.0
#: The least deviation: float32 tells nothing finer apart. A constant feature is 0 at its value, and +-CLIP elsewhere.
_RELATIVE_FLOOR, _ABSOLUTE_FLOOR = 1e-6, 1e-30
_LARGEST = float(np.finfo(np.float32).max)


@kernel
def _merge(moments: Any, places: Any, counts: Any, means: Any, variances: Any) -> None:
    """Add each agent's summary to its running mean and variance, unless no observations could have given it."""
    for i in range(len(places)):
        place, possible = places[i], True
        for j in range(moments.shape[2]):
            possible &= abs(moments[i, 0, j]) < _LARGEST and 0 <= moments[i, 1, j] < _LARGEST**2
        if possible:
            counts[place] += 1
            share = 1 / counts[place]
            for j in range(moments.shape[2]):
                gap = moments[i, 0, j] - means[place, j]
                means[place, j] += share * gap
                variances[place, j] += share * (moments[i, 1, j] - variances[place, j] + (1 - share) * gap * gap)


class ObservationStatistics:
    """Axes: n agents, k features."""

    def __init__(self, n: int, learner: Learner) -> None:
        self._learner = learner
        #: (3, k): the policy's scaling, as it was when this object last saw it.
        self.scaling = learner.scaling()[0]
        self.counts = np.zeros(n)
        self.means, self.variances = np.zeros((2, n, self.scaling.shape[-1]))

    def _most_report(self, replied: np.ndarray) -> bool:
        """Whether more than half of the agents that have ever replied send summaries."""
        return bool(2 * np.count_nonzero(self.counts) > np.count_nonzero(replied))

    def to_broadcast(self, first_round: bool, replied: np.ndarray) -> np.ndarray:
        """The policy's scaling. While the first summaries come in, the gain is 0, so that units never matter."""
        scaling, n_rounds = self._learner.scaling()
        if len(scaling) and not n_rounds and (first_round or self._most_report(replied)):
            scaling[1] = 0
        return scaling

    def update(self, moments: np.ndarray, places: np.ndarray, replied: np.ndarray, wait: bool) -> None:
        """Take in (replies, 2, k) summaries, and set the policy's scaling.

        :param replied: (n,): each agent's number of replies.
        :param wait: Leave the scaling as it is until more than half of all agents have sent a summary.
        """
        if not len(self.scaling):
            return
        scaling, n_rounds = self._learner.scaling()
        if n_rounds == np.inf:
            return
        if scaling.tobytes() != self.scaling.tobytes():  # the policy is the truth, and someone has set it
            self.counts[:], self.means[:] = n_rounds, scaling[0]
            self.variances[:] = np.maximum(scaling[1], _ABSOLUTE_FLOOR, dtype=np.float64) ** -2
        _merge(moments, places, self.counts, self.means, self.variances)
        heard = self.counts > 0
        if 2 * np.count_nonzero(heard) > len(heard) or (not wait and self._most_report(replied)):
            means = self.means[heard]
            scaling[0] = shift = geometry.median(means)
            deviation = np.sqrt(geometry.median(self.variances[heard] + np.square(means - shift)))
            scaling[1] = 1 / np.maximum(deviation, _RELATIVE_FLOOR * np.abs(shift) + _ABSOLUTE_FLOOR)
            scaling[2] = scaling[2] if n_rounds else CLIP
            self._learner.set_scaling(scaling, geometry.middle(self.counts[heard]))
        self.scaling = scaling

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"scaling": self.scaling, "counts": self.counts, "means": self.means, "variances": self.variances}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        for name, own in self.state_dict().items():
            own[...] = state.get(name, own)

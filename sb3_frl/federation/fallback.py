"""Going back to the best parameters when most agents report that they have become worse.

Each agent is compared with itself, so that sites may differ: z = (its mean return now - that at the best parameters)
/ the standard error of that difference. Only the median z counts, which a minority cannot move past the honest ones.
"""

import math
from collections.abc import Mapping

import numpy as np

from sb3_frl import geometry
from sb3_frl.federation.inbox import Inbox
from sb3_frl.federation.steps import Learner

#: The rounds that are judged together, and the fewest episodes that give an agent a standard error.
_ROUNDS, _EPISODES = 5, 4
#: The median z from which parameters are the new best.
_BETTER = 1.0
_LEAST_SHARE = 1 / 8


def _sums(inbox: Inbox) -> np.ndarray:
    """(3, m): each invited agent's number of episodes, and the sums of their returns and of the squares of those."""
    real = (inbox.lengths >= 1) & (np.abs(inbox.returns) < 1e100)
    returns = np.where(real, inbox.returns, 0.0)
    return np.array([real.sum(axis=1), returns.sum(axis=1), np.square(returns).sum(axis=1)])


def _median_z(now: np.ndarray, best: np.ndarray) -> float:
    """An agent with too few episodes counts as 0."""
    counts, totals, squares = np.stack([now, best], axis=1)
    known = (counts >= _EPISODES).all(axis=0)
    counts = np.maximum(counts, 2)
    means = totals / counts
    variances, rounding = (squares / counts - means**2) * counts / (counts - 1), 1e-12 * means**2 + 1e-100
    # A collapse scatters the returns, and must not pass for noise because of that.
    variances[0] = np.where(variances[1] > rounding[1], np.minimum(variances[0], 4 * variances[1]), variances[0])
    errors = np.sqrt((np.maximum(variances, rounding) / counts).sum(axis=0))
    return geometry.middle(known * (means[0] - means[1]) / errors)


class Fallback:
    """One group's best parameters, and what its agents reported of them. Axes: n agents, d parameters."""

    def __init__(self, agents: np.ndarray) -> None:
        self._agents = agents
        self._forget()

    def _forget(self) -> None:
        #: (3, n): the sums of the rounds that are being judged, and those of the best parameters.
        self.sums, self.best_sums = np.zeros((2, 3, len(self._agents)))
        #: (rounds, d): the parameters of those rounds.
        self.recent = np.zeros((0, 0), np.float32)
        #: The best parameters, and their scaling of the observations. Empty until there are any.
        self.best = self.best_scaling = np.zeros(0, np.float32)
        #: The parameters as the last round left them, and whether it went back to them.
        self.left, self.went_back = np.zeros(0, np.float32), False
        #: The share of a step that is taken. Going back halves it, and each new best doubles it again.
        self.share = 1.0

    def review(self, inbox: Inbox, learner: Learner) -> bool:
        """Judge the broadcast parameters, after the round's step. Returns whether it went back in place of that."""
        sent = inbox.broadcast
        if not np.array_equal(sent.parameters, self.left):  # someone has set them
            self._forget()
        self.sums[:, np.searchsorted(self._agents, sent.agents)] += _sums(inbox)
        self.recent = np.concatenate([self.recent.reshape(-1, len(sent.parameters)), [sent.parameters]])
        z = _median_z(self.sums, self.best_sums)
        worse = z < -1.8 - 2.5 / math.sqrt(len(self._agents))
        if worse and self.went_back:  # the best parameters themselves score less, so the task has changed
            self._forget()
            worse = False
        elif worse:
            self.share = max(self.share / 2, _LEAST_SHARE)
            learner.set_parameters(self.best)
            if len(self.best_scaling):
                learner.set_scaling(self.best_scaling, learner.scaling()[1])
        elif self.share < 1:
            learner.set_parameters(sent.parameters + self.share * (learner.parameters() - sent.parameters))
        if len(self.recent) == _ROUNDS and not worse and (z > _BETTER or not len(self.best)):
            self.best, self.best_scaling, self.best_sums = self.recent.mean(axis=0), sent.scaling, self.sums
            self.share = min(2 * self.share, 1.0)
        if worse or len(self.recent) == _ROUNDS:
            self.sums, self.recent = np.zeros_like(self.sums), self.recent[:0]
        self.left, self.went_back = learner.parameters(), worse
        return worse

    def state_dict(self) -> dict[str, np.ndarray | float]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state: Mapping[str, np.ndarray | float]) -> None:
        self._forget()
        vars(self).update({name: state[name] for name in self.state_dict().keys() & state.keys()})

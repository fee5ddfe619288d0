"""Agent momentum: each agent sends beta times its last message plus 1 - beta times its new update."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_frl.federation.messages import Reply
from sb3_frl.kernels.jit import kernel

Beta = float | Callable[[int], float]


@kernel
def _blend(last: Any, update: Any, beta: float, message: Any) -> None:
    finite = True
    for j in range(len(message)):
        message[j] = beta * last[j] + (1 - beta) * update[j]
        finite &= abs(message[j]) < np.inf
    if finite:  # or one bad round would silence the agent for good
        for j in range(len(message)):
            last[j] = message[j]


class Momentum:
    """Kept beside the model and not in the workers, so that it is saved and outlives an agent's restart.

    :param beta: A number, or a function of the round.
    """

    def __init__(self, beta: Beta, n_agents: int) -> None:
        self._beta = beta
        self.last = np.zeros((n_agents if beta else 0, 0), np.float32)

    def fit(self, size: int) -> None:
        """Start from zero, unless the last messages have this size."""
        if self.last.shape[1] != size:
            self.last = np.zeros((len(self.last), size), np.float32)

    def __call__(self, reply: Reply) -> Reply:
        if not self._beta:
            return reply
        beta = self._beta(reply.round) if callable(self._beta) else self._beta
        message = np.empty(len(reply.update), np.float32)
        _blend(self.last[reply.agent], reply.update, beta, message)
        return Reply(reply.agent, reply.round, message, *reply[3:])

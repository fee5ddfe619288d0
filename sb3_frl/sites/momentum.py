"""Agent momentum: each agent sends beta times its last message plus 1 - beta times its new update."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_frl.federation.messages import Reply
from sb3_frl.kernels.jit import kernel


@kernel
def _blend(last: Any, update: Any, beta: float, message: Any) -> bool:
    finite = True
    for j in range(len(message)):
        message[j] = beta * last[j] + (1 - beta) * update[j]
        finite &= abs(message[j]) < np.inf
    return finite


class Momentum:
    """Kept outside the workers, so that it is saved and outlives an agent's restart.

    :param beta: A function of the round.
    """

    def __init__(self, beta: Callable[[int], float]) -> None:
        self._beta = beta
        #: Each agent's last message. Zero before its first.
        self.last: dict[int, np.ndarray] = {}
        self._unconfirmed: dict[int, np.ndarray] = {}

    def blend(self, replies: list[Reply]) -> list[Reply]:
        """The messages to send. They count as sent only after `confirm`, so that a failed round leaves no trace."""
        self._unconfirmed, messages = {}, []
        betas = {round_: self._beta(round_) for round_ in {reply.round for reply in replies}}
        if not any(betas.values()):
            return replies
        for agent, round_, update, n_steps, returns, lengths, moments, metrics in replies:
            message, last = np.empty(len(update), np.float32), self.last.get(agent)
            if _blend(np.zeros_like(message) if last is None else last, update, betas[round_], message):
                self._unconfirmed[agent] = message  # only if finite, or one bad round would silence the agent for good
            messages.append(Reply(agent, round_, message, n_steps, returns, lengths, moments, metrics))
        return messages

    def confirm(self) -> None:
        self.last |= self._unconfirmed

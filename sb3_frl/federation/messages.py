"""All that crosses between the server and its agents."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sb3_frl.frozen import FrozenDict

#: By name: one number, or an array with an entry for each episode.
Metrics = Mapping[str, float | np.ndarray]

_NOTHING = np.empty(0, np.float32)
_NO_METRICS: Metrics = FrozenDict()


class Broadcast(NamedTuple):
    """What the server sends to the agents of one group."""

    round: int
    group: int
    #: The agents that are asked to reply.
    agents: tuple[int, ...]
    #: (d,) float32: the parameters that learn, flat and in the order of ``policy.parameters()``.
    parameters: np.ndarray
    #: The policy's frozen parameters and buffers, flat. Usually empty.
    constants: np.ndarray = _NOTHING
    #: Episodes to play.
    batch_size: int = 1
    #: SB3's ``progress_remaining`` at the start and the end of the round.
    progress: tuple[float, float] = (1.0, 1.0)
    #: (3, k) float32: the shift, gain and clip of each of the k features that the policy normalises. May be empty.
    scaling: np.ndarray = _NOTHING


class Reply(NamedTuple):
    """What an agent sends back. Any of it may be false, so all of it passes through a robust statistic."""

    agent: int
    round: int
    #: (d,): points uphill.
    update: np.ndarray
    n_steps: int = 0
    #: One entry for each episode. An entry of length 0 is padding, which keeps the message's size fixed.
    returns: np.ndarray = _NOTHING
    lengths: np.ndarray = _NOTHING
    #: (2, k): the mean and the variance of each feature in this round, if the broadcast had a scaling.
    moments: np.ndarray = _NOTHING
    #: For logs and callbacks only: losses by their tags, and values from ``info`` in the order of `returns`.
    metrics: Metrics = _NO_METRICS


class Fault(NamedTuple):
    """Why an agent did not reply."""

    agent: int
    cause: str
    traceback: str = ""


class Scaling(NamedTuple):
    """The network's input is clip((observation - shift) x gain, -clip, clip)."""

    shift: np.ndarray
    gain: np.ndarray
    clip: float

    @classmethod
    def of(cls, broadcast: Broadcast) -> Scaling | None:
        rows = broadcast.scaling
        return cls(rows[0], rows[1], float(rows[2, 0])) if len(rows) else None

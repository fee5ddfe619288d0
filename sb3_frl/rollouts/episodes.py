"""What an engine does. Every estimator is a weighted sum of grad log pi: the engine plays and sums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import numpy as np

from sb3_frl import limits
from sb3_frl.attacks.poison import Poison
from sb3_frl.federation.messages import Broadcast, Scaling
from sb3_frl.kernels.simd import LANES


def padded(count: int) -> int:
    return -(-count // LANES) * LANES


@dataclass
class Episodes:
    """The episodes of some agents. Axes: T time, E episodes (`batch_size` for each agent in turn, then padding)."""

    agents: Sequence[int]
    batch_size: int
    #: Flat float32: a (T, E) array and a spare vector. It holds rewards until an estimator turns them into weights.
    buffer: np.ndarray
    #: float32: E lengths and a spare vector.
    lengths: np.ndarray
    #: The returns to report, one for each real episode.
    returns: np.ndarray
    n_times: int
    width: int
    #: Observations and actions, in the engine's own layout.
    tape: Any
    #: (agents, 2, k): the mean and variance of each feature that the policy normalises, if it does.
    moments: np.ndarray | None = None
    #: By episode: the numbers from its last ``info`` that are logged, where it has any.
    infos: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    #: The factor on the policy's saturation in the objective, which the estimator decides.
    penalty: float = 0.0

    @property
    def values(self) -> np.ndarray:
        """The (T, E) view of `buffer`."""
        return self.buffer[: self.n_times * self.width].reshape(self.n_times, self.width)

    def by_agent(self, per_episode: np.ndarray) -> np.ndarray:
        return per_episode[: len(self.agents) * self.batch_size].reshape(-1, self.batch_size)

    def alive(self) -> np.ndarray:
        """(T, E): which steps took place."""
        return np.arange(self.n_times, dtype=np.float32)[:, None] < self.lengths[: self.width]


class EnvError(Exception):
    """One agent's environment raised. The cause is chained."""

    def __init__(self, agent: int) -> None:
        super().__init__(agent)
        self.agent = agent


def refuse_endless(agent: int, everywhere: bool) -> NoReturn:
    """An episode goes on and on. That is the agent's fault, unless all agents have its env."""
    error = ValueError(
        f"An episode has not ended after {limits.ENDLESS_EPISODE:,} steps, and the env has no time limit. "
        "FedPG learns from whole episodes: pass horizon=<the most steps of one>, or wrap the env in TimeLimit"
    )
    if everywhere:
        raise error
    raise EnvError(agent) from error


class Engine(Protocol):
    def play(
        self,
        broadcast: Broadcast,
        agents: Sequence[int],
        key: int,
        poisons: Mapping[int, Poison],
        scaling: Scaling | None,
    ) -> Episodes:
        """Play each agent's episodes, which depend on nothing but the broadcast, `key` and the agent's id.

        An engine poisons observations and actions, and not rewards. The result is valid until this thread plays again.
        """

    def gradients(self, parameters: np.ndarray, episodes: Episodes) -> np.ndarray:
        """(agents, d): the gradient of each agent's sum of weight x log pi - penalty x |weight| x saturation."""

    def log_probs(self, candidates: Sequence[np.ndarray], episodes: Episodes) -> np.ndarray:
        """For each set of parameters: log pi of the steps, up to a constant, in the order of ``values[alive()]``."""

    def agents_per_block(self, batch_size: int) -> int:
        """How many agents are best played together."""

    def warm_up(self) -> None:
        """Run the network once, so that all that it needs is loaded."""

    def close(self) -> None: ...

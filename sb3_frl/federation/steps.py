"""Server steps: how a group's aggregate changes its parameters."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Protocol

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from sb3_frl import rng
from sb3_frl.aggregators.pipeline import Aggregate
from sb3_frl.attacks.base import Replica
from sb3_frl.federation.messages import Broadcast
from sb3_frl.registry import Registry, options


class Learner(Protocol):
    """A group's policy on the server: its parameters, their optimiser, and its observation scaling."""

    def parameters(self) -> np.ndarray: ...

    def set_parameters(self, parameters: np.ndarray) -> None: ...

    def constants(self) -> np.ndarray: ...

    def scaling(self) -> tuple[np.ndarray, float]:
        """As `Broadcast.scaling`, and the number of rounds that it is based on."""

    def set_scaling(self, scaling: np.ndarray, n_rounds: float) -> None: ...

    def ascend(self, direction: np.ndarray, broadcast: Broadcast, share: float = 1.0) -> bool:
        """Step at a share of this round's rate. If anything would not be finite, change nothing and return False."""

    def replica(self, broadcast: Broadcast) -> Replica: ...


class Correction(NamedTuple):
    """Two gradients from the same episodes, which the server played at the current parameters."""

    current: np.ndarray
    #: At the round's first parameters, importance-weighted.
    start: np.ndarray
    mean_ratio: float
    n_steps: int


class ServerAgent(Protocol):
    """The server's own access to an environment."""

    def update(self, broadcast: Broadcast) -> tuple[np.ndarray, int]:
        """What an honest agent would send, and the env steps that it took."""

    def correction(self, current: Broadcast, start: np.ndarray, draw: int, per_episode: bool) -> Correction: ...

    def play(self, broadcast: Broadcast, purpose: str) -> tuple[float, int]:
        """The mean return of `batch_size` episodes with the broadcast's parameters, and the env steps that it took."""


@dataclass
class StepReport:
    #: Optimiser steps taken, and those skipped because they would have made parameters non-finite.
    taken: int = 0
    skipped: int = 0
    #: Env steps of the server.
    n_steps: int = 0
    #: Whether the group went back to its best parameters.
    went_back: bool = False

    def count(self, succeeded: bool) -> None:
        self.taken += succeeded
        self.skipped += not succeeded


@options
class Plain:
    """One optimiser step along the aggregate."""

    needs_env: ClassVar[bool] = False
    falls_back: ClassVar[bool] = False

    def __call__(
        self, learner: Learner, aggregate: Aggregate, broadcast: Broadcast, server: ServerAgent, key: int
    ) -> StepReport:
        report = StepReport()
        if aggregate.uses_any_row:
            report.count(learner.ascend(aggregate.update, broadcast, aggregate.step))
        return report


@options
class Guarded(Plain):
    """`Plain`, and back to the best parameters whenever most agents report clearly lower returns than with those."""

    falls_back = True


@options
class Scsg(Plain):
    """A geometric number of steps along g(current) - g_weighted(start) + aggregate (Fan et al., 2021).

    :param batch_size: b, the episodes that the server plays for each step.
    :param ratio: Importance ratios for each ``"step"``, as in Fan's code, or for each whole ``"episode"``.
    :param max_drift: Stop, before stepping, once the mean per-step ratio is further than this from 1.
    """

    needs_env = True

    batch_size: PositiveInt = 4
    ratio: Literal["step", "episode"] = "step"
    max_drift: PositiveFloat | None = 0.005

    def _count(self, broadcast: Broadcast, key: int) -> int:
        return int(rng.generator(key).geometric(self.batch_size / (broadcast.batch_size + self.batch_size)))

    def __call__(
        self, learner: Learner, aggregate: Aggregate, broadcast: Broadcast, server: ServerAgent, key: int
    ) -> StepReport:
        report = StepReport()
        for draw in range(self._count(broadcast, key)):
            current = broadcast._replace(parameters=learner.parameters(), batch_size=self.batch_size)
            correction = server.correction(current, broadcast.parameters, draw, self.ratio == "episode")
            report.n_steps += correction.n_steps
            if not aggregate.uses_any_row:
                direction = correction.current
            elif self.max_drift is None or abs(correction.mean_ratio - 1) <= self.max_drift:
                direction = correction.current - correction.start + aggregate.update
            else:
                break
            report.count(learner.ascend(direction, broadcast, aggregate.step))
        return report


@options
class Svrpg(Scsg):
    """The same steps, a fixed number of times (Papini et al., 2018)."""

    n_steps: PositiveInt = 3

    def _count(self, broadcast: Broadcast, key: int) -> int:
        return self.n_steps


SERVER_STEPS: Registry[Plain] = Registry(
    "server_step", {"plain": Plain, "guarded": Guarded, "scsg": Scsg, "svrpg": Svrpg}
)

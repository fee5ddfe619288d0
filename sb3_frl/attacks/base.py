"""What an attacker sees, and what an attack is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from sb3_frl import geometry, rng
from sb3_frl.attacks.poison import Poison

if TYPE_CHECKING:
    from stable_baselines3.common.policies import BasePolicy
    from torch import Tensor


class Replica(Protocol):
    """A private torch policy with the broadcast parameters."""

    @property
    def policy(self) -> BasePolicy: ...

    @property
    def scaling(self) -> np.ndarray: ...

    def gradient(self, loss: Tensor) -> np.ndarray:
        """(d,): the gradient of a loss that was computed with `policy`, laid out like an update."""


@dataclass
class View:
    """One group in one round, as its attackers see it. An attack must not change these arrays."""

    #: (f, d): the updates that the attackers would send if they were honest.
    own: np.ndarray
    #: (k, d): every update that they know, their own included.
    known: np.ndarray
    #: The known updates of honest agents; with partial knowledge, the attackers' own.
    honest: np.ndarray
    #: The number of updates that the group sends.
    n: int
    #: The aggregate if the attackers sent the given row, or (f, d) rows; with None, if they were honest.
    oracle: Callable[[np.ndarray | None], np.ndarray]
    #: The parameters that the server broadcast.
    parameters: np.ndarray
    round: int
    group: int
    #: (f,): the ids of the agents behind `own`.
    attackers: np.ndarray
    #: The views of all groups that take part in this round, this one included. Some may have no attackers.
    groups: Sequence[View]
    #: The attack's own dict, for all groups. It lasts for one run, and is saved with the model.
    state: dict[str, Any]
    #: The key of this round's random draws.
    key: int
    #: A key that stays the same from round to round.
    lasting_key: int
    partial: bool
    _replicate: Callable[[], Replica]
    #: Numbers to log under ``attack/``.
    notes: dict[str, float] = field(default_factory=dict)

    @cached_property
    def rng(self) -> np.random.Generator:
        return rng.generator(self.key)

    def lasting_rng(self, *purpose: str) -> np.random.Generator:
        """A new generator that draws the same in every round."""
        return rng.generator(self.lasting_key, *purpose)

    @cached_property
    def _replica(self) -> Replica:
        return self._replicate()

    @property
    def policy(self) -> BasePolicy:
        """A private torch policy with the broadcast parameters."""
        return self._replica.policy

    @property
    def scaling(self) -> np.ndarray:
        """(3, k): the shift, gain and clip with which `policy` normalises observations. Empty if it does not."""
        return self._replica.scaling

    def gradient(self, loss: Tensor) -> np.ndarray:
        """(d,): the gradient of a loss that was computed with `policy`. Send its negative to lower the loss."""
        return self._replica.gradient(loss)

    @cached_property
    def mean(self) -> np.ndarray:
        return geometry.mean(self.known)

    @cached_property
    def std(self) -> np.ndarray:
        return np.sqrt(geometry.mean(np.square(self.known - self.mean)))

    @cached_property
    def honest_mean(self) -> np.ndarray:
        return geometry.mean(self.honest)

    @cached_property
    def before(self) -> np.ndarray:
        """The aggregate with no attack."""
        return self.oracle(None)

    @cached_property
    def scale(self) -> float:
        """The median norm of the known updates, or the largest if most are zero."""
        norms = geometry.norms(self.known)
        return geometry.middle(norms) or float(norms.max())


class Claims(NamedTuple):
    """What f attackers report beside their updates."""

    #: (f, episodes)
    returns: np.ndarray
    #: (f, k): of each feature of their observations. k is 0 unless the policy normalises them.
    means: np.ndarray
    variances: np.ndarray


class Attack:
    """Define `forge` or `misreport`, set `poison`, or any of them together."""

    #: How the attackers corrupt their experience, if they do.
    poison: Poison | None = None

    def forge(self, view: View) -> np.ndarray:
        """The (d,) row that all attackers send, or (f, d) rows, one each."""
        return view.own

    def misreport(self, claims: Claims, round_: int) -> Claims:
        """What the attackers report in place of these true claims."""
        return claims


class FunctionAttack(Attack):
    """A plain ``View -> rows`` callable."""

    def __init__(self, function: Callable[[View], np.ndarray], keywords: list[str]) -> None:
        self._function = function

    def forge(self, view: View) -> np.ndarray:
        return self._function(view)

"""What an attacker sees, and what an attack is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from sb3_frl import geometry, rng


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
    #: The key of this round's random draws.
    key: int = 0
    #: A key that stays the same from round to round.
    lasting_key: int = 0
    partial: bool = False
    #: Numbers to log under ``attack/``.
    notes: dict[str, float] = field(default_factory=dict)

    @cached_property
    def rng(self) -> np.random.Generator:
        return rng.generator(self.key)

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


class Attack:
    #: How the attackers misbehave while they collect experience, if they do.
    conduct: ClassVar[str | None] = None

    def forge(self, view: View) -> np.ndarray:
        """The (d,) row that all attackers send, or (f, d) rows, one each."""
        return view.own


class CustomAttack(Attack):
    """A user's ``View -> rows`` callable."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self.function, self.options = function, options

    def forge(self, view: View) -> np.ndarray:
        rows = np.asarray(self.function(view, **self.options), dtype=np.float64)
        if rows.shape not in (view.own.shape, view.own.shape[1:]):
            raise ValueError(f"The attack must return shape {view.own.shape[1:]} or {view.own.shape}, not {rows.shape}")
        return rows

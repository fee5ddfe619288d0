"""What a rule is given and what it returns. Rules are pure: state and a random key go in, new state comes out."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sb3_frl.registry import keywords


class Context(NamedTuple):
    """Everything but the rows."""

    #: c, the number of bad rows to allow for. Never more than the rule tolerates.
    max_byzantine: int = 0
    #: The key of the rule's random draws.
    key: int = 0
    #: What the rule returned as its state a round ago.
    state: np.ndarray | None = None
    #: B, the episodes behind each row.
    batch_size: int = 1
    #: The update that the server computed itself, for rules that ask for it.
    server_update: np.ndarray | None = None


class Outcome(NamedTuple):
    update: np.ndarray
    #: For a rule that keeps or drops whole rows, which it kept.
    kept: np.ndarray | None = None
    state: np.ndarray | None = None


class Rule:
    """Turns n finite rows into one."""

    needs_server_update: ClassVar[bool] = False

    def tolerates(self, n: int) -> int:
        """The most bad rows among n that the rule is defined for."""
        return (n - 1) // 2

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        raise NotImplementedError


class PreAggregator:
    """Turns rows into rows that are easier for a rule."""

    #: Whether output row i still stands for agent i alone.
    keeps_identity: ClassVar[bool] = False

    def rows_out(self, n: int) -> int:
        return n

    def __call__(self, rows: np.ndarray, norms: np.ndarray, context: Context) -> np.ndarray:
        raise NotImplementedError


class CustomRule(Rule):
    """A user's ``(n, d) -> (d,)`` callable. It gets a copy, and `max_byzantine` if it has that parameter."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self.function, self.options = function, options
        self._wants_count = "max_byzantine" in keywords(function)

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        count = {"max_byzantine": context.max_byzantine} if self._wants_count else {}
        update = np.array(self.function(rows.copy(), **self.options, **count), dtype=np.float64)
        if update.shape != rows.shape[1:]:
            raise ValueError(f"The aggregator must return one row of shape {rows.shape[1:]}, not shape {update.shape}")
        return Outcome(update)

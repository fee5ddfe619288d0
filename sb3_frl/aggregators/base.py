"""What a rule is given and what it returns. Rules are pure: state and a random key go in, new state comes out.

Axes: n rows, d parameters.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from sb3_frl import geometry, rng

#: What a stage keeps from round to round.
State = dict[str, np.ndarray]


class Play(Protocol):
    def __call__(self, parameters: np.ndarray, n_episodes: int) -> float:
        """The mean return of episodes in the server's env."""


@dataclass(frozen=True)
class Round:
    """What the server knows of one group's round, besides the rows."""

    number: int = 0
    group: int = 0
    #: (n,): the id behind each row. By default 0, 1, ...
    agents: np.ndarray | None = None
    #: (n,): the rounds since each row was sent. By default 0.
    ages: np.ndarray | None = None
    #: (d,): the parameters that were broadcast.
    parameters: np.ndarray | None = None
    #: The key of the rule's random draws.
    key: int = 0
    batch_size: int = 1
    server_update: np.ndarray | None = None
    play: Play | None = None
    #: The agents of all groups. By default as many as there are rows.
    n_agents: int | None = None
    #: The ids of the whole group, in order. By default those behind the rows.
    members: np.ndarray | None = None
    #: The beta that a rule which keeps the momentum should apply.
    momentum: float = 0.0
    #: Whether rows are gradients that an optimiser steps along, and not changes of the parameters.
    are_gradients: bool = False


@dataclass(slots=True)
class Context:
    """Everything but the rows."""

    #: c, the number of bad rows to allow for. Never more than the rule tolerates.
    max_byzantine: int
    #: What this stage returned as its state a round ago; empty at first.
    state: State
    _round: Round
    _rows: np.ndarray
    #: For each row, its place among the round's rows; None once rows have been merged.
    _places: np.ndarray | range | None
    _norms: np.ndarray | None = None
    #: Whether an attacker is only trying rows out, so that any state that the stage returns is thrown away.
    is_probe: bool = False

    def _for_each_row(self, values: np.ndarray | None) -> np.ndarray:
        if self._places is None:
            raise ValueError("After a stage that merges rows, such as bucketing, no row is one agent's: leave it out")
        return np.array(self._places) if values is None else values[self._places]

    @property
    def agents(self) -> np.ndarray:
        """(n,): the id of the agent behind each row."""
        return self._for_each_row(self._round.agents)

    @property
    def n_agents(self) -> int:
        """The agents of all groups, so every id is below it."""
        return self._round.n_agents or int(self.agents.max()) + 1

    @property
    def members(self) -> np.ndarray:
        """The ids of the whole group in rising order, also of agents that have no row in this round."""
        return np.sort(self.agents) if self._round.members is None else self._round.members.copy()

    @property
    def momentum(self) -> float:
        """This round's beta, for a rule that sets `keeps_momentum`."""
        return self._round.momentum

    @property
    def are_gradients(self) -> bool:
        """Whether an optimiser steps along the result alone, so that only its direction matters."""
        return self._round.are_gradients

    @property
    def ages(self) -> np.ndarray:
        """(n,): 0 for a row that was sent in this round. Above 0, the row stands in for an absent agent."""
        return self._for_each_row(self._round.ages) * (self._round.ages is not None)

    @property
    def norms(self) -> np.ndarray:
        """(n,): the rows' lengths."""
        if self._norms is None:
            self._norms = geometry.norms(self._rows)
        return self._norms

    @property
    def round(self) -> int:
        return self._round.number

    @property
    def group(self) -> int:
        return self._round.group

    @property
    def parameters(self) -> np.ndarray:
        """(d,): a copy of the parameters that were broadcast."""
        if self._round.parameters is None:
            raise ValueError("This rule needs the broadcast parameters, which only a model's round has")
        return self._round.parameters.copy()

    @property
    def key(self) -> int:
        return self._round.key

    @property
    def rng(self) -> np.random.Generator:
        """A new generator that follows from the seed, the group and the round."""
        return rng.generator(self.key, "rule")

    @property
    def batch_size(self) -> int:
        """B, the episodes behind each row."""
        return self._round.batch_size

    @property
    def server_update(self) -> np.ndarray:
        """(d,): the update that the server computed itself, for a rule that sets `needs_server_update`."""
        if self._round.server_update is None:
            raise ValueError(
                "This rule needs the server's own update: pass server_update= to aggregate, or in a Rule of your "
                "own set needs_server_update = True"
            )
        return self._round.server_update

    def play(self, parameters: np.ndarray, n_episodes: int = 4) -> float:
        """The mean return of these parameters in the server's env. A round's calls share their random draws."""
        if self._round.play is None:
            raise ValueError("This rule plays episodes on the server, which only a model's round can do")
        return self._round.play(parameters, n_episodes)


class Outcome(NamedTuple):
    #: (d,). From a pre-aggregator, its rows.
    update: np.ndarray
    #: (n,): how much each row counted, in any unit. Zero or False means that it was dropped.
    weights: np.ndarray | None = None
    #: What the stage gets as ``context.state`` in the next round. None keeps the old state.
    state: Mapping[str, np.ndarray] | None = None
    #: From a rule: the share of a full step that the server takes. Adam's steps do not shrink with the update.
    step: float = 1.0


class Rule:
    """Turns n finite rows into one."""

    needs_server_update: ClassVar[bool] = False
    #: Whether agents send their plain updates, and leave it to the rule to apply ``context.momentum``.
    keeps_momentum: ClassVar[bool] = False
    #: Whether weights that are all zero mean that it waits for more evidence, and are no cause for a warning.
    may_wait: ClassVar[bool] = False

    def tolerates(self, n: int) -> int:
        """The most bad rows among n that the rule is defined for."""
        return (n - 1) // 2

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome | np.ndarray:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, rows, context)")

    def shares(self, rows: np.ndarray, update: np.ndarray, context: Context) -> np.ndarray | None:
        """(n,): how much each row counted in `update`, for a rule that returns no weights. Probes never ask."""
        return None


class PreAggregator:
    """Turns rows into rows that are easier for a rule."""

    #: Whether output row i still stands for agent i alone, so that the rule's weights are the agents'.
    keeps_identity: ClassVar[bool] = False

    def rows_out(self, n: int) -> int:
        return n

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome | np.ndarray:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, rows, context)")

    def shares(self, rows: np.ndarray, shares_out: np.ndarray, context: Context) -> np.ndarray | None:
        """(n,): how much each row counted, given how much each output row did."""
        return shares_out if self.keeps_identity else None


class FunctionRule(Rule):
    """A plain ``(n, d) -> (d,)`` callable. It gets `max_byzantine` and `context` if it has such parameters."""

    def __init__(self, function: Callable[..., Outcome | np.ndarray], keywords: list[str]) -> None:
        self._function, self._keywords = function, keywords

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome | np.ndarray:
        offered = {"max_byzantine": context.max_byzantine, "context": context}
        return self._function(rows, **{name: value for name, value in offered.items() if name in self._keywords})

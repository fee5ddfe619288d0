"""An env in the kernels' terms, and the factory that compiles it."""

import functools
import importlib
import inspect
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from sb3_frl.kernels import jit
from sb3_frl.kernels.lanes import ENTRY, RESET, REWARD, TERMINATED, Lanes, lanes_at, row, set_row
from sb3_frl.kernels.simd import LANES

COMPILING = threading.RLock()


class Program(Protocol):
    """The code of an env, which equals that of every env that can play beside it."""

    @property
    def n_state(self) -> int: ...
    @property
    def n_observations(self) -> int: ...
    @property
    def n_actions(self) -> int: ...
    def entry(self) -> int:
        """The address of the machine code, which is compiled at first use."""


@dataclass(frozen=True)
class Dynamics:
    """Three Numba helpers (`jit.inline` or `jit.helper`) that each take a `Lanes`, with an episode in each lane.

    A lane's results must not depend on the other lanes. Lanes whose ``ALIVE`` status is 0 hold anything, NaN included,
    and their results are ignored. Between calls an episode may move to another lane, with its rows of the state.

    :param reset: Writes every row of ``lanes.state`` that will be read.
    :param step: Moves ``lanes.state`` on by ``lanes.action``, and returns two vectors: the reward, and 1 where the
        episode has terminated or else 0.
    :param observe: Writes ``lanes.observation`` from the state.
    """

    n_state: int
    #: The rows of an observation and of an action. A Discrete one is one row.
    n_observations: int
    n_actions: int
    reset: Callable[[Lanes], None]
    step: Callable[[Lanes], tuple[Any, Any]]
    observe: Callable[[Lanes], None]

    def entry(self) -> int:
        with COMPILING:
            return _compiled(self)[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel by name, so that the same dynamics are equal in every process."""
        module = importlib.import_module(self.step.__module__)
        return _by_name, (module.__name__, next(name for name, value in vars(module).items() if value is self))


def _by_name(module: str, name: str) -> Dynamics:
    return getattr(importlib.import_module(module), name)


@dataclass(frozen=True, eq=False)
class Description:
    """One site's env. Sites that share their `dynamics` play side by side."""

    dynamics: Program
    #: The rows of ``lanes.constants``.
    constants: tuple[float, ...] = ()
    #: Flat float64, at ``lanes.table[lanes.starts[lane]:]``.
    table: np.ndarray = field(default_factory=lambda: np.zeros(0))
    #: The env's attributes that this accounts for. All others must be as in an env built without arguments.
    attributes: tuple[str, ...] = ()
    #: Why ``engine="auto"`` must not choose this, if it does not equal the env step by step.
    approximation: str | None = None

    def plays_like(self, other: Description) -> bool:
        same = (self.dynamics, self.constants) == (other.dynamics, other.constants)
        return same and self.table.tobytes() == other.table.tobytes()


def from_attributes(dynamics: Dynamics, env: object, *names: str) -> Description:
    """The description whose constants are these attributes of the env."""
    return Description(dynamics, tuple(getattr(env, name) for name in names), attributes=names)


@jit.inline
def observe_state(lanes: Any) -> None:
    """The `observe` of an env whose state starts with its observation."""
    for i in range(len(lanes.observation) // LANES):
        set_row(lanes.observation, i, row(lanes.state, i))


@jit.inline
def _moved(state: Any, rates: Any, dt: Any) -> Any:
    return state[0] + dt * rates[0], state[1] + dt * rates[1], state[2] + dt * rates[2], state[3] + dt * rates[3]


def runge_kutta(rates: Callable[..., Any]) -> Callable[..., Any]:
    """The classic fourth-order step for a state of four vectors, with derivative ``rates(state, force, constants)``."""

    def integrate(state: Any, dt: Any, force: Any, constants: Any) -> Any:
        start = probe = state
        for stage in range(4):
            slopes = rates(probe, force, constants)
            state = _moved(state, slopes, dt / 6 if stage == 0 or stage == 3 else dt / 3)
            probe = _moved(start, slopes, dt if stage == 2 else dt / 2)
        return state

    return jit.inline(integrate)


def bind(template: Callable[..., Any], **names: Any) -> types.FunctionType:
    """A copy of a function with more globals. Unlike a closure's variables, they do not keep Numba from caching it."""
    return types.FunctionType(template.__code__, template.__globals__ | names, template.__name__)


def address(compiled: Any) -> int:
    """Where a Numba function with the signature `ENTRY` starts. The address is valid while the function lives."""
    compiled.compile(ENTRY)
    result = compiled.overloads[ENTRY.args]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


reset: Any = None
step: Any = None
observe: Any = None


def _entry(at: Any, mode: int) -> None:
    lanes = lanes_at(at)
    if mode == RESET:
        reset(lanes)
    else:
        reward, terminated = step(lanes)
        set_row(lanes.status, REWARD, reward)
        set_row(lanes.status, TERMINATED, terminated)
    observe(lanes)


@functools.cache
def _compiled(dynamics: Dynamics) -> tuple[object, int]:
    """The entry point, which is cached on disk, and its address."""
    parts = {"reset": dynamics.reset, "step": dynamics.step, "observe": dynamics.observe}
    home = Path(inspect.getfile(inspect.unwrap(dynamics.step)))
    entry = bind(_entry, **parts)
    # An env's code is in its own file and in those whose names start like it.
    sources = jit.digest(home.parent.glob(f"{home.stem}*.py"))
    entry.__qualname__ = "_".join([home.stem, *(part.__name__ for part in parts.values()), sources])
    compiled = jit.kernel(entry)
    return compiled, address(compiled)

"""A sweep's work in another process.

Runs of built-in parts follow each other in a worker. A user's rule, attack or env may keep state anywhere, so it is
only ever played in a process that ends with its run: a fork of a worker that has imported the libraries, or else a
worker that is not used again.
"""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sb3_frl.experiments import metrics, registered
from sb3_frl.experiments.fingerprints import Reading
from sb3_frl.experiments.isolation import in_a_fork
from sb3_frl.experiments.run import Run, execute
from sb3_frl.experiments.store import Record


def first_mistake(runs: Sequence[Run], wanted: Sequence[metrics.Choice]) -> Record:
    """Build every cell's model, so that a mistake in the last one shows before the first one runs."""
    for run in {(run.env, *run.labels.items()): run for run in runs}.values():
        try:
            with contextlib.closing(run.build()) as model:
                for choice in wanted:
                    choice.build().check(model, run.env)
        except (ValueError, ImportError) as error:
            cell = ", ".join([run.env, *(f"{name}={text}" for name, text in run.labels.items())])
            return {"mistake": f"Cell {cell}: {error}"}
    return {}


@functools.cache
def _warm_up() -> None:
    """Load the kernels and what torch imports late, which each fork would otherwise do again."""
    small = {"n_agents": 9, "n_groups": 3, "n_rounds": 1, "batch_size": 2, "attack": "sign_flip", "n_byzantine": 1}
    for engine in ("compiled", "general"):
        execute(Run("CartPole-v1", {}, 0, small | {"engine": engine}, 1, 1))


class Task(NamedTuple):
    number: int
    function: Callable[[], Record]


@dataclasses.dataclass
class SweepService:
    """Calls functions where the sweep's envs, rules and attacks are registered. An exception becomes a record."""

    #: From `Registered.pickled`.
    registered: bytes
    has_users_code: bool
    forks: bool
    #: Runs that the worker builds before it forks, so that their `CompiledEnv` is compiled once. It plays none.
    to_compile: Sequence[Run] = ()
    _reading: Reading | None = None

    def warm_up(self) -> None:
        if self.forks:
            _warm_up()
        if self.to_compile:
            self._reading = Reading()
            with contextlib.suppress(Exception):  # each run will meet it again, and record it
                registered.install(self.registered)
                for run in self.to_compile:
                    run.build().close()

    def work(self, task: Task) -> Record:
        call = functools.partial(self._call, task.function)
        try:
            return in_a_fork(call) if self.forks else call()
        except ChildProcessError as error:
            return {"error": str(error)}

    def take_over(self, previous: object) -> None:
        pass

    def close(self) -> None:
        pass

    def _call(self, function: Callable[[], Record]) -> Record:
        reading = self._reading or (Reading() if self.has_users_code else None)
        try:
            registered.install(self.registered)
            record = function()
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}".partition("\n")[0], "traceback": traceback.format_exc()}
        if reading is None:
            return record
        return record | {"started": reading.started, "inputs": [*reading.modules(), *reading.files()]}

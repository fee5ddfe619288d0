"""The transport over a pool of workers, on this machine or on Ray."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sb3_frl.errors import AgentError
from sb3_frl.federation.messages import Fault, Reply
from sb3_frl.methods.base import Job, Program, blocks
from sb3_frl.transports.assignments import Assignments, with_assignments
from sb3_frl.transports.base import Deliver
from sb3_frl.transports.pool import Service, Worker, WorkerPool

_LOG = logging.getLogger("sb3_frl")


class _AgentCall(NamedTuple):
    agent: int
    function: Callable[[Program], Any]

    def __call__(self, program: Program) -> tuple[Any, Exception | None]:
        """An error that reached the pool would end the other workers, and their agents' learners with them."""
        try:
            return self.function(program), None
        except Exception as error:
            return None, error


class WorkerTransport:
    """Splits jobs into blocks for the workers.

    :param homes: Each agent's worker. An agent that has none may run on any.
    :param local: The workers stand in for this process. On another machine, a module's settings are that site's.
    """

    def __init__(
        self,
        program: Program,
        workers: Sequence[Worker],
        homes: Mapping[int, int],
        deadline: float | None,
        local: bool,
    ) -> None:
        self._homes, self._local = homes, local
        self.pool: WorkerPool[Any, Any] = WorkerPool(workers, self._take(program), deadline)

    def _take(self, program: Program) -> Service:
        self._program, self._assignments = program, Assignments(program if self._local else None)
        self._values = self._assignments.values()
        return with_assignments(program, self._values)

    def _blocks(self, jobs: Sequence[Job]) -> Iterator[tuple[int | None, Job]]:
        """Blocks that any worker may run get smaller towards the end, so that the workers finish together."""
        left = sum(len(job.agents) for job in jobs)
        for job in jobs:
            most, by_home = self._program.agents_per_block(job.broadcast.batch_size), defaultdict(list)
            for agent in job.agents:
                by_home[self._homes.get(agent)].append(agent)
            for home, agents in by_home.items():
                while agents:
                    size = most if home is not None else max(1, min(most, left // (len(self.pool.workers) + 1)))
                    block, agents = agents[:size], agents[size:]
                    left -= len(block)
                    yield home, job._replace(agents=tuple(block))

    def exchange(self, jobs: Sequence[Job], deliver: Deliver) -> None:
        def finished(_: Job, results: list[Reply | Fault]) -> None:
            for result in results:
                deliver(result)

        def lost(job: Job, cause: str) -> list[tuple[int | None, Job]]:
            if len(job.agents) == 1:
                deliver(Fault(job.agents[0], cause))
                return []
            _LOG.warning("The block of agents %s %s: restarting it, one agent at a time", list(job.agents), cause)
            return [(self._homes.get(job.agents[0]), single) for single in blocks(job, 1)]

        if self._assignments.values() != self._values:
            self.replace(self._program)
        self.pool.run(self._blocks(jobs), finished, lost)

    def call[T](self, functions: Mapping[int, Callable[[Program], T]]) -> dict[int, T]:
        outcomes: dict[int, tuple[Any, Exception | None]] = {}

        def lost(call: _AgentCall, cause: str) -> tuple[()]:
            outcomes[call.agent] = None, AgentError(f"Agent {call.agent} {cause}", cause)
            return ()

        calls = [(self._homes.get(agent), _AgentCall(agent, function)) for agent, function in functions.items()]
        self.pool.run(calls, lambda call, outcome: outcomes.update({call.agent: outcome}), lost, timed=False)
        for _, error in outcomes.values():
            if error is not None:
                raise error
        return {agent: outcomes[agent][0] for agent in functions}

    def replace(self, program: Program) -> None:
        self.pool.replace(self._take(program))

    def close(self) -> None:
        self.pool.close()

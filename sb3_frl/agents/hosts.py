"""Running a team in other processes, and carrying on when one of them dies or hangs."""

import gc
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol

import cloudpickle

from sb3_frl.agents.team import Job, Team, blocks
from sb3_frl.federation.messages import Fault, Reply
from sb3_frl.policies.isolation import one_thread

_LOG = logging.getLogger("sb3_frl")
_POLL_SECONDS = 0.5


class Worker:
    """What lives in the other process."""

    def __init__(self) -> None:
        self._team: Team | None = None

    def install(self, pickled_team: bytes | None) -> None:
        if self._team is not None:
            self._team.close()
        self._team = None if pickled_team is None else cloudpickle.loads(pickled_team)
        if self._team is not None:
            self._team.warm_up()
        # Envs allocate on every step, and each full collection would walk through all of torch's objects again.
        gc.unfreeze()
        gc.collect()
        gc.freeze()

    def work(self, job: Job) -> list[Reply | Fault]:
        assert self._team is not None
        with one_thread():
            return self._team.work(job)


class Host(Protocol):
    """A process with a `Worker` in it, which runs one call at a time."""

    #: What its futures raise when the process is gone.
    death: tuple[type[BaseException], ...]

    def start(self, pickled_team: bytes) -> Future: ...

    def submit(self, job: Any) -> Future:
        """Call ``work(job)`` on what was installed."""

    def unavailable(self) -> str | None:
        """Why a start that is under way cannot succeed, if that is known."""

    def kill(self) -> None: ...

    def release(self) -> None:
        """Give up an idle host."""


class HostedCrew:
    """Hands out blocks as hosts come free.

    :param homes: Each agent's host, or None if any host may run it.
    :param deadline: Seconds that a block may take once its host has begun it.
    """

    def __init__(self, team: Team, hosts: Sequence[Host], homes: Sequence[int | None], deadline: float | None) -> None:
        self._team, self._hosts, self._homes = team, hosts, homes
        self._pickled = cloudpickle.dumps(team)
        self._deadline = math.inf if deadline is None else deadline
        self._ready: set[int] = set()

    def _queues(self, jobs: Sequence[Job]) -> dict[int | None, deque[Job]]:
        """Blocks that any host may run get smaller towards the end, so that the hosts finish together."""
        queues: dict[int | None, deque[Job]] = defaultdict(deque)
        left = sum(len(job.agents) for job in jobs)
        for job in jobs:
            most, by_home = self._team.agents_per_block(job.broadcast.batch_size), defaultdict(list)
            for agent in job.agents:
                by_home[self._homes[agent]].append(agent)
            for home, agents in by_home.items():
                while agents:
                    size = most if home is not None else max(1, min(most, left // (len(self._hosts) + 1)))
                    block, agents = agents[:size], agents[size:]
                    queues[home].append(job._replace(agents=tuple(block)))
                    left -= len(block)
        return queues

    def run(self, jobs: Sequence[Job], deliver: Callable[[Reply | Fault], None]) -> None:
        queues = self._queues(jobs)
        usable = set(range(len(self._hosts)))
        busy: dict[int, tuple[Future, Job | None, float]] = {}  # no job: the host is starting

        def lose(index: int, cause: str) -> None:
            job = busy.pop(index)[1]
            self._kill(index)
            if job is not None and len(job.agents) > 1:
                _LOG.warning("The block of agents %s %s: restarting it, one agent at a time", list(job.agents), cause)
                queues[self._homes[job.agents[0]]].extendleft(blocks(job, 1))
                return
            lost = [job] if job else [*queues.pop(index, [])]
            if job is None:  # a host that cannot start is tried again next round
                usable.discard(index)
                lost += [] if usable else queues.pop(None, [])
            for agent in (agent for job in lost for agent in job.agents):
                deliver(Fault(agent, cause))

        try:
            while busy or any(queues.values()):
                for index in sorted(usable - busy.keys()):
                    if queue := queues[index] or queues[None]:
                        busy[index] = self._dispatch(index, queue)
                patience = min(_POLL_SECONDS, min((due for *_, due in busy.values()), default=0) - time.monotonic())
                wait([future for future, *_ in busy.values()], max(patience, 0), FIRST_COMPLETED)
                for index, (future, job, due) in list(busy.items()):
                    if not future.done():
                        if time.monotonic() > due:
                            lose(index, f"missed the deadline of {self._deadline:g} s")
                        elif job is None and (reason := self._hosts[index].unavailable()):
                            lose(index, reason)
                    elif isinstance(future.exception(), self._hosts[index].death):
                        lose(index, "lost its process")
                    else:
                        results = future.result() or []
                        del busy[index]
                        self._ready.add(index)
                        for result in results:
                            deliver(result)
        finally:
            for index in busy:
                self._kill(index)

    def _dispatch(self, index: int, queue: deque[Job]) -> tuple[Future, Job | None, float]:
        if index not in self._ready:
            return self._hosts[index].start(self._pickled), None, math.inf
        job = queue.popleft()
        return self._hosts[index].submit(job), job, time.monotonic() + self._deadline

    def _kill(self, index: int) -> None:
        self._ready.discard(index)
        self._hosts[index].kill()

    def close(self) -> None:
        while self._ready:
            self._hosts[self._ready.pop()].release()
        self._team.close()

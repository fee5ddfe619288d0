"""A team is the code of all agents; a crew is the threads, processes or actors that run it."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from sb3_frl.federation.messages import Broadcast, Fault, Reply


class Job(NamedTuple):
    """A block of agents of one group."""

    broadcast: Broadcast
    agents: tuple[int, ...]
    #: How some agents misbehave while they collect experience.
    conduct: Mapping[int, str]


class Team(Protocol):
    """An agent's reply must not depend on its block, or on the process that runs it."""

    @property
    def roams(self) -> bool:
        """Whether any process can run any agent in any round, because agents keep nothing between rounds."""

    def agents_per_block(self, batch_size: int) -> int: ...

    def warm_up(self) -> None:
        """Load libraries and kernels without touching an env, so that no deadline has to allow for that."""

    def work(self, job: Job) -> list[Reply | Fault]: ...

    def close(self) -> None: ...


class Crew(Protocol):
    def run(self, jobs: Sequence[Job], deliver: Callable[[Reply | Fault], None]) -> None:
        """Deliver a reply or a fault for each agent. Each job is a whole group, to be split into blocks."""

    def close(self) -> None: ...


def blocks(job: Job, most: int, multiple_of: int = 1) -> list[Job]:
    """Split a job evenly into blocks of at most `most` agents."""
    n = len(job.agents)
    count = min(n, -(-n // (most * multiple_of)) * multiple_of)
    return [Job(job.broadcast, job.agents[i * n // count : (i + 1) * n // count], job.conduct) for i in range(count)]


def fault(agent: int, error: BaseException) -> Fault:
    return Fault(agent, f"raised {type(error).__name__}: {error}", "".join(traceback.format_exception(error)))

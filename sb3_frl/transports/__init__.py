"""Transports, and the choice of one: threads of this process, worker processes, or Ray."""

import multiprocessing
from collections.abc import Mapping

from sb3_frl.kernels.threads import n_cores
from sb3_frl.methods.base import Program
from sb3_frl.settings import Settings
from sb3_frl.sources.base import EnvSource
from sb3_frl.transports.base import Transport
from sb3_frl.transports.cluster import ray_workers
from sb3_frl.transports.pool import Worker
from sb3_frl.transports.processes import ProcessWorker
from sb3_frl.transports.threads import ThreadTransport
from sb3_frl.transports.workers import WorkerTransport


def obstacle_to_workers(sources: Mapping[int, EnvSource], settings: Settings) -> str | None:
    """Why the agents cannot leave this process, if they cannot."""
    if settings.cluster is None and multiprocessing.current_process().daemon:
        return "this process is daemonic, as those of a multiprocessing.Pool are, and may start no others"
    for agent, source in sources.items():
        if not source.can_move:
            reason = source.why_no_copies or "its factory cannot be pickled"
            return f"agent {agent}'s env stays in this process, because {reason}"
    return None


def make_transport(
    program: Program, sources: Mapping[int, EnvSource], settings: Settings, isolate: bool = False
) -> Transport:
    """:param isolate: Give each agent a process of its own."""
    count = len(sources) if isolate else min(settings.n_workers or n_cores(), len(sources))
    homes: dict[int, int] = {}
    workers: list[Worker]
    if settings.cluster is not None:
        wanted = {agent: settings.resources[agent] if settings.resources else {} for agent in sources}
        workers, homes = ray_workers(settings.cluster, wanted, settings.n_workers, isolate)
    elif program.runs_on_threads:
        return ThreadTransport(program, count)
    elif (obstacle := obstacle_to_workers(sources, settings)) and isolate:
        raise ValueError(f"Two of these envs in one process disturb each other, but {obstacle}")
    elif obstacle or (count == 1 and settings.deadline is None):
        return ThreadTransport(program)
    else:
        workers = [ProcessWorker() for _ in range(count)]
    if homes or not program.is_stateless:
        n_free = len(workers) - len(set(homes.values()))
        homes |= {agent: place % n_free for place, agent in enumerate(sorted(sources.keys() - homes.keys()))}
    return WorkerTransport(program, workers, homes, settings.deadline, local=settings.cluster is None)

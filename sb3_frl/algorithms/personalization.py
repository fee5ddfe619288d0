"""Having each of a model's sites tune its own policy, wherever its env can be made."""

import functools
import logging
import math
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from stable_baselines3.common.policies import BasePolicy

from sb3_frl.algorithms.environment import Environment
from sb3_frl.federation.messages import Broadcast, Fault
from sb3_frl.kernels.threads import n_cores
from sb3_frl.methods.base import fault
from sb3_frl.policies.actors import note_masks
from sb3_frl.policies.masks import needs_masks
from sb3_frl.settings import Settings
from sb3_frl.sites import Sites
from sb3_frl.sites.personal import Personalization, Tuned, Tuner, TuningError
from sb3_frl.sources.base import EnvSource
from sb3_frl.transports import obstacle_to_workers
from sb3_frl.transports.assignments import Assignments, with_assignments
from sb3_frl.transports.pool import WorkerPool
from sb3_frl.transports.processes import ProcessWorker

if TYPE_CHECKING:
    from sb3_frl.algorithms.base import FederatedAlgorithm


#: So many sites on the compiled engine are done before other processes would have started.
_FEW_SITES = 30
_FAILED = Tuned(None, Personalization(False, math.nan, math.nan))


class _Task(NamedTuple):
    source: EnvSource
    agent: int
    group: int


class _Service(NamedTuple):
    tuner: Tuner

    def work(self, task: _Task) -> Tuned | Fault:
        try:
            return task.source.run_at_site(functools.partial(self.tuner.tune, *task))
        except Exception as error:
            return error.args[0] if type(error) is TuningError else fault(task.agent, error)

    def warm_up(self) -> None:
        pass

    def take_over(self, previous: object) -> None:
        pass

    def close(self) -> None:
        pass


def _in_processes(service: _Service, tasks: list[_Task], count: int) -> list[Tuned | Fault]:
    results: dict[int, Tuned | Fault] = {}

    def finished(task: _Task, result: Tuned | Fault) -> None:
        results[task.agent] = result

    def lost(task: _Task, cause: str) -> tuple[()]:
        finished(task, Fault(task.agent, cause))
        return ()

    sources = [task.source for task in tasks]
    parcel = with_assignments(service, Assignments((service, sources)).values())
    pool: WorkerPool[_Task, Tuned | Fault] = WorkerPool([ProcessWorker() for _ in range(count)], parcel)
    try:
        pool.run([(None, task) for task in tasks], finished, lost)
    finally:
        pool.close()
    return [results[task.agent] for task in tasks]


def _run(service: _Service, tasks: list[_Task], sites: Sites, settings: Settings) -> list[Tuned | Fault]:
    if settings.cluster is not None:
        with ThreadPoolExecutor(settings.n_workers) as waiting:
            return list(waiting.map(service.work, tasks))
    count = min(settings.n_workers or n_cores(), len(tasks))
    quick = sites.program.runs_on_threads and len(tasks) <= _FEW_SITES
    if count < 2 or quick or obstacle_to_workers(sites.sources, settings):
        return list(map(service.work, tasks))
    return _in_processes(service, tasks, count)


def _policies(tuner: Tuner, groups: Mapping[int, int], sites: Sites, settings: Settings) -> list[BasePolicy]:
    """A site whose env fails gets the shared policy.

    :param groups: The group of each agent that is to have a policy.
    """
    tasks, policies = [_Task(sites.sources[agent], agent, group) for agent, group in groups.items()], []
    results = _run(_Service(tuner), tasks, sites, settings)
    faults = [result for result in results if isinstance(result, Fault)]
    if faults and len(faults) == len(tasks):
        raise TuningError(faults[0])
    for task, result in zip(tasks, results, strict=True):
        if isinstance(result, Fault):
            logging.getLogger("sb3_frl").warning("Agent %d keeps the shared policy: it %s", task.agent, result.cause)
        policies.append(tuner.policy(_FAILED if isinstance(result, Fault) else result))
    return policies


def personalize(
    model: FederatedAlgorithm,
    environment: Environment,
    n_rounds: int | None,
    n_episodes: int,
    agents: Iterable[int] | None,
) -> list[BasePolicy]:
    group_of = {agent: index for index, members in enumerate(model.groups) for agent in members}
    wanted = sorted(group_of) if agents is None else list(agents)
    if len(set(wanted) & group_of.keys()) != len(wanted):
        raise ValueError(f"agents={wanted} must list different agent ids from 0 to {model.n_agents - 1}")
    shared = [
        Broadcast(0, index, (), learner.parameters(), learner.constants(), scaling=learner.scaling()[0])
        for index, learner in enumerate(model.learners)
    ]
    n_rounds = min(max(model.num_rounds, 10), 100) if n_rounds is None else n_rounds
    tuner = Tuner(model.method, shared, model.server.seed, n_rounds, n_episodes, environment.rewards)
    policies = _policies(tuner, {agent: group_of[agent] for agent in wanted}, environment.sites, model.settings)
    for policy in policies:
        vars(policy)["fixed_statistics"] = model.fixed_statistics
        if needs_masks(model.policy):
            note_masks(getattr(policy, "members", [policy]))
    return policies

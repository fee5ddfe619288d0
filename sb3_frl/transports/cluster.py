"""Ray actors as workers, on the cluster that the user names."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from sb3_frl import extras
from sb3_frl.transports.pool import ServiceHolder, Worker

Resources = Mapping[str, float]

_START_SECONDS = 300


def connect(address: str) -> ModuleType:
    """Join a running cluster, and return the ``ray`` module. This never starts one."""
    ray = extras.require("ray", "cluster=", "ray")
    if address == "local":
        raise ValueError('cluster= takes the address of a running cluster, or "auto". On one machine, leave it out')
    if not ray.is_initialized():
        ray.init(address=address, log_to_driver=False)
    elif address != "auto" and not address.startswith("ray://"):
        joined = ray.get_runtime_context().gcs_address
        if joined.rpartition(":")[2] != address.rpartition(":")[2]:
            raise ValueError(f'This process has joined the cluster at {joined}, not {address}: pass cluster="auto"')
    return ray


def _nodes(ray: ModuleType, resources: Resources) -> list[str]:
    """The live nodes that have the resources."""
    offers = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return [node for node, offer in offers.items() if all(offer.get(k, 0) >= amount for k, amount in resources.items())]


def _missing(resources: Resources) -> str:
    return f"has no live node with the resources {dict(resources)}"


def _placement(resources: Resources) -> dict[str, object]:
    custom = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")}
    return {"num_cpus": resources.get("CPU", 0), "num_gpus": resources.get("GPU", 0), "resources": custom}


def _call[T](function: Callable[[], T]) -> T:
    return function()


def run_at_site[T](address: str, resources: Sequence[Resources] | None, agent: int, function: Callable[[], T]) -> T:
    """Call a function on the agent's node. It does not wait for the resources, which the agent's actor may hold."""
    ray, wanted = connect(address), resources[agent] if resources else {}
    nodes = _nodes(ray, wanted)
    if not nodes:
        raise ValueError(f"Agent {agent} {_missing(wanted)}: start its node with ray start --resources=...")
    there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(nodes[0], soft=False)
    return ray.get(ray.remote(_call).options(num_cpus=0, scheduling_strategy=there).remote(function))


class RayWorker:
    def __init__(self, ray: ModuleType, resources: Resources) -> None:
        self._ray, self._resources = ray, resources
        self.actor: Any = None
        errors = ray.exceptions
        self.death: tuple[type[BaseException], ...] = (
            errors.RayActorError,
            errors.ActorUnschedulableError,
            errors.ObjectLostError,
            errors.OutOfMemoryError,
        )

    def install(self, pickled: bytes) -> Future:
        options = _placement(self._resources) | {"scheduling_strategy": "SPREAD"}
        if self.actor is None:
            self.actor = self._ray.remote(ServiceHolder).options(**options).remote()
        self._started = time.monotonic()
        return self.actor.install.remote(pickled).future()

    def submit(self, task: object) -> Future:
        return self.actor.work.remote(task).future()

    def unavailable(self) -> str | None:
        if time.monotonic() - self._started > _START_SECONDS:
            return f"did not get the resources {dict(self._resources)} within {_START_SECONDS} s"
        return None if _nodes(self._ray, self._resources) else _missing(self._resources)

    def kill(self) -> None:
        if self._ray.is_initialized():
            self._ray.kill(self.actor)
        self.actor = None

    release = kill


def ray_workers(
    address: str, resources: Mapping[int, Resources], n_workers: int | None, isolate: bool = False
) -> tuple[list[Worker], dict[int, int]]:
    """The workers, and the worker of each agent that has resources. Workers for the other agents come first.

    Agents with equal resources share an actor, which holds those resources once, unless they are to be isolated.
    """
    ray = connect(address)
    if isolate:
        return [RayWorker(ray, own) for own in resources.values()], {a: i for i, a in enumerate(resources)}
    wanted = {agent: tuple(sorted(own.items())) for agent, own in resources.items()}
    n_free = min(list(wanted.values()).count(()), n_workers or max(1, int(ray.cluster_resources().get("CPU", 1))))
    kinds = [()] * n_free + list(dict.fromkeys(kind for kind in wanted.values() if kind))
    return [RayWorker(ray, dict(kind)) for kind in kinds], {a: kinds.index(kind) for a, kind in wanted.items() if kind}

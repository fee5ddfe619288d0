"""Ray actors as hosts, on the cluster that the user names."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from sb3_frl import extras
from sb3_frl.agents.hosts import Host, Worker
from sb3_frl.agents.team import Job

Resources = Mapping[str, float]

_START_SECONDS = 300


def connect(address: str) -> Any:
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


def _nodes(ray: Any, resources: Resources) -> list[str]:
    """The live nodes that have the resources."""
    offers = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return [node for node, offer in offers.items() if all(offer.get(k, 0) >= amount for k, amount in resources.items())]


def _missing(resources: Resources) -> str:
    return f"has no live node with the resources {dict(resources)}"


def _placement(resources: Resources) -> dict[str, Any]:
    custom = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")}
    return {"num_cpus": resources.get("CPU", 0), "num_gpus": resources.get("GPU", 0), "resources": custom}


def _call(function: Callable[[], Any]) -> Any:
    return function()


def call_at_site(address: str, resources: Sequence[Resources] | None, agent: int, function: Callable[[], Any]) -> Any:
    """Call a function on the agent's node. It does not wait for the resources, which the agent's actor may hold."""
    ray, wanted = connect(address), resources[agent] if resources else {}
    nodes = _nodes(ray, wanted)
    if not nodes:
        raise ValueError(f"Agent {agent} {_missing(wanted)}: start its node with ray start --resources=...")
    there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(nodes[0], soft=False)
    return ray.get(ray.remote(_call).options(num_cpus=0, scheduling_strategy=there).remote(function))


class RayHost:
    def __init__(self, ray: Any, resources: Resources) -> None:
        self._ray, self._resources = ray, resources
        errors = ray.exceptions
        self.death: tuple[type[BaseException], ...] = (
            errors.RayActorError,
            errors.ActorUnschedulableError,
            errors.ObjectLostError,
            errors.OutOfMemoryError,
        )

    def start(self, pickled_team: bytes) -> Future:
        options = _placement(self._resources) | {"scheduling_strategy": "SPREAD"}
        self.actor, self._started = self._ray.remote(Worker).options(**options).remote(), time.monotonic()
        return self.actor.install.remote(pickled_team).future()

    def submit(self, job: Job) -> Future:
        return self.actor.work.remote(job).future()

    def unavailable(self) -> str | None:
        if time.monotonic() - self._started > _START_SECONDS:
            return f"did not get the resources {dict(self._resources)} within {_START_SECONDS} s"
        return None if _nodes(self._ray, self._resources) else _missing(self._resources)

    def kill(self) -> None:
        if self._ray.is_initialized():
            self._ray.kill(self.actor)

    release = kill


def ray_hosts(
    address: str, resources: Sequence[Resources] | None, n_agents: int, n_workers: int | None
) -> tuple[list[Host], dict[int, int]]:
    """The hosts, and the host of each agent that has resources. Hosts for the other agents come first.

    Agents with equal resources share an actor, which holds those resources once.
    """
    ray = connect(address)
    wanted = [tuple(sorted(entry.items())) for entry in resources or [{}] * n_agents]
    n_free = min(wanted.count(()), n_workers or max(1, int(ray.cluster_resources().get("CPU", 1))))
    kinds = [()] * n_free + list(dict.fromkeys(kind for kind in wanted if kind))
    return [RayHost(ray, dict(kind)) for kind in kinds], {a: kinds.index(kind) for a, kind in enumerate(wanted) if kind}

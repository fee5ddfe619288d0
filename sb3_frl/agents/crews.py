"""Choosing where a team runs."""

from collections.abc import Sequence

from sb3_frl.agents.cluster import Resources, ray_hosts
from sb3_frl.agents.hosts import Host, HostedCrew
from sb3_frl.agents.processes import ProcessHost
from sb3_frl.agents.team import Crew, Team
from sb3_frl.agents.threads import ThreadCrew
from sb3_frl.kernels.threads import n_cores
from sb3_frl.rollouts.sites import Site


def why_local(sites: Sequence[Site]) -> str | None:
    """Why the agents cannot leave this process, if they cannot."""
    for agent, site in enumerate(sites):
        if not site.can_travel:
            reason = site.pinned_because or "its factory cannot be pickled"
            return f"agent {agent}'s env stays in this process, because {reason}"
    return None


def make_crew(
    team: Team,
    sites: Sequence[Site],
    *,
    threaded: bool,
    n_workers: int | None,
    deadline: float | None,
    cluster: str | None,
    resources: Sequence[Resources] | None,
) -> Crew:
    """`threaded` says that the team's work releases the GIL and runs none of the user's code."""
    n_agents = len(sites)
    count = min(n_workers or n_cores(), n_agents)
    pinned: dict[int, int] = {}
    hosts: list[Host]
    if cluster is not None:
        hosts, pinned = ray_hosts(cluster, resources, n_agents, n_workers)
    elif threaded:
        return ThreadCrew(team, count)
    elif why_local(sites) or (count == 1 and deadline is None):
        return ThreadCrew(team)
    else:
        hosts = [ProcessHost() for _ in range(count)]
    free = [agent for agent in range(n_agents) if agent not in pinned]
    n_free_hosts = len(hosts) - len(set(pinned.values()))
    homes = pinned | {agent: place % n_free_hosts for place, agent in enumerate(free)}
    anywhere = team.roams and not pinned
    return HostedCrew(team, hosts, [None if anywhere else homes[agent] for agent in range(n_agents)], deadline)

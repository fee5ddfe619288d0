"""What the server can tell of each agent, from nothing but the replies that it got."""

import math
from collections.abc import Sequence
from typing import TypedDict

from sb3_frl.federation.group import Group

#: The most agents that get tags of their own in a round. Each tag takes longer to write than a compiled agent's round.
_MOST_TAGGED = 100


class AgentHealth(TypedDict):
    agent: int
    #: From 0 to 1: how far the rule has lately relied on it, beside the median agent. NaN if that is not known.
    trust: float
    suspect: bool
    #: An attacker can regain its trust once there is little left to learn, and so to oppose.
    suspect_rounds: int
    #: Totals: replies, invitations that went unanswered, and updates that were NaN, infinite or huge.
    replies: int
    missed: int
    screened: int
    #: The latest that it reported, true or not. NaN before its first episode.
    mean_return: float


def health_of(groups: Sequence[Group]) -> list[AgentHealth]:
    """In the order of the agents' ids."""
    result = []
    for group in groups:
        records, trust = group.records, group.trust
        columns = [group.agents, trust.values, trust.suspect, trust.suspect_rounds]
        columns += [records.replies, records.missed, records.screened, records.mean_return]
        for values in zip(*(column.tolist() for column in columns), strict=True):
            # One NaN object for all, so that equal results compare equal.
            known = (math.nan if math.isnan(value) else value for value in values)
            result.append(AgentHealth(zip(AgentHealth.__annotations__, known, strict=True)))  # type: ignore[misc]
    return sorted(result, key=lambda entry: entry["agent"])


def health_tags(groups: Sequence[Group]) -> dict[str, float]:
    """For the logger. In a large federation, only the worst agents have their own."""
    agents = health_of(groups)
    trust = {each["agent"]: each["trust"] for each in agents if not math.isnan(each["trust"])}
    missed = {each["agent"]: each["missed"] / (each["missed"] + each["replies"]) for each in agents if each["missed"]}
    result = {"health/suspects": float(sum(each["suspect"] for each in agents))}
    for name, values, worst_is_largest in (("trust", trust, False), ("missed", missed, True)):
        worst = sorted(values, key=values.__getitem__, reverse=worst_is_largest)[:_MOST_TAGGED]
        result |= {f"{name}/agent_{agent}": values[agent] for agent in worst}
    return result

"""Which agents form each group, and which of them attack."""

from collections.abc import Sequence

from sb3_frl import rng


def deal(n_agents: int, n_groups: int) -> list[list[int]]:
    """Order the agents by a stable hash of their ids and deal them round the groups."""
    order = sorted(range(n_agents), key=lambda agent: rng.key("group", agent))
    return [sorted(order[group::n_groups]) for group in range(n_groups)]


def place(placement: str | Sequence[int], count: int, groups: Sequence[Sequence[int]], seed: int) -> list[int]:
    """The ids of the `count` attackers.

    ``"worst"`` aims at the vote. It fills the smallest majority of the groups evenly, up to half of each (rounded
    up), where no rule can tell attackers from honest agents any more, and then takes further groups one by one.
    """
    if not isinstance(placement, str):
        return sorted(placement)
    generator = rng.generator(seed, "placement")
    if placement == "random":
        return sorted(generator.permutation(sum(map(len, groups)))[:count].tolist())
    by_size = sorted(groups, key=len, reverse=placement == "spread")
    halves = [(len(group) + 1) // 2 for group in by_size]
    majority = len(groups) // 2 + 1
    seats = []  # (priority, agent)
    for index, group in enumerate(by_size):
        for rank, agent in enumerate(generator.permutation(group).tolist()):
            if placement == "spread":
                priority = (0, rank, index)
            elif rank >= halves[index]:
                priority = (2, rank, index)
            else:
                priority = (0, rank, index) if index < majority else (1, index, rank)
            seats.append((priority, agent))
    return sorted(agent for _, agent in sorted(seats)[:count])

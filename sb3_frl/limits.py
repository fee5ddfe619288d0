"""Sizes beyond which work is refused at once, rather than left to exhaust memory."""

import itertools
from dataclasses import dataclass


@dataclass(frozen=True)
class Limit:
    what: str
    most: int
    fix: str

    def check(self, size: int) -> None:
        if size > self.most:
            raise ValueError(f"{self.what} is {size:,}, above the limit of {self.most:,}: {self.fix}")


AGENTS = Limit("n_agents", 10_000, "use fewer agents")
UPDATE_VALUES = Limit("agents x parameters", 200_000_000, "use fewer agents or a smaller network")
AGENT_STEPS = Limit("episodes x horizon of one agent", 10_000_000, "lower batch_size or horizon")
AGENT_OBSERVATIONS = Limit("episodes x horizon x observation size", 10_000_000_000, "lower batch_size or horizon")
ROUND_EPISODES = Limit("agents x episodes of one round", 50_000_000, "lower batch_size or n_agents")
YAML_BYTES = Limit("the YAML file's size in bytes", 1_000_000, "is this the right file?")
YAML_DEPTH = Limit("the YAML file's nesting", 20, "flatten it")
YAML_NODES = Limit("the number of YAML values, with aliases expanded,", 100_000, "use fewer nested aliases")
ARCHIVE_BYTES = Limit("the saved file's unpacked size in bytes", 8_000_000_000, "check the file, or lower buffer_size")
ARRAY_BYTES = Limit("the size in bytes of the arrays in a saved file's settings", 200_000_000, "is it the right file?")
SPACE_VALUES = Limit("the number of values in an observation or action, one-hot", 20_000_000, "use a smaller space")
STACKED_FRAMES = Limit("the number of stacked frames", 1_000, "stack fewer")
ENVS = Limit("the number of envs in one VecEnv", 1_024, "lower n_envs or envs_per_site")
SWEEP_RUNS = Limit("the sweep's number of runs", 100_000, "split it into several sweeps")

#: Steps after which an episode with no time limit and no `horizon` is taken to be endless.
ENDLESS_EPISODE = 10_000
#: The same for a test episode, which is not kept in memory.
ENDLESS_TEST_EPISODE = 1_000_000


def least_parameters(net_arch: object) -> int:
    """A lower bound on a network's size, to check before it is built."""
    if isinstance(net_arch, dict):
        return sum(map(least_parameters, net_arch.values()))
    widths = [width for width in net_arch if isinstance(width, int)] if isinstance(net_arch, list | tuple) else []
    return sum((a + 1) * b for a, b in itertools.pairwise([1, *widths]))

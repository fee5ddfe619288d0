"""What a method is, and the program that it gives to the sites."""

import functools
import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import gymnasium as gym
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_frl.aggregators import make_pipeline
from sb3_frl.aggregators.history import History
from sb3_frl.attacks.poison import Poison
from sb3_frl.federation.group import Workload
from sb3_frl.federation.messages import Broadcast, Fault, Reply
from sb3_frl.federation.steps import Guarded, Plain, ServerAgent
from sb3_frl.methods.learners import PolicyLearner
from sb3_frl.policies import normalization
from sb3_frl.policies.isolation import seeded
from sb3_frl.registry import unknown
from sb3_frl.settings import Settings
from sb3_frl.sources.base import EnvSource


class Job(NamedTuple):
    """A block of agents of one group."""

    broadcast: Broadcast
    agents: tuple[int, ...]
    poisons: Mapping[int, Poison]
    #: `Method.site_key`, for a site that is not told the seed.
    key: int | None = None


class NeedsOwnProcessError(Exception):
    """An agent's env cannot share its process with another agent's."""


class Program(ABC):
    """An agent's work: broadcast in, reply out. A reply must not depend on the block, or on the process."""

    #: What ``model.engine_name`` says.
    engine_name: str
    #: Whether it runs none of the user's code and releases the GIL, so that threads can share it.
    runs_on_threads: bool = False
    #: Whether agents keep nothing between rounds, so that any process can run any of them.
    is_stateless: bool = False

    def agents_per_block(self, batch_size: int) -> int:
        return 1

    @abstractmethod
    def warm_up(self) -> None:
        """Load libraries and kernels without touching an env, so that no deadline has to allow for that."""

    @abstractmethod
    def work(self, job: Job) -> list[Reply | Fault]: ...

    def take_over(self, previous: Program) -> None:
        """Go on from a program with other envs or settings, keeping what the sites have learned."""
        previous.close()

    @abstractmethod
    def close(self) -> None: ...


#: The options of the ``VecNormalize`` that scales each site's own rewards, or None.
RewardScaling = Mapping[str, float] | None


class ClosableServerAgent(ServerAgent):
    def close(self) -> None:
        raise NotImplementedError


class Method(ABC):
    """It reads `settings` when it needs them, so that it follows those that may be assigned to."""

    #: The assignable settings that a program depends on.
    read_by_sites: tuple[str, ...] = ("seed",)
    workload: Workload
    #: The first rounds, in which agents only gather experience and send zeros.
    warm_up_rounds: int = 0

    def __init__(
        self,
        settings: Settings,
        policy_class: type[BasePolicy],
        observation_space: gym.Space,
        action_space: gym.Space,
        device: th.device,
    ) -> None:
        self.settings, self.policy_class, self.device = settings, policy_class, device
        self.observation_space, self.action_space = observation_space, action_space
        self._rule = make_pipeline(settings.aggregator, settings.aggregator_kwargs).rule
        self._remembers = isinstance(self._rule, History)
        self.server_step: Plain = Guarded() if self._remembers else Plain()

    @staticmethod
    def _find_policy(policy: object, aliases: Mapping[str, type[BasePolicy]]) -> type[BasePolicy]:
        if isinstance(policy, type) and issubclass(policy, BasePolicy):
            return policy
        if not isinstance(policy, str) or policy not in aliases:
            raise unknown("policy", policy, aliases)
        return aliases[policy]

    @abstractmethod
    def make_learner(self) -> PolicyLearner:
        """One group's policy and optimiser. It draws from the global generators."""

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of a broadcast's arrays."""
        with seeded(0):
            learner = self.make_learner()
        arrays = {"parameters": learner.parameters(), "constants": learner.constants(), "scaling": learner.scaling()[0]}
        return {name: array.shape for name, array in arrays.items()}

    @abstractmethod
    def momentum(self, round_: int) -> float:
        """The beta that the agents apply, or the rule for them."""

    def site_momentum(self, round_: int) -> float:
        return 0.0 if self._rule.keeps_momentum else self.momentum(round_)

    @staticmethod
    @abstractmethod
    def site_key(seed: int, agent: int, round_: int) -> int:
        """All that an agent's random draws in a round take from the seed."""

    @abstractmethod
    def make_program(self, sources: Mapping[int, EnvSource], seed: int, rewards: RewardScaling = None) -> Program:
        """The program of the agents with these envs. Raises ValueError for envs that it cannot use."""

    @abstractmethod
    def make_server_agent(
        self, sources: Mapping[int, EnvSource], seed: int, rewards: RewardScaling = None
    ) -> ClosableServerAgent:
        """Plays the server's own episodes, in one env for each group."""


def normalize(policy: BasePolicy, wanted: bool | None) -> None:
    """Make the policy normalise its observations, if that is wanted or, with None, if it suits the policy."""
    if wanted and not normalization.can_normalize(policy):
        raise ValueError(
            f"Only vector observations can be normalised, not {policy.observation_space}: leave out "
            "normalize_observations, and give a VecNormalize norm_obs=False"
        )
    if wanted or (wanted is None and normalization.normalizes_by_default(policy)):
        normalization.add_normalization(policy)


def blocks(job: Job, most: int, multiple_of: int = 1) -> list[Job]:
    """Split a job evenly into blocks of at most `most` agents."""
    n = len(job.agents)
    count = min(n, -(-n // (most * multiple_of)) * multiple_of)
    return [job._replace(agents=job.agents[i * n // count : (i + 1) * n // count]) for i in range(count)]


def fault(agent: int, error: BaseException) -> Fault:
    return Fault(agent, f"raised {type(error).__name__}: {error}", "".join(traceback.format_exception(error)))

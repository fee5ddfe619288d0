"""Federated's method: each site trains an SB3 learner, and the server adds the aggregate of their changes."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import FloatSchedule, get_device
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_frl.federation.group import Workload
from sb3_frl.federation.messages import Broadcast
from sb3_frl.methods.base import Method, RewardScaling
from sb3_frl.methods.learners import AveragingLearner
from sb3_frl.methods.sb3_algorithms import (
    DIRECT,
    RESERVED,
    algorithm_arguments,
    find_algorithm,
    from_zoo_terms,
    site_counts,
)
from sb3_frl.methods.site_learner import Recipe
from sb3_frl.methods.training_program import TrainingProgram, TrainingServerAgent, site_seed
from sb3_frl.policies.isolation import seeded
from sb3_frl.policies.spaces import first_value
from sb3_frl.registry import check_keys
from sb3_frl.settings import FederatedSettings, check_policy_kwargs
from sb3_frl.sources.base import EnvSource, SpacesOnly
from sb3_frl.storage.arguments import checked

#: The least steps of a round by default, so that a round's work outweighs its messages.
DEFAULT_LOCAL_STEPS = 256


class LocalTraining(Method):
    settings: FederatedSettings
    read_by_sites = ("seed", "learning_rate")
    site_key = staticmethod(site_seed)

    def __init__(
        self, settings: FederatedSettings, policy: object, observation_space: gym.Space, action_space: gym.Space
    ) -> None:
        self.algorithm, given = find_algorithm(settings.algorithm), settings.algorithm_kwargs or {}
        if not any(each.kind is each.VAR_KEYWORD for each in inspect.signature(self.algorithm).parameters.values()):
            known = algorithm_arguments(self.algorithm)
            check_keys(f"{self.algorithm.__name__} argument", given.keys() - RESERVED, known)
        if clash := given.keys() & {*RESERVED, *(name for name in DIRECT if getattr(settings, name) is not None)}:
            raise ValueError(
                f"Take {', '.join(sorted(clash))} out of algorithm_kwargs: Federated's own argument sets it"
            )
        if first_value(action_space) is not None:
            raise ValueError(
                "SB3's algorithms ignore a discrete space's start: wrap the env so that actions count from 0"
            )
        policy_class = self._find_policy(policy, self.algorithm.policy_aliases)
        super().__init__(settings, policy_class, observation_space, action_space, get_device(settings.device))
        #: What takes the place of the arguments that count the steps of all sites.
        self.site_counts: dict[str, int] = {}
        check_policy_kwargs(policy_class, self.recipe().arguments.get("policy_kwargs"))

        with seeded(0):
            template = self._template()
        frequency = getattr(template, "train_freq", None)
        by_steps = frequency and frequency.unit.value == "step"
        rollout = (frequency.frequency if by_steps else getattr(template, "n_steps", 1)) * settings.envs_per_site  # type: ignore[union-attr]
        steps = -(-(settings.local_steps or DEFAULT_LOCAL_STEPS) // rollout) * rollout
        self.workload = Workload(
            participation=settings.participation, max_episodes=steps, expected_steps=steps, momentum=self.momentum
        )
        group_size = settings.agent_count / settings.n_groups
        self.site_counts = site_counts(template, group_size, settings.participation, steps)
        starts = self.site_counts.get("learning_starts", getattr(template, "learning_starts", 0))
        self.warm_up_rounds = int(starts / steps / settings.participation)
        self._first_rate = template.learning_rate
        self._spare = AveragingLearner(template, self._server_rate)

    def momentum(self, round_: int) -> float:
        return self.settings.momentum or 0.0

    def site_rate(self, progress_remaining: float) -> float:
        return FloatSchedule(self.recipe().arguments.get("learning_rate", self._first_rate))(progress_remaining)

    def _server_rate(self, broadcast: Broadcast) -> float:
        return FloatSchedule(self.settings.server_learning_rate)(broadcast.progress[0])

    def recipe(self) -> Recipe:
        """How a site builds its learner."""
        direct = {name: value for name in DIRECT if (value := getattr(self.settings, name)) is not None}
        arguments: dict[str, Any] = checked(
            "algorithm_kwargs value", self.settings.algorithm_kwargs or {}, self.algorithm
        )
        arguments = from_zoo_terms(arguments, self.action_space) | self.site_counts | direct | {"device": self.device}
        return Recipe(self.algorithm, self.policy_class, arguments, self.settings.normalize_observations)

    def _template(self) -> BaseAlgorithm:
        """A learner that is only there for its networks."""
        small = {"buffer_size": 1} if issubclass(self.algorithm, OffPolicyAlgorithm) else {}
        stand_in = functools.partial(SpacesOnly, self.observation_space, self.action_space)
        try:
            return self.recipe().build(DummyVecEnv([stand_in] * self.settings.envs_per_site), **small)
        except AssertionError as error:
            raise ValueError(f"{self.algorithm.__name__} cannot run this: {error}") from None

    def make_learner(self) -> AveragingLearner:
        return AveragingLearner(self._template(), self._server_rate)

    def make_program(
        self, sources: Mapping[int, EnvSource], seed: int, rewards: RewardScaling = None
    ) -> TrainingProgram:
        unique = [source for source in sources.values() if not source.can_copy]
        for source in unique:
            if isinstance(source.env, VecEnv):
                raise ValueError(
                    f"A site's learner cannot step this {type(source.env).__name__}: give each site one env, as a "
                    "factory with Gymnasium's wrappers, and use envs_per_site for more"
                )
            if unique.count(source) > 1 or (source.behaviour.exclusive and len(sources) > 1):
                raise ValueError(
                    f"Each learner needs an env of its own, but this one cannot be copied, because "
                    f"{source.why_no_copies}: pass a factory, or a list with one factory for each agent"
                )
            if self.settings.envs_per_site > 1:
                raise ValueError(
                    f"envs_per_site needs copies of an env, but this one cannot be copied, because "
                    f"{source.why_no_copies}: pass factories"
                )
        steps, n_envs = self.workload.expected_steps, self.settings.envs_per_site
        return TrainingProgram(self.recipe(), sources, local_steps=steps, n_envs=n_envs, seed=seed, rewards=rewards)

    def make_server_agent(
        self, sources: Mapping[int, EnvSource], seed: int, rewards: RewardScaling = None
    ) -> TrainingServerAgent:
        if not sources[0].can_copy and self.settings.server_env is None:
            raise ValueError("The server's learner needs an env of its own: pass a factory as server_env=")
        return TrainingServerAgent(self.make_program(sources, seed, rewards), self._policy_for)

    def _policy_for(self, broadcast: Broadcast) -> BasePolicy:
        return self._spare.replica(broadcast).policy

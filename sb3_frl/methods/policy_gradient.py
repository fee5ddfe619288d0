"""FedPG's method: agents send policy gradients, and an optimiser steps along their aggregate."""

import copy
import functools
from collections.abc import Callable, Mapping

import gymnasium as gym
import torch as th
from gymnasium.spaces import flatdim
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.utils import get_device

from sb3_frl import extras, limits
from sb3_frl.aggregators.fedpg_br import FedPgBr
from sb3_frl.errors import NotCompilableError
from sb3_frl.federation.adversary import make_attack
from sb3_frl.federation.group import Workload
from sb3_frl.federation.steps import SERVER_STEPS, Scsg
from sb3_frl.methods.base import Method, RewardScaling, normalize
from sb3_frl.methods.gradient_program import GradientProgram, GradientServerAgent, episodes_key
from sb3_frl.methods.learners import GradientLearner, copy_of
from sb3_frl.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_frl.policies.isolation import seeded
from sb3_frl.policies.normalization import PolicyScaling
from sb3_frl.policies.spaces import first_value
from sb3_frl.policies.vectors import split
from sb3_frl.rollouts.compiled import CompiledEngine
from sb3_frl.rollouts.episodes import Engine
from sb3_frl.rollouts.estimators import ESTIMATORS
from sb3_frl.rollouts.general import GeneralEngine
from sb3_frl.rollouts.network import trainable_mlp
from sb3_frl.rollouts.tasks import find_tasks
from sb3_frl.settings import FedPGSettings, check_policy_kwargs
from sb3_frl.sources import distinct
from sb3_frl.sources.base import EnvSource
from sb3_frl.sources.ids import is_as_shipped

POLICIES: dict[str, type[BasePolicy]] = {
    "MlpPolicy": MlpPolicy,
    "CnnPolicy": CnnPolicy,
    "MultiInputPolicy": MultiInputPolicy,
}
#: That rule has a memory of its own. More momentum only adds a lag, with which attackers can make training swing.
HISTORY_MOMENTUM = 0.6
#: The default width of both layers, for observations of up to as many values. It is three times as fast as SB3's 64.
SMALL_WIDTH = 32


def default_rate(round_: int) -> float:
    """It falls with the round and not with progress, so it is the same however training is split up."""
    return max(0.01 / (1 + round_ / 20), 3e-4)


def history_rate(round_: int, width: int) -> float:
    """That rule shortens its own steps, so the rate is higher. A step changes a wider layer's outputs more."""
    return max(0.02 / (1 + round_ / 40), 1e-3) * min(SMALL_WIDTH / width, 1)


def default_momentum(round_: int) -> float:
    """As steps shorten, agents average over more rounds. That shrinks the noise in which attackers hide a bias."""
    return 1 - 20 * default_rate(round_)


def has_default_layers(policy_class: type, policy_kwargs: Mapping[str, object]) -> bool:
    plain = policy_class in (MlpPolicy, MultiInputPolicy) and "features_extractor_class" not in policy_kwargs
    return plain and policy_kwargs.get("net_arch") is None


class PolicyGradient(Method):
    settings: FedPGSettings

    def __init__(
        self, settings: FedPGSettings, policy: object, observation_space: gym.Space, action_space: gym.Space
    ) -> None:
        policy_class, arguments = self._find_policy(policy, POLICIES), settings.policy_kwargs or {}
        if not issubclass(policy_class, ActorCriticPolicy):
            raise ValueError(f"FedPG needs a stochastic actor (an ActorCriticPolicy), not {policy_class.__name__}")
        check_policy_kwargs(policy_class, arguments)
        if arguments.get("use_sde"):
            raise ValueError("FedPG draws fresh noise at every step, so it does not support use_sde: leave it out")
        if first_value(action_space) is not None and not issubclass(policy_class, MlpPolicy):
            raise ValueError("SB3's policies ignore a discrete space's start: subclass sb3_frl.policies.MlpPolicy")
        small = settings.device == "auto" and policy_class is MlpPolicy and "features_extractor_class" not in arguments
        device = get_device("cpu" if small else settings.device)
        super().__init__(settings, policy_class, observation_space, action_space, device)

        self._filters_as_fan = isinstance(self._rule, FedPgBr)
        (self._estimator,), _ = ESTIMATORS.create([settings.estimator], settings.estimator_kwargs)
        step = settings.server_step or ("scsg" if self._filters_as_fan else type(self.server_step).__name__)
        (self.server_step,), _ = SERVER_STEPS.create([step], settings.server_step_kwargs)
        sizes = settings.batch_range
        self.workload = Workload(
            participation=settings.participation,
            batch_size=sizes,
            max_episodes=sizes[1],
            momentum=self.momentum,
            are_gradients=not isinstance(self.server_step, Scsg),
        )
        self._batch_sizes = [*sizes, *([self.server_step.batch_size] if isinstance(self.server_step, Scsg) else [])]
        if min(self._batch_sizes) < self._estimator.min_batch_size:
            raise ValueError(
                f"The {settings.estimator} estimator compares episodes: "
                'use a batch_size of 2 or more, or estimator="gpomdp"'
            )
        self._policy: ActorCriticPolicy | None = None

    def rate(self, round_: int, progress_remaining: float) -> float:
        rate = self.settings.learning_rate
        if rate is None:
            return history_rate(round_, self._width) if self._remembers else default_rate(round_)
        return float(rate(progress_remaining) if callable(rate) else rate)

    def momentum(self, round_: int) -> float:
        if self.settings.momentum is not None or self._filters_as_fan:
            return self.settings.momentum or 0.0
        if self._remembers:
            return HISTORY_MOMENTUM
        return default_momentum(round_ if self.settings.learning_rate is None else 0)

    @staticmethod
    def site_key(seed: int, agent: int, round_: int) -> int:
        return episodes_key(seed, round_)

    def _make_policy(self) -> ActorCriticPolicy:
        arguments = copy.deepcopy(self.settings.policy_kwargs or {})
        if arguments.get("optimizer_class", th.optim.Adam) is th.optim.Adam:
            # Agents already apply momentum. Adam's own on top of it overshoots, and loses solved tasks.
            arguments["optimizer_kwargs"] = {"betas": (0.0, 0.999), **(arguments.get("optimizer_kwargs") or {})}
        if has_default_layers(self.policy_class, arguments) and flatdim(self.observation_space) <= SMALL_WIDTH:
            arguments["net_arch"] = [SMALL_WIDTH] * 2
        spaces = self.observation_space, self.action_space
        policy = self.policy_class(*spaces, self.policy_class._dummy_schedule, **arguments).to(self.device)
        assert isinstance(policy, ActorCriticPolicy)
        normalize(policy, self.settings.normalize_observations)
        if isinstance(policy, MlpPolicy) and PolicyScaling(policy).extractors:
            policy.initialize_for_unit_inputs()
        self._policy = self._policy or policy
        return policy

    def make_learner(self) -> GradientLearner:
        return GradientLearner(self._make_policy(), lambda sent: self.rate(sent.round, sent.progress[0]))

    @property
    def _layout(self) -> ActorCriticPolicy:
        """A policy like every group's: the first one's, or at a site that has no groups, a new one."""
        if self._policy is None:
            with seeded(0):
                return self._make_policy()
        return self._policy

    @functools.cached_property
    def _width(self) -> int:
        """The most units of a layer that learns."""
        return max(len(tensor) for tensor in split(self._layout)[0].tensors if tensor.ndim)

    def _compiled_engine(self, sources: Mapping[int, EnvSource]) -> Callable[[], Engine]:
        tasks = find_tasks(sources, approximate=self.settings.engine == "compiled")
        attack, _ = make_attack(self.settings.attack, self.settings.attack_kwargs)
        poison = None if attack is None else attack.poison
        if poison is not None and not poison.is_compilable:
            raise NotCompilableError("the attack's Poison calls Python in every step")
        mlp = trainable_mlp(self._layout, split(self._layout)[0])
        if mlp.one_hot and poison is not None and poison.observations:
            raise NotCompilableError("the attack's Poison changes Discrete observations")
        next(iter(tasks.values())).description.dynamics.entry()  # errors in a user's code show now, not in a round
        return functools.partial(CompiledEngine, mlp, tasks, self.settings.horizon)

    def _engine(self, sources: Mapping[int, EnvSource], for_server: bool) -> tuple[str, Callable[[], Engine]]:
        """The server's env may differ from the agents', so it gets the chosen engine only if that can run it."""
        name = self.settings.engine
        if name in ("auto", "compiled"):
            try:
                return "compiled", self._compiled_engine(sources)
            except NotCompilableError as error:
                if name == "compiled" and not for_server:
                    raise ValueError(f'engine="compiled" cannot run this, because {error}: use engine="auto"') from None
                if self.settings.verbose and not for_server:
                    print(f"Using the general engine, because {error}")
        envpool = name == "envpool" and (not for_server or next(iter(sources.values())).env_id is not None)
        if envpool:
            _check_envpool(distinct(list(sources.values())))
        (policy,) = copy_of(self._layout)
        engine = functools.partial(GeneralEngine, policy, sources, self.settings.horizon, envpool)
        return "envpool" if envpool else "general", engine

    def make_program(
        self, sources: Mapping[int, EnvSource], seed: int, rewards: RewardScaling = None, for_server: bool = False
    ) -> GradientProgram:
        kinds = distinct(list(sources.values()))
        for source in kinds:
            n_steps = max(self._batch_sizes) * min(
                filter(None, (source.info.time_limit, self.settings.horizon)), default=0
            )
            limits.AGENT_STEPS.check(n_steps)
            limits.AGENT_OBSERVATIONS.check(n_steps * flatdim(source.info.observation_space))
        return GradientProgram(
            *self._engine(sources, for_server),
            estimator=self._estimator,
            gamma=self.settings.gamma,
            seed=seed,
            is_stateless=len(kinds) == 1 and kinds[0].info.shareable,
            scale_rewards=rewards is not None,
        )

    def make_server_agent(
        self, sources: Mapping[int, EnvSource], seed: int, rewards: RewardScaling = None
    ) -> GradientServerAgent:
        return GradientServerAgent(self.make_program(sources, seed, rewards, for_server=True))


def _check_envpool(sources: list[EnvSource]) -> None:
    envpool = extras.require("envpool", 'engine="envpool"', "envpool")
    env_id, info = sources[0].env_id, sources[0].info
    if len(sources) > 1 or env_id is None or env_id not in envpool.list_all_envs():
        raise ValueError(
            'engine="envpool" needs one plain env id that envpool has, with no wrappers: use engine="auto"'
        )
    if not is_as_shipped(env_id):
        raise ValueError(
            f'{env_id} is not registered as Gymnasium ships it, and envpool has only that: use engine="auto"'
        )
    spec = envpool.make_spec(env_id)
    if (spec.observation_space.shape, spec.config.max_episode_steps) != (info.observation_space.shape, info.time_limit):
        raise ValueError(f"envpool's {env_id} is not Gymnasium's (observations or time limit): use engine=\"auto\"")

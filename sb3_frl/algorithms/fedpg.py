"""Federated policy gradient."""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch as th
from gymnasium.spaces import flatdim
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_frl import extras, limits, rng
from sb3_frl.agents.gradient import GradientServer, GradientTeam
from sb3_frl.agents.momentum import Beta
from sb3_frl.aggregators import DEFAULT_AGGREGATOR
from sb3_frl.aggregators.fedpg_br import FedPgBr
from sb3_frl.algorithms.learners import GradientLearner
from sb3_frl.algorithms.settings import FedPGSettings, check_policy_kwargs
from sb3_frl.algorithms.shell import Shell
from sb3_frl.federation.steps import SERVER_STEPS, Scsg
from sb3_frl.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_frl.policies.mlp import Mlp
from sb3_frl.policies.spaces import first_value
from sb3_frl.policies.vectors import split
from sb3_frl.rollouts.estimators import ESTIMATORS
from sb3_frl.rollouts.network import trainable_mlp
from sb3_frl.rollouts.sites import Site


def default_rate(round_: int) -> float:
    """It falls with the round and not with progress, so it is the same however training is split up."""
    return max(0.01 / (1 + round_ / 20), 3e-4)


def default_momentum(round_: int) -> float:
    """As steps shorten, agents average over more rounds. That shrinks the noise in which attackers hide a bias."""
    return 1 - 20 * default_rate(round_)


class FedPG(Shell):
    """Agents send policy gradients, some of them lie, and a server steps along a robust aggregate.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or an ``ActorCriticPolicy`` class.
    :param env: An id, a factory, a Gymnasium env, a ``VecEnv``, or a list with one id, factory or env per agent.
    :param learning_rate: The server's rate, or a schedule. By default 0.01 / (1 + round / 20), and at least 3e-4.
    :param batch_size: Episodes per agent and round, or (least, most) to draw it each round.
    :param horizon: The most steps of an episode, besides the env's own time limit.
    :param n_agents: Agents in all: 30, or the length of the list of envs.
    :param n_groups: Independent groups. Above 1, ``policy`` is an `EnsembleVotingPolicy`.
    :param n_rounds: The most rounds in one ``learn()`` call.
    :param estimator: ``"damped"``, ``"baseline"``, ``"whitened"``, ``"gpomdp"`` or ``"reinforce"``.
    :param momentum: The agents' beta. By default 0.8, rising as the default rate falls; 0 with ``fedpg_br``.
    :param server_step: ``"plain"``, ``"scsg"`` or ``"svrpg"``: plain, or scsg with ``fedpg_br``.
    :param server_env: The server's own env, if its step or rule needs one. The agents' env by default.
    :param aggregator: A name, a list of pre-aggregators and a rule, or a callable ``(n, d) -> (d,)``.
    :param aggregator_kwargs: ``max_byzantine`` (per group; all that the rule tolerates by default) and its options.
    :param attack: A name, or a callable that takes a `sb3_frl.attacks.View`.
    :param attack_kwargs: ``start_round``, ``knowledge`` and the attack's options.
    :param n_byzantine: How many agents attack: 30% by default. The server never sees it.
    :param placement: Who attacks: ``"random"``, ``"spread"``, ``"worst"`` or a list of agent ids.
    :param vote: How groups vote on Box actions.
    :param participation: The share of each group that takes part in a round.
    :param engine: ``"auto"``, ``"compiled"``, ``"general"`` or ``"envpool"``.
    :param n_workers: Cores to use; all by default. Results do not depend on it.
    :param deadline: Seconds after which an agent that has not replied is left out of the round.
    :param cluster: The address of a Ray cluster to run the agents on.
    :param resources: For each agent, the Ray resources of its node.
    :param device: ``"auto"`` keeps ``MlpPolicy`` on the CPU, where it is fastest.
    """

    kind = "FedPG"
    settings_class = FedPGSettings
    settings: FedPGSettings
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        learning_rate: float | str | Schedule | None = None,
        *,
        gamma: float = 0.99,
        batch_size: int | tuple[int, int] = 16,
        horizon: int | None = None,
        n_agents: int | None = None,
        n_groups: int = 1,
        n_rounds: int | None = None,
        estimator: str = "damped",
        estimator_kwargs: dict[str, Any] | None = None,
        momentum: float | None = None,
        server_step: str | None = None,
        server_step_kwargs: dict[str, Any] | None = None,
        server_env: Any = None,
        aggregator: str | Sequence[Any] | Callable[..., Any] = DEFAULT_AGGREGATOR,
        aggregator_kwargs: dict[str, Any] | None = None,
        attack: str | Callable[..., Any] | None = None,
        attack_kwargs: dict[str, Any] | None = None,
        n_byzantine: int | None = None,
        placement: str | Sequence[int] = "random",
        vote: str = "geometric_median",
        participation: float = 1.0,
        engine: str = "auto",
        n_workers: int | None = None,
        deadline: float | None = None,
        cluster: str | None = None,
        resources: Sequence[Mapping[str, float]] | None = None,
        policy_kwargs: dict[str, Any] | str | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        **mistyped: Any,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name in FedPGSettings.__dataclass_fields__}
        super().__init__(policy, env, arguments | mistyped)

    @property
    def _filters_as_fan(self) -> bool:
        return isinstance(self._federation.pipeline.rule, FedPgBr)

    def _configure(self) -> None:
        settings, federation = self.settings, self._federation
        (self._estimator,), _ = ESTIMATORS.create([settings.estimator], settings.estimator_kwargs)
        step = settings.server_step or ("scsg" if self._filters_as_fan else "plain")
        (federation.server_step,), _ = SERVER_STEPS.create([step], settings.server_step_kwargs)
        federation.batch_size = settings.batch_range
        self._batch_sizes = list(settings.batch_range)
        if isinstance(federation.server_step, Scsg):
            self._batch_sizes.append(federation.server_step.batch_size)
        if min(self._batch_sizes) < self._estimator.min_batch_size:
            raise ValueError(
                f"The {settings.estimator} estimator compares episodes: "
                'use a batch_size of 2 or more, or estimator="gpomdp"'
            )

    def _policy_aliases(self) -> Mapping[str, type[BasePolicy]]:
        return self.policy_aliases

    def _rate(self, progress_remaining: float) -> float:
        rate = self.learning_rate
        if rate is None:
            return default_rate(self.num_rounds)
        return float(rate(progress_remaining) if callable(rate) else rate)

    def _momentum_factor(self) -> Beta:
        if self.settings.momentum is not None or self._filters_as_fan:
            return self.settings.momentum or 0.0
        return default_momentum if self.learning_rate is None else default_momentum(0)

    def _setup_model(self) -> None:
        if not issubclass(self.policy_class, ActorCriticPolicy):
            raise ValueError(f"FedPG needs a stochastic actor (an ActorCriticPolicy), not {self.policy_class.__name__}")
        check_policy_kwargs(self.policy_class, self.policy_kwargs)
        if self.policy_kwargs.get("use_sde"):
            raise ValueError("FedPG draws fresh noise at every step, so it does not support use_sde: leave it out")
        if first_value(self.action_space) is not None and not issubclass(self.policy_class, MlpPolicy):
            raise ValueError("SB3's policies ignore a discrete space's start: subclass sb3_frl.policies.MlpPolicy")
        if (
            self.settings.device == "auto"
            and self.policy_class is MlpPolicy
            and "features_extractor_class" not in self.policy_kwargs
        ):
            self.device = th.device("cpu")
        model = weakref.proxy(self)  # no cycle, so that a dropped model frees its workers at once
        self.lr_schedule = lambda progress_remaining: model._rate(progress_remaining)
        super()._setup_model()

    def _make_group(self) -> tuple[BasePolicy, GradientLearner]:
        arguments = copy.deepcopy(self.policy_kwargs)
        if arguments.get("optimizer_class", th.optim.Adam) is th.optim.Adam:
            # Agents already apply momentum. Adam's own on top of it overshoots, and loses solved tasks.
            arguments["optimizer_kwargs"] = {"betas": (0.0, 0.999), **(arguments.get("optimizer_kwargs") or {})}
        policy = self.policy_class(
            self.observation_space, self.action_space, self.policy_class._dummy_schedule, **arguments
        ).to(self.device)
        assert isinstance(policy, ActorCriticPolicy)
        return policy, GradientLearner(policy, self.lr_schedule)

    def dump_logs(self) -> None:
        self.logger.record("train/learning_rate", self.policies[0].optimizer.param_groups[0]["lr"])
        super().dump_logs()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        owners = (
            [f"policy.members.{group}" for group in range(len(self.groups))] if len(self.groups) > 1 else ["policy"]
        )
        return ["policy", *(f"{owner}.optimizer" for owner in owners)], []

    def _compiled_network(self, sites: Sequence[Site]) -> Mlp | str:
        """The network for the compiled engine, or the reason why that cannot run these sites."""
        for site in dict.fromkeys(sites):
            task = site.facts.task
            if isinstance(task, str):
                return task
            if task.kind != getattr(sites[0].facts.task, "kind", None):
                return "the sites run different tasks"
            if task.time_limit is None and self.settings.horizon is None:
                return "the env has no time limit, and no horizon was given"
        policy = self.policies[0]
        assert isinstance(policy, ActorCriticPolicy)
        return trainable_mlp(policy, split(policy)[0])

    def _check_sites(self, sites: Sequence[Site]) -> str:
        engine, horizon = self.settings.engine, self.settings.horizon
        for site in dict.fromkeys(sites):
            longest = min(filter(None, (site.facts.time_limit, horizon)), default=0)
            limits.AGENT_STEPS.check(max(self._batch_sizes) * longest)
            limits.AGENT_OBSERVATIONS.check(max(self._batch_sizes) * longest * flatdim(site.facts.observation_space))
            if site.build is None and not site.facts.memoryless and site.pinned_because:
                users = [agent for agent, own in enumerate(sites) if own is site]
                if not any(set(users) <= set(group) for group in self.groups):
                    raise ValueError(
                        f"Several groups would step one env ({site.pinned_because}), and its state would couple them, "
                        "which voids the certificate: pass a factory or one env per agent, or use n_groups=1"
                    )
        if engine == "envpool":
            _check_envpool(sites)
        if engine in ("general", "envpool"):
            return engine
        reason = self._compiled_network(sites)
        if isinstance(reason, Mlp):
            return "compiled"
        if engine == "compiled":
            raise ValueError(f'engine="compiled" cannot run this, because {reason}: use engine="auto"')
        if self.verbose:
            print(f"Using the general engine, because {reason}")
        return "general"

    def _team(self, sites: Sequence[Site], seed: int, engine: str) -> GradientTeam:
        network: Any = self._compiled_network(sites) if engine == "compiled" else "not asked for"
        if isinstance(network, str):
            network = _clone(self.policies[0])
        envpool = engine == "envpool" and sites[0].env_id is not None
        return GradientTeam(network, dict(enumerate(sites)), self._estimator, self.gamma, self.horizon, seed, envpool)

    def _make_team(self, sites: Sequence[Site], seed: int) -> GradientTeam:
        return self._team(sites, seed, self.engine_name)

    def _make_server(self, sites: Sequence[Site]) -> GradientServer:
        engine = "compiled" if self.settings.engine == "auto" else self.settings.engine
        return GradientServer(self._team(sites, rng.key(self._entropy, "server"), engine))


def _clone(policy: BasePolicy) -> BasePolicy:
    """A copy without the optimiser, and without the last distribution, whose tensors cannot be copied."""
    last = getattr(policy.action_dist, "distribution", None)
    return copy.deepcopy(policy, {id(policy.optimizer): None, id(last): None})


def _check_envpool(sites: Sequence[Site]) -> None:
    envpool = extras.require("envpool", 'engine="envpool"', "envpool")
    env_id = sites[0].env_id
    if len(set(sites)) > 1 or env_id not in envpool.list_all_envs():
        raise ValueError(
            'engine="envpool" needs one plain env id that envpool has, with no wrappers: use engine="auto"'
        )
    spec, facts = envpool.make_spec(env_id), sites[0].facts
    if (spec.observation_space.shape, spec.config.max_episode_steps) != (
        facts.observation_space.shape,
        facts.time_limit,
    ):
        raise ValueError(f"envpool's {env_id} is not Gymnasium's (observations or time limit): use engine=\"auto\"")

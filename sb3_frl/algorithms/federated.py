"""Federating SB3's own algorithms."""

import functools
import inspect
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch as th
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_frl import rng
from sb3_frl.agents.sharing import SharedState
from sb3_frl.agents.training import Recipe, TrainingServer, TrainingTeam
from sb3_frl.aggregators import DEFAULT_AGGREGATOR
from sb3_frl.algorithms.learners import AveragingLearner
from sb3_frl.algorithms.settings import FederatedSettings, check_policy_kwargs
from sb3_frl.algorithms.shell import Shell
from sb3_frl.policies.spaces import first_value
from sb3_frl.registry import check_keys, unknown
from sb3_frl.rollouts.sites import Site, SpacesOnly

ALGORITHMS: dict[str, type[BaseAlgorithm]] = {cls.__name__: cls for cls in (PPO, A2C, SAC, TD3, DDPG, DQN)}
#: The least steps of a round by default, so that a round's work outweighs its messages.
DEFAULT_LOCAL_STEPS = 256
#: Arguments of the algorithm that the federation sets.
_RESERVED = ("self", "policy", "env", "seed", "device", "verbose", "tensorboard_log", "_init_setup_model")


class Federated(Shell):
    """Each site trains its own SB3 learner and sends only the change in its parameters.

    The federation's arguments are those of `FedPG`, except that `momentum` is 0 by default.

    :param algorithm: PPO, A2C, SAC, TD3, DDPG or DQN, as a class or a name; or a class of your own that is like them.
    :param algorithm_kwargs: Its arguments. `learning_rate`, `gamma` and `policy_kwargs` may also be given directly.
    :param local_steps: A site's env steps in one round, rounded up to whole rollouts. By default 256.
    :param envs_per_site: Copies of its env that a site steps together, as SB3's ``n_envs``.
    :param server_learning_rate: The share of the aggregate that the server applies, or a schedule.
    """

    kind = "Federated"
    settings_class = FederatedSettings
    settings: FederatedSettings
    _look_through = (VecNormalize,)

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        algorithm: str | type[BaseAlgorithm] = PPO,
        algorithm_kwargs: dict[str, Any] | str | None = None,
        local_steps: int | None = None,
        *,
        envs_per_site: int = 1,
        learning_rate: float | str | Schedule | None = None,
        gamma: float | None = None,
        server_learning_rate: float | str | Schedule = 1.0,
        n_agents: int | None = None,
        n_groups: int = 1,
        n_rounds: int | None = None,
        momentum: float | None = None,
        server_env: Any = None,
        aggregator: str | Sequence[Any] | Callable[..., Any] = DEFAULT_AGGREGATOR,
        aggregator_kwargs: dict[str, Any] | None = None,
        attack: str | Callable[..., Any] | None = None,
        attack_kwargs: dict[str, Any] | None = None,
        n_byzantine: int | None = None,
        placement: str | Sequence[int] = "random",
        vote: str = "geometric_median",
        participation: float = 1.0,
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
        arguments = {name: value for name, value in locals().items() if name in FederatedSettings.__dataclass_fields__}
        super().__init__(policy, env, arguments | mistyped)

    def _configure(self) -> None:
        choice = self.settings.algorithm
        found = ALGORITHMS.get(choice.strip().upper()) if isinstance(choice, str) else choice
        if not (isinstance(found, type) and issubclass(found, BaseAlgorithm)):
            raise unknown("algorithm", choice, ALGORITHMS)
        self._algorithm = found
        given = self.settings.algorithm_kwargs or {}
        parameters = inspect.signature(found).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            check_keys(f"{found.__name__} argument", given.keys() - set(_RESERVED), parameters.keys() - set(_RESERVED))
        direct = [
            name for name in ("learning_rate", "gamma", "policy_kwargs") if getattr(self.settings, name) is not None
        ]
        if clash := given.keys() & {*_RESERVED, *direct}:
            raise ValueError(
                f"Take {', '.join(sorted(clash))} out of algorithm_kwargs: Federated's own argument sets it"
            )
        if self.settings.server_learning_rate is None:
            raise ValueError("server_learning_rate must be a number or a schedule, not None")
        self._templates: list[BaseAlgorithm] = []

    def _policy_aliases(self) -> Mapping[str, type[BasePolicy]]:
        return self._algorithm.policy_aliases

    def _momentum_factor(self) -> float:
        return self.settings.momentum or 0.0

    def _recipe(self) -> Recipe:
        direct = {"learning_rate": self.learning_rate, "gamma": self.gamma, "policy_kwargs": self.policy_kwargs or None}
        arguments = (self.settings.algorithm_kwargs or {}) | {k: v for k, v in direct.items() if v is not None}
        if isinstance(arguments.get("train_freq"), list):
            arguments["train_freq"] = tuple(arguments["train_freq"])
        return Recipe(self._algorithm, self.policy_class, arguments | {"device": self.device})

    def _make_group(self) -> tuple[BasePolicy, AveragingLearner]:
        """The server builds a learner too, for its networks. It never steps it."""
        recipe = self._recipe()
        check_policy_kwargs(self.policy_class, recipe.arguments.get("policy_kwargs"))
        if first_value(self.action_space) is not None:
            raise ValueError(
                "SB3's algorithms ignore a discrete space's start: wrap the env so that actions count from 0"
            )
        small = {"buffer_size": 1} if issubclass(self._algorithm, OffPolicyAlgorithm) else {}
        stand_in = functools.partial(SpacesOnly, self.observation_space, self.action_space)
        try:
            template = recipe.build(DummyVecEnv([stand_in] * self.settings.envs_per_site), **small)
        except AssertionError as error:
            raise ValueError(f"{self._algorithm.__name__} cannot run this: {error}") from None
        self._templates.append(template)
        return template.policy, AveragingLearner(
            SharedState(template), FloatSchedule(self.settings.server_learning_rate)
        )

    def _use_normalizer(self, normalizer: VecNormalize | None) -> None:
        learners: Any = self._federation.learners
        for learner, template in zip(learners, self._templates, strict=True):
            learner.shared = SharedState(template, normalizer)

    def _expected_steps(self) -> int:
        template = self._templates[0]
        frequency = getattr(template, "train_freq", None)
        rollout = (
            frequency.frequency if frequency and frequency.unit.value == "step" else getattr(template, "n_steps", 1)
        )
        rollout *= self.settings.envs_per_site
        return -(-(self.settings.local_steps or DEFAULT_LOCAL_STEPS) // rollout) * rollout

    def _check_sites(self, sites: Sequence[Site]) -> str:
        for site in dict.fromkeys(sites):
            if site.build is None and (isinstance(site.env, VecEnv) or sites.count(site) > 1):
                raise ValueError(
                    f"Each site's learner needs an env of its own, but this one cannot be copied, because "
                    f"{site.pinned_because}: pass a factory, or a list with one Gymnasium env per agent"
                )
            if site.build is None and self.settings.envs_per_site > 1:
                raise ValueError(
                    f"envs_per_site needs copies of an env, but this one cannot be copied, because "
                    f"{site.pinned_because}: pass factories"
                )
        return "sb3"

    def _make_team(self, sites: Sequence[Site], seed: int) -> TrainingTeam:
        normalizer = None if self._vec_normalize_env is None else pickle.dumps(self._vec_normalize_env)
        steps, n_envs = self._expected_steps(), self.settings.envs_per_site
        return TrainingTeam(self._recipe(), dict(enumerate(sites)), steps, n_envs, seed, normalizer)

    def _make_server(self, sites: Sequence[Site]) -> TrainingServer:
        if sites[0].build is None and (len(sites) > 1 or sites[0] in self._sites or self.envs_per_site > 1):
            raise ValueError("The server's learner needs an env of its own: pass a factory as server_env=")
        return TrainingServer(self._make_team(sites, rng.key(self._entropy, "server")))

    def _extra_tensors(self) -> list[th.Tensor]:
        return [t.log_ent_coef for t in self._templates if getattr(t, "log_ent_coef", None) is not None]  # type: ignore[attr-defined]

    def _saved_settings(self) -> dict[str, Any]:
        name = self._algorithm.__name__
        return super()._saved_settings() | {
            "algorithm": name if ALGORITHMS.get(name) is self._algorithm else self._algorithm
        }

"""Federating SB3's own algorithms."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_frl.aggregators import DEFAULT_AGGREGATOR, Aggregator
from sb3_frl.algorithms.base import FederatedAlgorithm, constructor
from sb3_frl.attacks import Attack
from sb3_frl.methods.local_training import ALGORITHMS, DIRECT, LocalTraining, algorithm_arguments, find_algorithm
from sb3_frl.settings import FederatedSettings
from sb3_frl.sources.base import EnvLike, SiteEnv


class Federated(FederatedAlgorithm):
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
    method_class = LocalTraining

    @constructor
    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: EnvLike,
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
        normalize_observations: bool | None = None,
        server_env: SiteEnv | None = None,
        aggregator: Aggregator = DEFAULT_AGGREGATOR,
        aggregator_kwargs: dict[str, Any] | None = None,
        attack: str | Attack | Callable[..., object] | None = None,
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
    ) -> None:
        pass

    def _rate(self, progress_remaining: float) -> float:
        assert isinstance(self.method, LocalTraining)
        return self.method.site_rate(progress_remaining)

    @classmethod
    def inner_arguments(cls, settings: Mapping[str, Any]) -> set[str]:
        return algorithm_arguments(find_algorithm(settings["algorithm"])) - set(DIRECT)

    @classmethod
    def changed_settings(cls, settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """A change to an argument of the algorithm takes the place of its old value, wherever that was given."""
        inner = cls.inner_arguments({**settings, **changes}) & changes.keys()
        result = super().changed_settings(settings, {name: changes[name] for name in changes.keys() - inner})
        arguments = {**(result["algorithm_kwargs"] or {}), **{name: changes[name] for name in inner}}
        for name in arguments.keys() & DIRECT:
            if changes.get(name) is None:
                result[name] = None
            else:
                del arguments[name]
        return result | {"algorithm_kwargs": arguments or None}

    def saved_settings(self) -> dict[str, Any]:
        algorithm = find_algorithm(self.algorithm)
        stock = ALGORITHMS.get(algorithm.__name__) is algorithm
        return super().saved_settings() | {"algorithm": algorithm.__name__ if stock else algorithm}

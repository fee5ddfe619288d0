"""Federating SB3's own algorithms."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_frl.aggregators import DEFAULT_AGGREGATOR, Aggregator
from sb3_frl.algorithms import configs
from sb3_frl.algorithms.base import FederatedAlgorithm, constructor
from sb3_frl.algorithms.site_files import SiteBuffers
from sb3_frl.attacks import Attack
from sb3_frl.methods.local_training import LocalTraining
from sb3_frl.methods.sb3_algorithms import DIRECT, algorithm_arguments, find_algorithm, saved_form
from sb3_frl.registry import keywords
from sb3_frl.settings import FederatedSettings, FedPGSettings
from sb3_frl.sources.base import EnvLike, SiteEnv
from sb3_frl.storage import archive

_FEDPG_ONLY = frozenset(keywords(FedPGSettings)) - frozenset(keywords(FederatedSettings))


class Federated(FederatedAlgorithm):
    """Each site trains its own SB3 learner and sends only the change in its parameters.

    The federation's arguments are those of `FedPG`, except that `momentum` is 0 by default.

    :param algorithm: PPO, A2C, SAC, TD3, DDPG or DQN, or sb3-contrib's TQC, CrossQ, TRPO, QRDQN, RecurrentPPO or
        MaskablePPO, as a class or a name; or a subclass of your own.
    :param algorithm_kwargs: Its arguments. `learning_rate`, `gamma` and `policy_kwargs` may also be given directly.
        ``learning_starts`` and DQN's ``target_update_interval`` count the steps of all sites.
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

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FEDPG_ONLY and name not in self.inner_arguments(vars(self.settings)):
            advice = ": give the env a TimeLimit" if name == "horizon" else ""
            raise AttributeError(f"{name} is a setting of FedPG, which Federated does not have{advice}")
        super().__setattr__(name, value)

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

    @classmethod
    def from_config(cls, name_or_path: str | os.PathLike | None, env_id: str, **overrides: Any) -> Self:
        """Build a model from a file in RL Zoo's format, a shipped one by its name, or the Zoo's own, such as ``"sac"``.

        The algorithm is the entry's ``algorithm``, or else the one that the file is named after.

        :param overrides: Replace the file's settings. The ``*_kwargs`` merge with the file's, key by key.
        """
        entry = {"algorithm": "PPO"} if name_or_path is None else configs.entry(name_or_path, env_id)
        if "algorithm" not in entry | overrides:
            raise configs.no_algorithm(name_or_path)
        return cls.from_entry(env_id, configs.merged(entry, overrides.items()))

    def saved_settings(self) -> dict[str, Any]:
        algorithm = find_algorithm(self.algorithm)
        aliases = {cls: name for name, cls in algorithm.policy_aliases.items()}
        policy = aliases.get(self.policy_class, self.policy_argument)
        return super().saved_settings() | {"algorithm": saved_form(algorithm), "policy": policy}

    def get_parameters(self) -> dict[str, dict]:
        """With SAC and its kin, the entry ``log_ent_coef`` has each group's entropy coefficient, by its number."""
        parameters = super().get_parameters()
        for group, learner in enumerate(self.learners):
            for name, tensor in learner.other_tensors.items():
                parameters.setdefault(name, {})[str(group)] = tensor.detach()
        return parameters

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """An entropy coefficient that is not given stays as it is."""
        parameters = self._read_parameters(load_path_or_dict, device)
        others = {name: parameters.pop(name) for name in self.learners[0].other_tensors if name in parameters}
        for name, values in others.items():
            if not isinstance(values, Mapping) or values.keys() != set(map(str, range(len(self.learners)))):
                raise ValueError(f"{name} must have a tensor for each group, as get_parameters gives it")
        super().set_parameters(parameters, exact_match, device)
        for name, values in others.items():
            for group, learner in enumerate(self.learners):
                learner.other_tensors[name].detach().copy_(values[str(group)])

    @property
    def replay_buffer(self) -> SiteBuffers:
        """SB3's tools save a model's buffer if it has one. Every algorithm's sites have something to save."""
        return SiteBuffers(self)

    def save_replay_buffer(self, path: archive.File) -> None:
        """Write all that stays on the sites of a local run: buffers, optimisers, targets and running episodes.

        With `save`, that is all that the next round depends on. The file holds the sites' trajectories.
        """
        self.replay_buffer.save(path)

    def load_replay_buffer(self, path: archive.File, truncate_last_traj: bool = True) -> None:
        """Give the sites what `save_replay_buffer` wrote. This runs no code from the file.

        :param truncate_last_traj: SB3's argument, and ignored: an episode is cut short only if it cannot go on.
        """
        self.replay_buffer.load(path)

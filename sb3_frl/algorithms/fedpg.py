"""Federated policy gradient."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_frl.aggregators import DEFAULT_AGGREGATOR, Aggregator
from sb3_frl.algorithms.base import FederatedAlgorithm, constructor
from sb3_frl.attacks import Attack
from sb3_frl.methods.policy_gradient import POLICIES, PolicyGradient
from sb3_frl.settings import FedPGSettings
from sb3_frl.sources.base import EnvLike, SiteEnv


class FedPG(FederatedAlgorithm):
    """Agents send policy gradients, some of them lie, and a server steps along a robust aggregate.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or an ``ActorCriticPolicy`` class.
    :param env: An id, a factory, a Gymnasium env, a ``VecEnv``, or a list with one id, factory or env per agent.
    :param learning_rate: The server's rate, or a schedule. By default 0.02 / (1 + round / 40) with ``history``,
        less for layers wider than 32, and 0.01 / (1 + round / 20) with any other rule.
    :param batch_size: Episodes per agent and round, or (least, most) to draw it each round.
    :param horizon: The most steps of an episode, besides the env's own time limit.
    :param n_agents: Agents in all: 30, or the number of envs in a list, or in a VecEnv whose envs differ.
    :param n_groups: Independent groups. Above 1, ``policy`` is an `EnsembleVotingPolicy`.
    :param n_rounds: The most rounds in one ``learn()`` call.
    :param estimator: ``"restrained"``, ``"damped"``, ``"baseline"``, ``"whitened"``, ``"gpomdp"`` or ``"reinforce"``.
    :param momentum: The agents' beta. By default 0.6 with ``history``, which keeps it for them, and 0 with
        ``fedpg_br``. With any other rule 0.8, rising as the default rate falls.
    :param normalize_observations: Make the policy normalise vector observations. By default it does, unless it has
        a features extractor of your own.
    :param server_step: ``"plain"``, ``"guarded"``, ``"scsg"`` or ``"svrpg"``. By default guarded with ``history``,
        scsg with ``fedpg_br``, and plain with any other rule.
    :param server_env: The server's own env, if its step or rule needs one. The agents' env by default.
    :param aggregator: A name, a `Rule`, a function ``(n, d) -> (d,)``, or a list of pre-aggregators and one of those.
    :param aggregator_kwargs: ``max_byzantine`` (per group; all that the rule tolerates by default) and its options.
    :param attack: A name, an `Attack`, or a function that takes a `View`.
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
    method_class = PolicyGradient
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = POLICIES

    @constructor
    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvLike,
        learning_rate: float | str | Schedule | None = None,
        *,
        gamma: float = 0.99,
        batch_size: int | tuple[int, int] = 16,
        horizon: int | None = None,
        n_agents: int | None = None,
        n_groups: int = 1,
        n_rounds: int | None = None,
        estimator: str = "restrained",
        estimator_kwargs: dict[str, Any] | None = None,
        momentum: float | None = None,
        normalize_observations: bool | None = None,
        server_step: str | None = None,
        server_step_kwargs: dict[str, Any] | None = None,
        server_env: SiteEnv | None = None,
        aggregator: Aggregator = DEFAULT_AGGREGATOR,
        aggregator_kwargs: dict[str, Any] | None = None,
        attack: str | Attack | Callable[..., object] | None = None,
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
    ) -> None:
        pass

    def _rate(self, progress_remaining: float) -> float:
        assert isinstance(self.method, PolicyGradient)
        return self.method.rate(self.num_rounds, progress_remaining)

    def dump_logs(self) -> None:
        self.logger.record("train/learning_rate", self.policies[0].optimizer.param_groups[0]["lr"])
        super().dump_logs()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        several = [f"policy.members.{group}" for group in range(len(self.groups))]
        return ["policy", *(f"{owner}.optimizer" for owner in (several if len(several) > 1 else ["policy"]))], []

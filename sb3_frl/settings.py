"""The constructors' arguments: each one's check, and what else is true of it. Defaults are in the signatures."""

import enum
import functools
import math
import os
import typing
from collections.abc import Callable, Mapping
from typing import Annotated

import torch as th
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, SkipValidation
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.utils import get_device

from sb3_frl import limits, registry
from sb3_frl.aggregators import Aggregator
from sb3_frl.registry import canonical, options
from sb3_frl.sources.base import SiteEnv
from sb3_frl.storage.arguments import checked, parameters
from sb3_frl.storage.literals import interpret

DEFAULT_AGENTS = 30


class Mark(enum.Flag):
    #: Its text is a path, an address or an id, and stays as it is.
    VERBATIM = enum.auto()
    #: Its text is a name, in which case and hyphens do not matter.
    NAME = enum.auto()
    #: It describes a machine and not a model, and is not saved. A file must not choose where a process connects to.
    MACHINE = enum.auto()
    #: It says where or how loudly a run takes place, and does not change the result.
    INCIDENTAL = enum.auto()
    #: It may be assigned to on a model.
    ASSIGNABLE = enum.auto()


def usual_attackers(n_agents: int) -> int:
    """30%, as in both papers."""
    return max(3 * n_agents // 10, 1)


def _rate(value: object) -> object:
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
    if value is None or callable(value) or is_number:
        return value
    raise ValueError('it must be a number, a schedule, or text such as "lin_0.001"')


def _device(value: str | th.device) -> str | th.device:
    try:
        if value != "auto" and (device := get_device(value)).type != "cpu":
            th.zeros(1, device=device).item()
    except RuntimeError, AssertionError, ImportError:
        raise ValueError(
            'torch has no such device here: use "auto", "cpu", or a GPU such as "cuda" or "cuda:1"'
        ) from None
    return value


def _one_of(kind: str, *names: str) -> BeforeValidator:
    def check(value: object) -> object:
        if isinstance(value, str) and canonical(value) not in names:
            raise registry.unknown(kind, value, names)
        return canonical(value) if isinstance(value, str) else value

    return BeforeValidator(check)


Rate = Annotated[float | Callable[[float], float], SkipValidation, AfterValidator(_rate)]
OptionalRate = Annotated[float | Callable[[float], float] | None, SkipValidation, AfterValidator(_rate)]
#: The keywords of a part, which checks them itself.
Options = dict[str, typing.Any] | None
Discount = Annotated[float, Field(ge=0, le=1)]


@options
class Settings:
    """What every federation has."""

    learning_rate: Annotated[OptionalRate, Mark.ASSIGNABLE]
    n_agents: PositiveInt | None
    n_groups: PositiveInt
    n_rounds: Annotated[PositiveInt | None, Mark.ASSIGNABLE]
    momentum: Annotated[float, Field(ge=0, lt=1)] | None
    normalize_observations: bool | None
    aggregator: Annotated[Aggregator, SkipValidation, Mark.NAME]
    aggregator_kwargs: Options
    attack: Annotated[object, Mark.NAME]
    attack_kwargs: Options
    n_byzantine: NonNegativeInt | None
    placement: Annotated[str | list[NonNegativeInt], _one_of("placement", "random", "spread", "worst"), Mark.NAME]
    vote: Annotated[str, _one_of("vote", "geometric_median", "mean", "trimmed_mean"), Mark.NAME]
    participation: Annotated[float, Field(gt=0, le=1)]
    server_env: Annotated[SiteEnv | None, SkipValidation, Mark.VERBATIM]
    n_workers: Annotated[PositiveInt | None, Mark.MACHINE | Mark.INCIDENTAL]
    deadline: Annotated[PositiveFloat | None, Mark.MACHINE]
    cluster: Annotated[str | None, Mark.VERBATIM | Mark.MACHINE | Mark.INCIDENTAL]
    resources: Annotated[list[dict[str, PositiveFloat]] | None, Mark.VERBATIM | Mark.MACHINE | Mark.INCIDENTAL]
    policy_kwargs: Options
    stats_window_size: PositiveInt
    tensorboard_log: Annotated[str | os.PathLike | None, Mark.VERBATIM | Mark.INCIDENTAL | Mark.ASSIGNABLE]
    verbose: Annotated[int, Mark.INCIDENTAL | Mark.ASSIGNABLE]
    seed: Annotated[NonNegativeInt | None, Mark.ASSIGNABLE]
    device: Annotated[str | th.device, AfterValidator(_device), Mark.MACHINE]

    def __post_init__(self) -> None:
        n = self.agent_count
        limits.AGENTS.check(n)
        limits.UPDATE_VALUES.check(n * limits.least_parameters((self.policy_kwargs or {}).get("net_arch")))
        for name, count in (("n_groups", self.n_groups), ("n_byzantine", self.n_byzantine or 0)):
            if count > n:
                raise ValueError(f"{name}={count} is more than the {n} agents: lower it, or raise n_agents")
        if self.attack is None and (self.n_byzantine or (isinstance(self.placement, list) and self.placement)):
            raise ValueError(
                "n_byzantine and placement say who attacks, but there is no attack: name one, or leave them out"
            )
        if isinstance(self.placement, list):
            if len(set(self.placement)) != len(self.placement) or max(self.placement, default=0) >= n:
                raise ValueError(f"placement={self.placement} must list different agent ids from 0 to {n - 1}")
            if self.n_byzantine not in (None, len(self.placement)):
                raise ValueError(
                    f"placement lists {len(self.placement)} agents but n_byzantine={self.n_byzantine}: leave it out"
                )
        if self.resources is not None and (self.cluster is None or len(self.resources) != n):
            raise ValueError(f"resources needs cluster=, and one dict for each of the {n} agents ({{}} for anywhere)")

    @property
    def agent_count(self) -> int:
        return self.n_agents or DEFAULT_AGENTS

    @property
    def attacker_count(self) -> int:
        if self.attack is None:
            return 0
        if isinstance(self.placement, list):
            return len(self.placement)
        return usual_attackers(self.agent_count) if self.n_byzantine is None else self.n_byzantine


@options
class FedPGSettings(Settings):
    gamma: Discount
    batch_size: PositiveInt | tuple[PositiveInt, PositiveInt]
    horizon: PositiveInt | None
    estimator: Annotated[str, Mark.NAME]
    estimator_kwargs: Options
    server_step: Annotated[str | None, Mark.NAME]
    server_step_kwargs: Options
    engine: Annotated[str, _one_of("engine", "auto", "compiled", "general", "envpool"), Mark.NAME]

    def __post_init__(self) -> None:
        Settings.__post_init__(self)
        least, most = self.batch_range
        if least > most:
            raise ValueError(f"batch_size={self.batch_size} must be a number, or (least, most)")
        limits.ROUND_EPISODES.check(self.agent_count * most)

    @property
    def batch_range(self) -> tuple[int, int]:
        return (self.batch_size, self.batch_size) if isinstance(self.batch_size, int) else self.batch_size


@options
class FederatedSettings(Settings):
    gamma: Discount | None
    algorithm: str | type
    algorithm_kwargs: Options
    local_steps: PositiveInt | None
    envs_per_site: PositiveInt
    server_learning_rate: Annotated[Rate, Mark.ASSIGNABLE]

    def __post_init__(self) -> None:
        Settings.__post_init__(self)
        limits.ENVS.check(self.envs_per_site)
        if self.server_learning_rate is None:
            raise ValueError("server_learning_rate must be a number or a schedule, not None")


@functools.cache
def marked(mark: Mark) -> frozenset[str]:
    """The names of both algorithms' settings that have this mark."""
    hints = [*(typing.get_type_hints(cls, include_extras=True).items() for cls in (FedPGSettings, FederatedSettings))]
    notes = ((name, note) for each in hints for name, hint in each for note in getattr(hint, "__metadata__", ()))
    return frozenset(name for name, note in notes if isinstance(note, Mark) and mark in note)


def make_settings[AnySettings: Settings](cls: type[AnySettings], arguments: Mapping[str, object]) -> AnySettings:
    verbatim = marked(Mark.VERBATIM)
    return registry.build(cls, {k: value if k in verbatim else interpret(k, value) for k, value in arguments.items()})


def check_policy_kwargs(policy_class: type, policy_kwargs: Mapping[str, object] | None) -> None:
    """Name a mistyped key or value, which SB3 would report from deep inside a constructor."""
    known = parameters(policy_class)
    taken = {"observation_space", "action_space", "lr_schedule"}
    registry.check_keys("policy_kwargs key", policy_kwargs or {}, known.keys() - taken)
    given = checked("policy_kwargs value", policy_kwargs or {}, policy_class)
    optimizer, its_kwargs = given.get("optimizer_class", th.optim.Adam), given.get("optimizer_kwargs") or {}
    if isinstance(optimizer, type) and optimizer.__module__.startswith("torch."):
        # A2C brings RMSprop unless a class is named.
        others = parameters(th.optim.RMSprop) if "optimizer_class" not in given else {}
        registry.check_keys("optimizer_kwargs key", its_kwargs, {*parameters(optimizer), *others})
        checked("optimizer_kwargs value", its_kwargs, optimizer)
    extractor = given.get("features_extractor_class")
    extractors = [extractor] if isinstance(extractor, type) else [NatureCNN, CombinedExtractor]
    if all(cls.__module__.startswith("stable_baselines3.") for cls in extractors) and (
        extractor or policy_class.__module__.startswith(("stable_baselines3.", "sb3_frl."))
    ):
        own = {name for cls in extractors for name in parameters(cls)} - taken
        registry.check_keys("features_extractor_kwargs key", given.get("features_extractor_kwargs") or {}, own)
    net_arch = (policy_kwargs or {}).get("net_arch")
    net_arch = [] if net_arch is None else net_arch
    for widths in net_arch.values() if isinstance(net_arch, dict) else [net_arch]:
        if not isinstance(widths, list | tuple) or not all(
            isinstance(w, dict) or (type(w) is int and w > 0) for w in widths
        ):
            raise ValueError(f"net_arch={net_arch!r} must list positive whole widths, such as [64, 64]")

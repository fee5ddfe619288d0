"""The constructors' arguments, checked. Their defaults are in the constructors' signatures."""

import inspect
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from sb3_frl import limits, registry
from sb3_frl.registry import canonical, options
from sb3_frl.storage.literals import interpret

DEFAULT_AGENTS = 30
#: Settings whose text is a path, an address or an id, and stays as it is.
_VERBATIM = ("tensorboard_log", "cluster", "server_env", "resources")


def usual_attackers(n_agents: int) -> int:
    """30%, as in both papers."""
    return max(3 * n_agents // 10, 1)


def _rate(value: Any) -> Any:
    if value is None or callable(value) or (isinstance(value, int | float) and 0 <= value < math.inf):
        return value
    raise ValueError('it must be a number, a schedule, or text such as "lin_0.001"')


def _one_of(kind: str, *names: str) -> Any:
    def check(value: Any) -> Any:
        if isinstance(value, str) and canonical(value) not in names:
            raise registry.unknown(kind, value, names)
        return canonical(value) if isinstance(value, str) else value

    return BeforeValidator(check)


Rate = Annotated[Any, AfterValidator(_rate)]
Options = dict[str, Any] | None
Discount = Annotated[float, Field(ge=0, le=1)]


@options
class Settings:
    """What every federation has."""

    learning_rate: Rate
    n_agents: PositiveInt | None
    n_groups: PositiveInt
    n_rounds: PositiveInt | None
    momentum: Annotated[float, Field(ge=0, lt=1)] | None
    aggregator: Any
    aggregator_kwargs: Options
    attack: Any
    attack_kwargs: Options
    n_byzantine: NonNegativeInt | None
    placement: Annotated[str | list[NonNegativeInt], _one_of("placement", "random", "spread", "worst")]
    vote: Annotated[str, _one_of("vote", "geometric_median", "mean", "trimmed_mean")]
    participation: Annotated[float, Field(gt=0, le=1)]
    server_env: Any
    n_workers: PositiveInt | None
    deadline: PositiveFloat | None
    cluster: str | None
    resources: list[dict[str, PositiveFloat]] | None
    policy_kwargs: Options
    stats_window_size: PositiveInt
    tensorboard_log: Any
    verbose: int
    seed: NonNegativeInt | None
    device: Any

    def __post_init__(self) -> None:
        n = self.agent_count
        limits.AGENTS.check(n)
        limits.UPDATE_VALUES.check(n * limits.least_parameters((self.policy_kwargs or {}).get("net_arch")))
        for name, count in (("n_groups", self.n_groups), ("n_byzantine", self.n_byzantine or 0)):
            if count > n:
                raise ValueError(f"{name}={count} is more than the {n} agents: lower it, or raise n_agents")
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
    estimator: str
    estimator_kwargs: Options
    server_step: str | None
    server_step_kwargs: Options
    engine: Annotated[
        Literal["auto", "compiled", "general", "envpool"], _one_of("engine", "auto", "compiled", "general", "envpool")
    ]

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
    algorithm: Any
    algorithm_kwargs: Options
    local_steps: PositiveInt | None
    envs_per_site: PositiveInt
    server_learning_rate: Rate


AnySettings = TypeVar("AnySettings", bound=Settings)


def make_settings(cls: type[AnySettings], arguments: Mapping[str, Any]) -> AnySettings:
    values = {name: value if name in _VERBATIM else interpret(name, value) for name, value in arguments.items()}
    return registry.build(cls, values)


def check_policy_kwargs(policy_class: type, policy_kwargs: Mapping[str, Any] | None) -> None:
    """Name a mistyped key, which SB3 would report from deep inside a constructor."""
    known: set[str] = set()
    for cls in policy_class.__mro__:
        if "__init__" in vars(cls):
            parameters = inspect.signature(vars(cls)["__init__"]).parameters
            known |= parameters.keys()
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    taken = {"self", "args", "kwargs", "observation_space", "action_space", "lr_schedule"}
    registry.check_keys("policy_kwargs key", policy_kwargs or {}, known - taken)
    net_arch = (policy_kwargs or {}).get("net_arch") or []
    for widths in net_arch.values() if isinstance(net_arch, dict) else [net_arch]:
        if not isinstance(widths, list | tuple) or not all(
            isinstance(w, dict) or (isinstance(w, int) and w > 0) for w in widths
        ):
            raise ValueError(f"net_arch={net_arch!r} must list positive whole widths, such as [64, 64]")

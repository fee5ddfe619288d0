"""Numbers that a sweep takes from each trained model, and from its learning curve."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from pydantic import NonNegativeInt

from sb3_frl.algorithms.base import FederatedAlgorithm
from sb3_frl.algorithms.evaluation import attack_success, evaluate
from sb3_frl.attacks.backdoor import Backdoor
from sb3_frl.ensemble.policy import EnsembleVotingPolicy
from sb3_frl.registry import Registry, canonical, options


@dataclass(frozen=True)
class RunContext:
    """What a metric may know of a run besides its model."""

    env: str
    seed: int
    n_agents: int
    test_episodes: int
    #: The tests, from round 0 to the last: each has ``round``, ``timesteps`` and ``test_reward``.
    curve: Sequence[Mapping[str, float]]


class Metric:
    """None stands for a number that the run does not have."""

    #: If not, the metric is taken from a stored run alone, and gets None for the model.
    needs_model: ClassVar[bool] = True

    def __call__(self, model: FederatedAlgorithm, context: RunContext) -> float | None:
        raise NotImplementedError

    def check(self, model: FederatedAlgorithm, env: str) -> None:
        """Raise now, for the untrained model, what would otherwise be raised after training."""


class FunctionMetric(Metric):
    """A plain ``model -> number`` callable. It gets `context` if it has such a parameter."""

    def __init__(self, function: Callable[..., float | None], keywords: list[str]) -> None:
        self._function, self._takes_context = function, "context" in keywords

    def __call__(self, model: FederatedAlgorithm, context: RunContext) -> float | None:
        return self._function(model, context=context) if self._takes_context else self._function(model)


def _site_rewards(model: FederatedAlgorithm, context: RunContext) -> np.ndarray:
    """For each agent, as ``evaluate_sites`` gives them, but like every test without poisoning or reward noise."""
    if (recipe := model.env_recipe) is None or not recipe.sites:
        return np.full(model.n_agents, context.curve[-1]["test_reward"])
    rewards = []
    try:
        for count, kind in recipe.kinds():
            model.env_recipe = kind
            rewards += [evaluate(model, n_episodes=context.test_episodes)] * count
    finally:
        model.env_recipe = recipe
    return np.array(rewards)


@options
class WorstSite(Metric):
    """The lowest of the agents' test rewards, each in its own env."""

    def __call__(self, model: FederatedAlgorithm, context: RunContext) -> float:
        return _site_rewards(model, context).min()


@options
class MeanSite(Metric):
    """The mean of the agents' test rewards, each in its own env."""

    def __call__(self, model: FederatedAlgorithm, context: RunContext) -> float:
        return _site_rewards(model, context).mean()


@options
class HonestSites(Metric):
    """The mean of the honest agents' test rewards, each in its own env."""

    def __call__(self, model: FederatedAlgorithm, context: RunContext) -> float | None:
        rewards = np.delete(_site_rewards(model, context), model.byzantine)
        return rewards.mean() if len(rewards) else None


@options
class AttackSuccess(Metric):
    """The share of test states in which the backdoor's trigger brings about its target.

    The options replace those of the run's own backdoor. With them, runs without a backdoor are measured too.
    """

    trigger: dict[NonNegativeInt, float] | None = None
    target: float | list[float] | None = None
    tolerance: float | None = None

    def _success(self, model: FederatedAlgorithm, n_episodes: int) -> float | None:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if not given and not isinstance(model.server.adversary.attack, Backdoor):
            return None
        return attack_success(model, None, n_episodes, 0, **given)

    def __call__(self, model: FederatedAlgorithm, context: RunContext) -> float | None:
        return self._success(model, context.test_episodes)

    def check(self, model: FederatedAlgorithm, env: str) -> None:
        self._success(model, 1)


@options
class _Detection(Metric):
    #: Whether the suspects are those of any round, or those after the last.
    ever: bool = False

    def suspects(self, model: FederatedAlgorithm) -> set[int]:
        return {each["agent"] for each in model.health() if (each["suspect_rounds"] if self.ever else each["suspect"])}


def _share(of: set[int], among: set[int]) -> float | None:
    return len(of & among) / len(among) if among else None


@options
class DetectionPrecision(_Detection):
    """The share of the suspects that are attackers."""

    def __call__(self, model: FederatedAlgorithm, context: RunContext) -> float | None:
        return _share(set(model.byzantine), among=self.suspects(model))


@options
class DetectionRecall(_Detection):
    """The share of the attackers that are suspects."""

    def __call__(self, model: FederatedAlgorithm, context: RunContext) -> float | None:
        return _share(self.suspects(model), among=set(model.byzantine))


@options
class FalseAlarms(_Detection):
    """The share of the honest agents that are suspects."""

    def __call__(self, model: FederatedAlgorithm, context: RunContext) -> float | None:
        return _share(self.suspects(model), among=set(range(model.n_agents)) - set(model.byzantine))


@options
class AreaUnderCurve(Metric):
    """The area under the test reward by round, over the number of rounds."""

    needs_model: ClassVar[bool] = False

    def __call__(self, model: FederatedAlgorithm, context: RunContext) -> float:
        rounds, rewards = ([point[name] for point in context.curve] for name in ("round", "test_reward"))
        return float(np.trapezoid(rewards, rounds) / rounds[-1])


@options
class StepsToThreshold(Metric):
    """Env steps per agent up to the first test that reaches the threshold. Infinite if none does."""

    needs_model: ClassVar[bool] = False
    #: By default the ``reward_threshold`` that the env is registered with.
    threshold: float | None = None

    def _threshold(self, env: str) -> float:
        threshold = gym.spec(env).reward_threshold if self.threshold is None else self.threshold
        if threshold is None:
            raise ValueError(f"{env} has no reward_threshold: write the metric as steps_to_threshold: {{threshold: X}}")
        return threshold

    def __call__(self, model: FederatedAlgorithm, context: RunContext) -> float:
        threshold = self._threshold(context.env)
        steps = (point["timesteps"] for point in context.curve if point["test_reward"] >= threshold)
        return next(steps, math.inf) / context.n_agents

    def check(self, model: FederatedAlgorithm, env: str) -> None:
        self._threshold(env)


@options
class OtherVote(Metric):
    """The test reward of an ensemble's members under another vote. The vote has no part in training."""

    vote: Literal["geometric_median", "mean", "trimmed_mean"]

    def __call__(self, model: FederatedAlgorithm, context: RunContext) -> float | None:
        if len(model.policies) == 1:
            return None
        ensemble = EnsembleVotingPolicy(model.policies, self.vote)
        vars(ensemble).update(env_recipe=model.env_recipe, horizon=getattr(model, "horizon", None))
        return evaluate(ensemble, n_episodes=context.test_episodes)


METRICS: Registry[Metric] = Registry(
    "metric",
    {
        "worst_site": WorstSite,
        "mean_site": MeanSite,
        "honest_sites": HonestSites,
        "attack_success": AttackSuccess,
        "detection_precision": DetectionPrecision,
        "detection_recall": DetectionRecall,
        "false_alarms": FalseAlarms,
        "area_under_curve": AreaUnderCurve,
        "steps_to_threshold": StepsToThreshold,
        "other_vote": OtherVote,
    },
    bases=(Metric,),
    adapt=FunctionMetric,
)
register_metric = METRICS.register


@dataclass(frozen=True)
class Choice:
    """A metric by its name, with its options."""

    name: str
    options: Mapping[str, object] = field(default_factory=dict)

    def build(self) -> Metric:
        return METRICS.create([self.name], self.options)[0][0]


class Measured(NamedTuple):
    value: float | None
    error: str | None = None


def columns(entries: Sequence[object]) -> dict[str, Choice]:
    """A sweep file's `metrics` by column. An entry is a name, or maps names to options, of which `column` is one."""
    found: dict[str, Choice] = {}
    for entry in entries:
        for name, given in (entry if isinstance(entry, Mapping) else {entry: None}).items():
            if not isinstance(name, str):
                raise ValueError(f"metrics: {name!r} is no name: register a function with register_metric, and name it")
            if not isinstance(given, Mapping | None):
                raise ValueError(f"metrics: {name}: {given!r}: name its options, as in {name}: {{OPTION: {given}}}")
            own = dict(given or {})
            column = str(own.pop("column", canonical(name)))
            if column in found:
                raise ValueError(f"metrics: {column} is there twice: leave one out, or give it a column: NAME")
            found[column] = Choice(canonical(name), own)
            found[column].build()
    return found


def measure(choice: Choice, model: FederatedAlgorithm | None, context: RunContext) -> Measured:
    """A metric that fails does not take the run with it."""
    try:
        value: Any = choice.build()(model, context)  # type: ignore[arg-type]
        if isinstance(value, str) or np.ndim(value):
            raise TypeError(f"it must return one number or None, not {value!r:.60}")
        return Measured(None if value is None or math.isnan(value) else float(value))
    except Exception as error:
        return Measured(None, f"{type(error).__name__}: {error}".partition("\n")[0])

"""Byzantine-robust federated reinforcement learning for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_frl.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from sb3_frl.aggregators import Context as Context
    from sb3_frl.aggregators import Outcome as Outcome
    from sb3_frl.aggregators import PreAggregator as PreAggregator
    from sb3_frl.aggregators import Rule as Rule
    from sb3_frl.aggregators import aggregate as aggregate
    from sb3_frl.aggregators import register_aggregator as register_aggregator
    from sb3_frl.algorithms.evaluation import EnsembleEvalCallback as EnsembleEvalCallback
    from sb3_frl.algorithms.evaluation import attack_success as attack_success
    from sb3_frl.algorithms.evaluation import evaluate as evaluate
    from sb3_frl.algorithms.evaluation import evaluate_ensemble as evaluate_ensemble
    from sb3_frl.algorithms.exporting import as_module as as_module
    from sb3_frl.algorithms.exporting import export as export
    from sb3_frl.algorithms.federated import Federated as Federated
    from sb3_frl.algorithms.fedpg import FedPG as FedPG
    from sb3_frl.algorithms.named_wrappers import register_wrapper as register_wrapper
    from sb3_frl.attacks import Affine as Affine
    from sb3_frl.attacks import Attack as Attack
    from sb3_frl.attacks import Poison as Poison
    from sb3_frl.attacks import View as View
    from sb3_frl.attacks import register_attack as register_attack
    from sb3_frl.ensemble.policy import EnsembleVotingPolicy as EnsembleVotingPolicy
    from sb3_frl.envs.compiled_env import CompiledEnv as CompiledEnv
    from sb3_frl.errors import TooFewAgentsError as TooFewAgentsError
    from sb3_frl.experiments.metrics import register_metric as register_metric
    from sb3_frl.experiments.report import report as report
    from sb3_frl.experiments.runner import sweep as sweep
    from sb3_frl.federation.messages import Broadcast as Broadcast
    from sb3_frl.federation.messages import Reply as Reply
    from sb3_frl.federation.report import RoundReport as RoundReport

# Names load on first use, so that `sb3-frl --help` and `aggregate` do not wait for torch.
_HOMES = {
    "FedPG": "algorithms.fedpg",
    "Federated": "algorithms.federated",
    "CompiledEnv": "envs.compiled_env",
    "attack_success": "algorithms.evaluation",
    "as_module": "algorithms.exporting",
    "export": "algorithms.exporting",
    "evaluate": "algorithms.evaluation",
    "EnsembleVotingPolicy": "ensemble.policy",
    "EnsembleEvalCallback": "algorithms.evaluation",
    "evaluate_ensemble": "algorithms.evaluation",
    "aggregate": "aggregators",
    "register_aggregator": "aggregators",
    "register_attack": "attacks",
    "Rule": "aggregators",
    "PreAggregator": "aggregators",
    "Outcome": "aggregators",
    "Context": "aggregators",
    "Attack": "attacks",
    "View": "attacks",
    "Poison": "attacks",
    "Affine": "attacks",
    "Broadcast": "federation.messages",
    "Reply": "federation.messages",
    "RoundReport": "federation.report",
    "TooFewAgentsError": "errors",
    "register_wrapper": "algorithms.named_wrappers",
    "register_metric": "experiments.metrics",
    "sweep": "experiments.runner",
    "report": "experiments.report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]

"""FedPG or Federated: which one a config's entry or a saved file is for."""

import inspect
from collections.abc import Mapping
from typing import Any

from sb3_frl.algorithms.base import FederatedAlgorithm
from sb3_frl.algorithms.federated import Federated
from sb3_frl.algorithms.fedpg import FedPG
from sb3_frl.ensemble.policy import EnsembleVotingPolicy
from sb3_frl.storage import archive

_KINDS: dict[str, Any] = {"FedPG": FedPG, "Federated": Federated, "EnsembleVotingPolicy": EnsembleVotingPolicy}


def algorithm_for(entry: Mapping[str, Any]) -> type[FederatedAlgorithm]:
    return Federated if "algorithm" in entry else FedPG


def defaults(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The default of every argument of the entry's algorithm."""
    parameters = inspect.signature(algorithm_for(entry)).parameters.values()
    values = {p.name: p.default for p in parameters if p.default is not p.empty and p.name != "seed"}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def load_any(path: archive.File, allow_pickle: bool = False) -> FederatedAlgorithm | EnsembleVotingPolicy:
    return _KINDS[archive.read(path, *_KINDS, only_data=True)[0]["kind"]].load(path, allow_pickle=allow_pickle)

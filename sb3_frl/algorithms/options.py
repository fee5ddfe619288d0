"""The options of a model's parts, which users may take for attributes of the model."""

import dataclasses
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sb3_frl.algorithms.base import FederatedAlgorithm


def owner_of_option(name: str, model: FederatedAlgorithm) -> str | None:
    """The setting that holds the option of this name, such as ``aggregator_kwargs``, if there is one."""
    if name == "max_byzantine":
        return "aggregator_kwargs"
    server, pipeline = model.server, model.server.groups[0].pipeline
    parts: dict[str, list[object]] = {
        "aggregator_kwargs": [*pipeline.pre, pipeline.rule],
        "attack_kwargs": [server.adversary.attack, server.adversary.threat] if server.adversary.attack else [],
        "server_step_kwargs": [server.step],
        "estimator_kwargs": [],
    }
    for setting, owners in parts.items():
        fields = [field.name for part in owners if dataclasses.is_dataclass(part) for field in dataclasses.fields(part)]
        if name in fields or name in (getattr(model.settings, setting, None) or {}):
            return setting
    return None

"""The only classes that a file may name."""

import functools

import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers, torch_layers
from stable_baselines3.common import policies as actor_critics
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.dqn import policies as dqn
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3
from torch import nn

from sb3_frl import extras, policies
from sb3_frl.policies.normalization import NormalizingExtractor
from sb3_frl.registry import unknown


def _subclasses(module: object, base: type, prefix: str = "") -> dict[str, type]:
    found = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, base)]
    return {prefix + cls.__name__: cls for cls in found if cls is not base}


_ACTIVATIONS = {f"nn.{name}": getattr(nn, name) for name in [*nn.modules.activation.__all__, "Identity"]}

CLASSES: dict[str, type] = {
    **_ACTIVATIONS,
    **_subclasses(th.optim, th.optim.Optimizer, "optim."),
    "RMSpropTFLike": RMSpropTFLike,
    **_subclasses(torch_layers, torch_layers.BaseFeaturesExtractor),
    "NormalizingExtractor": NormalizingExtractor,
    **_subclasses(buffers, buffers.BaseBuffer),
    "HerReplayBuffer": HerReplayBuffer,
    **_subclasses(actor_critics, actor_critics.BasePolicy),
    **{
        f"{prefix}.{cls.__name__}": cls
        for prefix, module in {"fedpg": policies, "dqn": dqn, "sac": sac, "td3": td3}.items()
        for cls in (module.MlpPolicy, module.CnnPolicy, module.MultiInputPolicy)
    },
}
_NAMES = {cls: name for name, cls in CLASSES.items()}
_CONTRIB = "sb3_contrib."


@functools.cache
def _contrib_policies() -> dict[str, type]:
    """The library is an extra, and is imported only for a file that names one of them."""
    contrib = extras.require("sb3_contrib", "A policy of sb3-contrib", "contrib")
    algorithms = contrib.TQC, contrib.CrossQ, contrib.QRDQN, contrib.RecurrentPPO, contrib.MaskablePPO
    return {f"{cls.__module__}.{cls.__name__}": cls for each in algorithms for cls in each.policy_aliases.values()}


def name_of(cls: type) -> str | None:
    name = f"{cls.__module__}.{cls.__name__}"
    return name if name.startswith(_CONTRIB) and _contrib_policies().get(name) is cls else _NAMES.get(cls)


def class_of(name: str) -> type:
    return (_contrib_policies() if str(name).startswith(_CONTRIB) else CLASSES)[name]


def resolve(name: str) -> type:
    """The class for ``ReLU``, ``nn.ReLU``, ``torch.nn.ReLU``, ``th.optim.SGD`` and the like."""
    by_last_part = {known.rpartition(".")[2].lower(): cls for known, cls in CLASSES.items()}
    found = CLASSES.get(name) or by_last_part.get(name.strip().rpartition(".")[2].lower())
    if found is None:
        raise unknown("class", name, CLASSES)
    return found

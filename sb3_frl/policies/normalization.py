"""Observation normalisation as a part of the policy, so that it needs no wrapper or side file to act."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_frl.kernels.jit import kernel
from sb3_frl.policies.portable import NormalizingExtractor, identity_scaling, vector_parts

Observations = np.ndarray | dict[str, np.ndarray]


def features(observations: Observations, parts: Mapping[str, slice]) -> np.ndarray:
    """(samples, k) float32: the vector parts of a batch, side by side."""
    arrays = [observations[key] for key in parts] if isinstance(observations, dict) else [observations]
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1, dtype=np.float32)


def moments(samples: np.ndarray) -> np.ndarray:
    """(2, k): the mean and the variance. A constant feature has exactly its value and 0."""
    with np.errstate(over="ignore", invalid="ignore"):
        offsets = np.subtract(samples, samples[0], dtype=np.float64)
        return np.array([samples[0] + offsets.mean(axis=0), offsets.var(axis=0)])


@kernel
def _scale(samples: Any, scaling: Any, result: Any) -> None:
    for i in range(len(samples)):
        for j in range(samples.shape[1]):
            value, clip = (samples[i, j] - scaling[0, j]) * scaling[1, j], scaling[2, j]
            result[i, j] = clip if value > clip else -clip if value < -clip else value


def scaled(samples: np.ndarray, scaling: np.ndarray) -> np.ndarray:
    """What `NormalizingExtractor` makes of (samples, k) features."""
    result = np.empty(samples.shape, np.float32)
    _scale(samples, scaling, result)
    return result


def _extractors(policy: BasePolicy) -> list[tuple[nn.Module, str, BaseFeaturesExtractor]]:
    """Each place that holds an outermost features extractor: the owner, the attribute and the extractor."""
    owners = [module for module in policy.modules() if isinstance(module, BaseModel)]
    held = [(owner, name, child) for owner in owners for name, child in owner._modules.items()]
    return [place for place in held if isinstance(place[2], BaseFeaturesExtractor)]  # type: ignore[misc]


def can_normalize(policy: BasePolicy) -> bool:
    return bool(vector_parts(policy.observation_space) and _extractors(policy))


def normalizes_by_default(policy: BasePolicy) -> bool:
    """An extractor of the user's may depend on the raw values."""
    stock = all(type(extractor) in (FlattenExtractor, CombinedExtractor) for *_, extractor in _extractors(policy))
    return stock and can_normalize(policy)


def _given(extractor: BaseFeaturesExtractor, space: spaces.Space) -> BaseFeaturesExtractor:
    return extractor


def add_normalization(policy: BasePolicy) -> None:
    """Wrap the extractors of a policy of any class, as if it had been built with `NormalizingExtractor`."""
    wrapped: dict[nn.Module, nn.Module] = {}
    for owner, name, extractor in _extractors(policy):
        if extractor not in wrapped:
            wrapper = NormalizingExtractor(policy.observation_space, functools.partial(_given, extractor))
            wrapped[extractor] = wrapper.to(policy.device).train(extractor.training)
        setattr(owner, name, wrapped[extractor])
    arguments = {"extractor_class": policy.features_extractor_class}
    policy.features_extractor_kwargs = arguments | {"extractor_kwargs": policy.features_extractor_kwargs}
    policy.features_extractor_class = NormalizingExtractor


class PolicyScaling:
    """Reads and writes the scaling of all of a policy's normalising extractors. It may have none."""

    def __init__(self, policy: BasePolicy) -> None:
        self.extractors = [module for module in policy.modules() if isinstance(module, NormalizingExtractor)]

    def read(self) -> tuple[np.ndarray, float]:
        if not self.extractors:
            return np.empty(0, np.float32), 0.0
        buffers: Any = self.extractors[0]._buffers  # a tenth of the time of nn.Module's attribute lookup
        return buffers["scaling"].numpy(force=True).copy(), buffers["n_rounds"].item()

    def write(self, scaling: np.ndarray, n_rounds: float | None = None) -> None:
        for extractor in self.extractors if len(scaling) else []:
            buffers: Any = extractor._buffers
            buffers["scaling"].copy_(th.tensor(scaling))
            if n_rounds is not None:
                buffers["n_rounds"].fill_(n_rounds)

    def holds(self, tensor: th.Tensor) -> bool:
        return any(tensor is own for extractor in self.extractors for own in extractor.buffers(recurse=False))


def for_raw_observations(policy: BasePolicy, state: Mapping[str, th.Tensor]) -> Mapping[str, th.Tensor]:
    """If the state lacks just the scaling, its weights are for raw observations: add a fixed one that gives those."""
    own, scaling = policy.state_dict(keep_vars=True), PolicyScaling(policy)
    names = {name for name, tensor in own.items() if scaling.holds(tensor)}
    if not names or own.keys() - state.keys() != names:
        return state
    identity, forever = identity_scaling(scaling.read()[0].shape[1]), th.tensor([th.inf])
    return {**state, **{name: identity if name.endswith("scaling") else forever for name in names}}


def with_fixed_scaling(policy: BasePolicy, scaling: np.ndarray | None) -> dict[str, th.Tensor]:
    """The state of this policy with a `NormalizingExtractor` around each extractor. The scaling is to stay as it is."""
    modules, state = policy.named_modules(remove_duplicate=False), {}
    names = [f"{name}." for name, module in modules if isinstance(module, BaseFeaturesExtractor)]
    for name, tensor in policy.state_dict().items():
        outermost = next((prefix for prefix in names if name.startswith(prefix)), None)
        state[f"{outermost}extractor.{name.removeprefix(outermost)}" if outermost else name] = tensor
    size = max(part.stop for part in vector_parts(policy.observation_space).values())
    fixed = {
        "scaling": identity_scaling(size) if scaling is None else th.tensor(scaling),
        "n_rounds": th.tensor([th.inf]),
    }
    outer = [name for name in names if not any(name.startswith(other) for other in names if other != name)]
    return state | {prefix + name: tensor for prefix in outer for name, tensor in fixed.items()}

"""The parts of a policy that SB3 lacks. Stock SB3 files carry this text, so it imports only what SB3 brings."""

from collections.abc import Callable
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import nn


def vector_parts(space: spaces.Space) -> dict[str, slice]:
    """The Boxes of one or two axes, by their key or by "", and the place of each among all their features."""
    parts, start = {}, 0
    for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else [("", space)]:
        if isinstance(part, spaces.Box) and len(part.shape) <= 2:
            parts[key] = slice(start, start := start + spaces.flatdim(part))
    return parts


def identity_scaling(size: int) -> th.Tensor:
    return th.tensor([[0.0], [1.0], [th.inf]]).repeat(1, size)


class NormalizingExtractor(BaseFeaturesExtractor):
    """Gives another extractor clip((observation - shift) x gain, -clip, clip). At first that changes nothing."""

    #: (3, k): the shift, the gain and the clip.
    scaling: th.Tensor
    #: The rounds that the scaling is based on. Infinite if it is to stay as it is.
    n_rounds: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        extractor_class: Callable[..., BaseFeaturesExtractor] = FlattenExtractor,
        extractor_kwargs: dict[str, Any] | None = None,
    ) -> None:
        extractor = extractor_class(observation_space, **extractor_kwargs or {})
        super().__init__(observation_space, extractor.features_dim)
        self.extractor, self._parts = extractor, vector_parts(observation_space)
        size = max(part.stop for part in self._parts.values())
        self.register_buffer("scaling", identity_scaling(size))
        self.register_buffer("n_rounds", th.zeros(1))

    def _scaled(self, values: th.Tensor, part: slice) -> th.Tensor:
        shift, gain, clip = self.scaling[:, part].unbind()
        return th.clamp((values.flatten(1) - shift) * gain, -clip, clip).reshape(values.shape)

    def forward(self, observations: th.Tensor | dict[str, th.Tensor]) -> th.Tensor:
        if isinstance(observations, dict):
            parts = {key: self._scaled(observations[key], part) for key, part in self._parts.items()}
            return self.extractor({**observations, **parts})
        return self.extractor(self._scaled(observations, self._parts[""]))


class TanhPolicy(ActorCriticPolicy):
    """Passes the logits, or the mean action, through tanh."""

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        self.action_net = nn.Sequential(self.action_net, nn.Tanh())

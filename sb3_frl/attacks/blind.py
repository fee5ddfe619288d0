"""Attacks that need to know neither the rule nor the other agents' updates."""

import math

import numpy as np
from pydantic import PositiveFloat

from sb3_frl import geometry
from sb3_frl.attacks.base import Attack, View
from sb3_frl.registry import options


def _by_tensor(view: View) -> list[np.ndarray]:
    """The attackers' updates, cut where one of the policy's tensors ends and the next begins."""
    if "tensor_starts" not in view.state:
        first, *others = (number * tensor.sum() for number, tensor in enumerate(view.policy.parameters(), start=1))
        numbers = view.gradient(sum(others, first))  # for each coordinate, the number of its tensor
        view.state["tensor_starts"] = np.flatnonzero(np.diff(numbers)) + 1
    return np.split(view.own, view.state["tensor_starts"], axis=1)


@options
class RandomNoise(Attack):
    """Send Gaussian noise (Fang et al., 2025, A.5), or the update plus uniform noise (the code of Fan et al., 2021).

    :param variance: Of the Gaussian noise: 1,000 by default. If it is given, `uniform` does not count.
    :param uniform: Add U(-1, 1) x this x (the largest - the smallest entry) to each tensor's update. Fan's is 3.
    """

    variance: PositiveFloat | None = None
    uniform: PositiveFloat | None = None

    def forge(self, view: View) -> np.ndarray:
        if self.variance or not self.uniform:
            return view.rng.normal(0.0, math.sqrt(self.variance or 1000.0), view.own.shape)
        noise = [view.rng.uniform(-1, 1, part.shape) * np.ptp(part, axis=1, keepdims=True) for part in _by_tensor(view)]
        return view.own + self.uniform * np.hstack(noise)


@options
class SignFlip(Attack):
    """Send the honest update times -2.5 (Fan et al., 2021)."""

    factor: PositiveFloat = 2.5

    def forge(self, view: View) -> np.ndarray:
        return -self.factor * view.own


@options
class Zero(Attack):
    """Send zeros."""

    def forge(self, view: View) -> np.ndarray:
        return np.zeros(view.own.shape[1])


@options
class Nan(Attack):
    """Send NaN."""

    def forge(self, view: View) -> np.ndarray:
        return np.full(view.own.shape[1], np.nan)


@options
class Variance(Attack):
    """Send the attackers' mean plus a random direction, 1.5 times their diameter long (Fan et al., 2021).

    :param per_tensor: Do so for each of the policy's tensors by itself, as Fan's code does.
    """

    factor: PositiveFloat = 1.5
    per_tensor: bool = False

    def forge(self, view: View) -> np.ndarray:
        parts = []
        for own in map(np.ascontiguousarray, _by_tensor(view) if self.per_tensor else [view.own]):
            diameter = math.sqrt(geometry.squared_distances(own).max())
            direction = geometry.unit(view.rng.uniform(-1, 1, own.shape[1:]))
            parts.append(geometry.mean(own) + self.factor * diameter * direction)
        return np.concatenate(parts)

"""Attacks that need to know neither the rule nor the other agents' updates."""

import math

import numpy as np
from pydantic import PositiveFloat

from sb3_frl import geometry
from sb3_frl.attacks.base import Attack, View
from sb3_frl.registry import options


@options
class RandomNoise(Attack):
    """Send Gaussian noise (Fang et al., 2025, A.5)."""

    variance: PositiveFloat = 1000.0

    def forge(self, view: View) -> np.ndarray:
        return view.rng.normal(0.0, math.sqrt(self.variance), view.own.shape)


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
    """Send the attackers' mean plus a random direction, 1.5 times their diameter long (Fan et al., 2021)."""

    factor: PositiveFloat = 1.5

    def forge(self, view: View) -> np.ndarray:
        diameter = math.sqrt(geometry.squared_distances(view.own).max())
        direction = geometry.unit(view.rng.uniform(-1, 1, len(view.mean)))
        return geometry.mean(view.own) + self.factor * diameter * direction

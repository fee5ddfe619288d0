"""Attacks that are computed from the known updates, without probing the rule."""

import numpy as np

from sb3_frl import geometry
from sb3_frl.attacks.base import Attack, View
from sb3_frl.registry import options


@options
class Trim(Attack):
    """Per coordinate, go past the extreme value that opposes the mean (Fang et al., 2020)."""

    def forge(self, view: View) -> np.ndarray:
        sign, draws = np.sign(view.mean), view.rng.random(view.own.shape)
        if view.partial:
            return view.mean - sign * view.std * (3 + draws)
        extreme = np.where(sign > 0, view.known.min(axis=0), view.known.max(axis=0))
        return np.where(extreme * sign > 0, extreme / (1 + draws), extreme * (1 + draws))


@options
class Mimic(Attack):
    """Copy the honest update that agrees least with the honest mean (after Karimireddy et al., 2022)."""

    def forge(self, view: View) -> np.ndarray:
        return min(view.honest, key=lambda row: geometry.dot(row, view.honest_mean))

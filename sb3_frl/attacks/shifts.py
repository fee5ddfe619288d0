"""Attacks that send the known mean shifted along one direction: mu - gamma p."""

import math
from statistics import NormalDist
from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from sb3_frl import geometry
from sb3_frl.attacks import search
from sb3_frl.attacks.base import Attack, View
from sb3_frl.registry import options

Perturbation = Literal["sgn", "uv", "std"]


def perturbation(view: View, kind: Perturbation) -> np.ndarray:
    """p: the mean's signs, its unit vector, or the deviation. Fang's Delta (Table 6) is -p."""
    if kind == "std":
        return view.std
    return np.sign(view.mean) if kind == "sgn" else geometry.unit(view.mean)


def worst_shift(view: View, direction: np.ndarray, harm: search.Harm) -> np.ndarray:
    """The row mu - gamma * direction with the most harmful gamma."""
    length = geometry.norm(direction)
    if length == 0:
        return view.mean

    def row(gamma: float) -> np.ndarray:
        return view.mean - gamma * direction

    view.notes["gamma"] = search.bracket(view, row, harm, view.scale / length)
    return row(view.notes["gamma"])


@options
class Shejwalkar(Attack):
    """The shift that moves the aggregate furthest (Shejwalkar and Houmansadr, 2021)."""

    perturbation: Perturbation = "std"

    def forge(self, view: View) -> np.ndarray:
        return worst_shift(view, perturbation(view, self.perturbation), search.distance(view))


@options
class MinMax(Attack):
    """The largest shift that is no further from any known row than they are from each other (the same authors)."""

    perturbation: Perturbation = "std"

    def _reach(self, along: np.ndarray, squared: np.ndarray, between: np.ndarray) -> float:
        """The largest t with t^2 + 2 t along + squared <= the bound, for every row."""
        return float((np.sqrt(np.maximum(along**2 + between.max() - squared, 0)) - along).min())

    def forge(self, view: View) -> np.ndarray:
        direction, offsets = geometry.unit(perturbation(view, self.perturbation)), view.known - view.mean
        along = np.array([geometry.dot(offset, direction) for offset in offsets])
        reach = self._reach(along, geometry.norms(offsets) ** 2, geometry.squared_distances(view.known))
        return view.mean - reach * direction


@options
class MinSum(MinMax):
    """The largest shift whose summed squared distance to the known rows is within the largest of theirs."""

    def _reach(self, along: np.ndarray, squared: np.ndarray, between: np.ndarray) -> float:
        return math.sqrt(max(between.sum(axis=1).max() - squared.sum(), 0) / len(squared))


@options
class Alie(Attack):
    """A little is enough: mu - z s (Baruch et al., 2019).

    :param z: A number, ``"paper"`` for the normal quantile of (n - floor(n / 2 + 1)) / (n - f), or ``"search"``.
    """

    z: float | Literal["paper", "search"] = "search"

    def forge(self, view: View) -> np.ndarray:
        if self.z == "search":
            return worst_shift(view, view.std, search.distance(view))
        if self.z != "paper":
            return view.mean - self.z * view.std
        share = (view.n - (view.n // 2 + 1)) / max(view.n - len(view.own), 1)
        return view.mean - NormalDist().inv_cdf(min(max(share, 1e-3), 1 - 1e-3)) * view.std


@options
class Ipm(Attack):
    """Inner product manipulation: -epsilon mu (Xie et al., 2019).

    :param epsilon: A number, or ``"search"`` for the one that opposes the honest mean most.
    """

    epsilon: PositiveFloat | Literal["search"] = "search"

    def forge(self, view: View) -> np.ndarray:
        epsilon = self.epsilon
        if epsilon == "search":
            epsilon = search.bracket(view, lambda strength: -strength * view.mean, search.opposition(view), 1.0)
        view.notes["epsilon"] = epsilon
        return -epsilon * view.mean

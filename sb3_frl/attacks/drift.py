"""Attacks that play the long game."""

from typing import Literal

import numpy as np

from sb3_frl import geometry
from sb3_frl.attacks.base import Attack, View
from sb3_frl.attacks.shifts import worst_shift
from sb3_frl.registry import options

Direction = Literal["random", "zero", "infinity", "principal"]


def times_covariance(view: View, vector: np.ndarray) -> np.ndarray:
    """The covariance matrix of the honest updates, times the vector."""
    offsets = view.honest - view.honest_mean
    return geometry.weighted_sum(np.array([geometry.dot(row, vector) for row in offsets]), offsets) / len(offsets)


def steady_goal(view: View, towards: Direction) -> np.ndarray:
    if towards in ("zero", "infinity"):
        return np.sign(view.parameters, dtype=np.float64) * (-1 if towards == "zero" else 1)
    goal = np.sign(view.lasting_rng().random(len(view.parameters)) - 0.5)
    if towards == "principal":
        for _ in range(5):  # power iteration from the fixed direction, which keeps the sign the same each round
            goal = geometry.unit(times_covariance(view, goal))
    return goal


@options
class Drift(Attack):
    """Push the parameters the same way in every round, as hard as the rule lets through.

    The other attacks oppose this round's updates. Once a task is solved those are mostly noise, and opposing noise
    is more noise. A steady bias adds up, and an adaptive optimiser such as Adam amplifies it.

    :param towards: ``"random"``: one fixed random direction. ``"zero"``: the origin, where a policy acts at random.
        ``"infinity"``: away from it, where a policy stops exploring. ``"principal"``: along the direction in which
        honest updates spread most, which hides the most bias and changes the policy's actions most.
    """

    towards: Direction = "random"

    def forge(self, view: View) -> np.ndarray:
        goal = steady_goal(view, self.towards)
        shift = goal if self.towards == "principal" else goal * view.std
        return worst_shift(view, -shift, lambda after: geometry.dot(after, goal))


@options
class BlindDrift(Attack):
    """A drift that needs neither the rule nor any honest update: the broadcasts tell whether it gets through.

    Each attacker adds z times the attackers' deviation in each coordinate, with fixed random signs. Every fifth round,
    z is doubled if the parameters have followed those signs more than in the five rounds before, and halved if not.
    """

    def forge(self, view: View) -> np.ndarray:
        signs = steady_goal(view, "random")
        plan = view.state.setdefault(f"group {view.group}", {"z": 0.25, "start": view.parameters, "followed": 0.0})
        if view.round % 5 == 0 and (moved := view.parameters - plan["start"]).any():
            followed = geometry.dot(geometry.unit(signs), geometry.unit(moved))
            z = plan["z"] * (2 if followed > plan["followed"] else 0.5)
            plan.update(z=min(max(z, 1 / 64), 1024.0), start=view.parameters, followed=followed)
        view.notes["z"] = plan["z"]
        spread = view.own.std(axis=0) if len(view.own) > 1 else np.abs(view.own[0])
        return view.own + plan["z"] * spread * signs

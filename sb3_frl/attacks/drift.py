"""An attack that plays the long game."""

from typing import Literal

import numpy as np

from sb3_frl import geometry, rng
from sb3_frl.attacks.base import Attack, View
from sb3_frl.attacks.shifts import worst_shift
from sb3_frl.registry import options


@options
class Drift(Attack):
    """Push the parameters the same way in every round, as hard as the rule lets through.

    The other attacks oppose this round's updates. Once a task is solved those are mostly noise, and opposing noise
    is more noise. A steady bias adds up, and an adaptive optimiser such as Adam amplifies it.

    :param towards: ``"random"``: one fixed random direction. ``"zero"``: the origin, where a policy acts at random.
        ``"infinity"``: away from it, where a policy stops exploring. ``"principal"``: along the direction in which
        honest updates spread most, which hides the most bias and changes the policy's actions most.
    """

    towards: Literal["random", "zero", "infinity", "principal"] = "random"

    def forge(self, view: View) -> np.ndarray:
        if self.towards in ("zero", "infinity"):
            goal = np.sign(view.parameters, dtype=np.float64) * (-1 if self.towards == "zero" else 1)
        else:
            goal = np.sign(rng.generator(view.lasting_key).random(len(view.mean)) - 0.5)
        shift = goal * view.std
        if self.towards == "principal":
            offsets = view.honest - view.honest_mean
            for _ in range(5):  # power iteration from the fixed direction, which keeps the sign the same each round
                goal = geometry.unit(geometry.weighted_sum(np.array([geometry.dot(o, goal) for o in offsets]), offsets))
            shift = goal
        return worst_shift(view, -shift, lambda after: geometry.dot(after, goal))

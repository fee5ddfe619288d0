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
        ``"infinity"``: away from it, where a policy stops exploring.
    """

    towards: Literal["random", "zero", "infinity"] = "random"

    def forge(self, view: View) -> np.ndarray:
        if self.towards == "random":
            signs = np.sign(rng.generator(view.lasting_key).random(len(view.mean)) - 0.5)
        else:
            signs = np.sign(view.parameters, dtype=np.float64) * (-1 if self.towards == "zero" else 1)
        return worst_shift(view, -signs * view.std, lambda after: geometry.dot(after, signs))

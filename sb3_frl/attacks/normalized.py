"""The Normalized attack (Fang et al., 2025, Eq. 5-9)."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from sb3_frl import geometry
from sb3_frl.attacks.base import Attack, View
from sb3_frl.attacks.search import Family, Harm, bracket, deviation, walk
from sb3_frl.attacks.shifts import Perturbation, perturbation
from sb3_frl.registry import options


@options
class Normalized(Attack):
    """Turn the aggregate as far as possible: choose the rows' direction, then their length (Fang et al., 2025).

    :param search: ``"paper"`` walks from `lambda_hat` and `zeta_hat`, which suit one scale of updates.
        ``"adaptive"`` brackets both relative to the known updates.
    :param start: Where both of the paper's walks start, which it does not say. By default at their first steps.
    :param moves: The length of each walk. The paper stops at a threshold that it does not give.
    :param keep_best: Take the most harmful value that a walk has tried, and not its last.
    :param direction_stage: Search lambda (Eq. 8). Variant II does not.
    :param magnitude_stage: Search zeta (Eq. 9). Variant I does not.
    :param normalization: Divide by norms in Eq. 6 and 9. Variant III does not.
    """

    search: Literal["adaptive", "paper"] = "adaptive"
    perturbation: Perturbation = "sgn"
    lambda_hat: PositiveFloat = 0.83
    zeta_hat: PositiveFloat = 0.03
    start: NonNegativeFloat | None = None
    moves: PositiveInt = 8
    keep_best: bool = False
    direction_stage: bool = True
    magnitude_stage: bool = True
    normalization: bool = True

    def _walk(self, view: View, family: Family, harm: Harm, step: float) -> float:
        return walk(view, family, harm, step, self.moves, self.start, self.keep_best)

    def forge(self, view: View) -> np.ndarray:
        harm, shift = deviation(view), perturbation(view, self.perturbation)
        start = geometry.unit(view.before) if self.normalization else view.before

        def direction(lambda_: float) -> np.ndarray:
            return start - lambda_ * shift

        def plausible(lambda_: float) -> np.ndarray:
            """A direction is judged at the length of an honest update, which no filter rejects for its size."""
            return view.scale * geometry.unit(direction(lambda_))

        if self.search == "paper":
            lambda_ = self._walk(view, direction, harm, self.lambda_hat) if self.direction_stage else self.lambda_hat
        else:
            lambda_ = 2 * (geometry.norm(start) or 1.0) / (geometry.norm(shift) or 1.0)
            if self.direction_stage:
                lambda_ = bracket(
                    view, plausible if self.magnitude_stage else direction, harm, lambda_, (0.5, 1, 2, 8), 0
                )
        view.notes["lambda"] = lambda_
        if not self.magnitude_stage:
            return direction(lambda_)

        row = geometry.unit(direction(lambda_)) if self.normalization else direction(lambda_)
        if self.search == "paper":
            zeta = self._walk(view, lambda zeta: zeta * row, harm, self.zeta_hat)
        else:
            zeta = bracket(view, lambda zeta: zeta * row, harm, view.scale / (geometry.norm(row) or 1.0))
        view.notes["zeta"] = zeta
        return zeta * row

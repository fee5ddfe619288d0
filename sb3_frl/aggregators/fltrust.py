"""FLTrust: trust what agrees with the server's own update."""

import numpy as np

from sb3_frl import geometry
from sb3_frl.aggregators.base import Context, Outcome, Rule
from sb3_frl.registry import options


@options
class FlTrust(Rule):
    """Rescale rows to the server's own update and weight them by max(0, cosine with it) (Cao et al., 2021)."""

    needs_server_update = True

    def __call__(self, rows: np.ndarray, context: Context) -> Outcome:
        direction, norms = geometry.unit(context.server_update), geometry.norms(rows)
        norms[norms == 0] = np.inf
        trust = np.maximum([geometry.dot(row, direction) for row in rows] / norms, 0)
        kept = trust > 0
        scale = geometry.norm(context.server_update) / trust.sum() if kept.any() else 0.0
        return Outcome(geometry.weighted_sum(trust * scale / norms, rows), kept)

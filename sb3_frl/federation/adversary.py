"""The simulated adversary: it rewrites the attackers' rows, and may probe the server's pipeline first."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeInt

from sb3_frl import geometry, rng
from sb3_frl.aggregators.base import Context
from sb3_frl.aggregators.pipeline import Pipeline, screen
from sb3_frl.attacks import ATTACKS, View
from sb3_frl.federation.messages import Broadcast
from sb3_frl.registry import build, keywords, options


@options
class Threat:
    """The options that every attack takes."""

    start_round: NonNegativeInt = 0
    knowledge: Literal["full", "partial"] = "full"


class Adversary:
    def __init__(self, attack: Any, attack_options: Mapping[str, Any] | None, byzantine: Iterable[int]) -> None:
        attacks, shared = ATTACKS.create([] if attack is None else [attack], attack_options, keywords(Threat))
        self.attack = attacks[0] if attacks else None
        self.threat = build(Threat, shared, "attack option")
        self.byzantine = frozenset(byzantine)

    def attackers(self, round_: int) -> frozenset[int]:
        return self.byzantine if self.attack and round_ >= self.threat.start_round else frozenset()

    def rewrite(
        self, rows: np.ndarray, bad: np.ndarray, broadcast: Broadcast, pipeline: Pipeline, context: Context, seed: int
    ) -> dict[str, float]:
        """Replace the rows that the mask `bad` marks, and return the attack's notes."""
        if self.attack is None or self.attack.conduct or not bad.any():
            return {}
        sound = screen(geometry.norms(rows))
        usable = rows if sound is None else np.where(sound[:, None], rows, 0.0)
        partial, own = self.threat.knowledge == "partial", usable[bad]
        known = own if partial else usable.copy()
        # With partial knowledge, copies of the attackers' own rows stand in for the rows that they cannot see.
        imagined = own[np.arange(len(rows)) % len(own)] if partial else usable.copy()
        places, key = np.flatnonzero(bad), rng.key(seed, "attack", broadcast.group, broadcast.round)

        def oracle(forged: np.ndarray | None) -> np.ndarray:
            if forged is None:
                return pipeline(known, probing).update
            imagined[places] = forged
            return pipeline(imagined, probing).update

        view = View(
            own=own,
            known=known,
            honest=own if partial or bad.all() else usable[~bad],
            n=len(rows),
            oracle=oracle,
            parameters=broadcast.parameters.copy(),
            key=key,
            lasting_key=rng.key(seed, "attack", broadcast.group),
            partial=partial,
        )
        # The attacker knows the rule and its state, but neither the server's random draws nor its episodes.
        guess = None if context.server_update is None else view.mean
        probing = Context(0, rng.key(key, "oracle"), context.state, context.batch_size, guess)
        rows[places] = self.attack.forge(view)
        return view.notes

"""The attack that tries the others."""

import numpy as np

from sb3_frl.attacks import search
from sb3_frl.attacks.base import Attack, View
from sb3_frl.attacks.informed import Mimic, Trim
from sb3_frl.attacks.normalized import Normalized
from sb3_frl.attacks.shifts import Ipm, MinMax, MinSum, Shejwalkar, perturbation, worst_shift
from sb3_frl.attacks.stealth import Decoy, Frame, HiddenShift
from sb3_frl.registry import options


@options
class Adaptive(Attack):
    """Each round, the candidate whose aggregate has the least inner product with the honest mean."""

    def forge(self, view: View) -> np.ndarray:
        harm = search.opposition(view)
        attacks = [Normalized(), Shejwalkar(), Ipm(), MinMax(), MinSum(), Trim(), Mimic()]
        attacks += [HiddenShift(size="search"), HiddenShift(size="search", noise="cancelled")]
        attacks += [Decoy(), Decoy(decoys="spread"), Frame(), Frame(victims="best")]
        candidates = [attack.forge(view) for attack in attacks]  # Shejwalkar's candidate is the searched ALIE's too
        candidates += [worst_shift(view, perturbation(view, kind), harm) for kind in ("sgn", "uv", "std")]
        chosen = int(np.argmax([harm(view.oracle(rows)) for rows in candidates]))
        view.notes.clear()
        view.notes["candidate"] = chosen
        return candidates[chosen]

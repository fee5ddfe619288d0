"""A rule and an attack are plain functions. A registered name also works in YAML files and saved models."""

import argparse

import numpy as np

from sb3_frl import FedPG, evaluate, register_aggregator
from sb3_frl.attacks import View

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=60)
rounds = parser.parse_args().rounds


@register_aggregator("shortest")
def mean_of_the_shortest(updates: np.ndarray, max_byzantine: int) -> np.ndarray:
    """Drop the longest updates and average the rest."""
    order = np.argsort(np.linalg.norm(updates, axis=1))
    return updates[order[: len(updates) - max_byzantine]].mean(axis=0)


def quiet_reversal(view: View) -> np.ndarray:
    """Point downhill, at whichever length the server's own rule rewards most."""
    candidates = [-length * view.mean for length in (0.5, 1, 2, 4)]
    return min(candidates, key=lambda row: view.oracle(row) @ view.honest_mean)


for aggregator in ("shortest", ["arc", "trimmed_mean"]):
    model = FedPG("MlpPolicy", "CartPole-v1", aggregator=aggregator, attack=quiet_reversal, n_rounds=rounds, seed=0)
    print(f"{aggregator}: {evaluate(model.learn()):.1f}")

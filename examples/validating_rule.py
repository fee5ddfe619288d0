"""A rule that tries a few aggregates in the server's own env, and takes the one that plays best."""

import sys

import numpy as np

from sb3_frl import FedPG, Outcome, Rule, evaluate, register_aggregator


@register_aggregator("validated")
class Validated(Rule):
    def __init__(self, step=0.3, n_episodes=4):
        self.step, self.n_episodes = step, n_episodes

    def __call__(self, rows, context):
        def score(chosen):
            update = rows[chosen].mean(axis=0)
            direction = update / (np.linalg.norm(update) + 1e-30)
            return context.play(context.parameters + self.step * direction, self.n_episodes)

        keep, centre = len(rows) - context.max_byzantine, np.median(rows, axis=0)
        rankings = [np.linalg.norm(rows - centre, axis=1), context.norms, -rows @ centre]
        best = max((np.argsort(ranking)[:keep] for ranking in rankings), key=score)
        return Outcome(rows[best].mean(axis=0), weights=np.isin(np.arange(len(rows)), best))


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 40
    model = FedPG("MlpPolicy", "CartPole-v1", aggregator="validated", attack="sign_flip", n_rounds=rounds).learn()
    print(f"Test reward {evaluate(model):.0f} after {model.num_timesteps:,} steps, the server's included")

"""A rule with memory: agents whose updates keep pointing away from the median lose their say."""

import sys

import numpy as np

from sb3_frl import FedPG, Outcome, Rule, evaluate, register_aggregator


@register_aggregator("reputation")
class Reputation(Rule):
    def __init__(self, memory=0.9):
        self.memory = memory

    def __call__(self, rows, context):
        score = context.state.get("score", np.ones(context.n_agents))
        fresh, centre = context.ages == 0, np.median(rows, axis=0)  # a stale row stands in for an absent agent
        judged = context.agents[fresh]
        score[judged] = self.memory * score[judged] + (1 - self.memory) * (rows[fresh] @ centre >= 0)

        weights = score[context.agents] ** 4 / np.sum(score[context.agents] ** 4)
        distances = np.linalg.norm(rows - centre, axis=1) + 1e-30
        clipping = np.minimum(1, np.median(distances) / distances)
        return Outcome(centre + (weights * clipping) @ (rows - centre), weights=weights, state={"score": score})


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 40
    model = FedPG("MlpPolicy", "CartPole-v1", aggregator="reputation", attack="sign_flip", n_rounds=rounds).learn()
    (group,) = model.last_report.groups
    print(
        f"Test reward {evaluate(model):.0f}; the attackers have {group.weights[group.attackers].sum():.0%} of the say"
    )
